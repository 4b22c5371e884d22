"""Runs a transformers text model, padding texts only as far as the model or options need."""

import html
from collections.abc import Sequence
from typing import Any

import ftfy
import torch

from embedding_assets.compute.batching import Prepared
from embedding_assets.compute.device import Device
from embedding_assets.compute.inference import Model, Tensors
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.sample import Arrays, Stacked
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.models.clip_windows import into_windows, joined
from embedding_assets.encoders.models.loading import load_tower
from embedding_assets.encoders.models.outputs import Readout, WholePass
from embedding_assets.encoders.models.tokenizing import (
    PROBE_TEXTS,
    load_tokenizer,
    longest_input,
    lower_case,
    padded,
    tokenize,
)
from embedding_assets.encoders.options import TextOptions
from embedding_assets.encoders.traits import traits_of

_POOLS_ITS_LAST_POSITION = ("siglip_text_model", "siglip2_text_model")
"""Model types that were trained on texts padded to full length. With less padding, their vectors
are silently wrong."""


class TextModel(Model):
    """A loaded transformers text model and its tokenizer. It returns vectors or hidden states."""

    libraries = "torch", "transformers", "tokenizers"

    def __init__(self, options: TextOptions, checkpoint: Checkpoint, device: Device) -> None:
        super().__init__(device)
        self._options = options
        backbone = checkpoint.backbone(options.subfolder)
        self._tokenizer = load_tokenizer(options, checkpoint)
        traits = traits_of(options, checkpoint)
        if traits.needs_lower_case:
            lower_case(self._tokenizer)
        self._prefix = traits.prefix(options)
        folder, trust = checkpoint.folder() / backbone, options.trust_remote_code
        tower = load_tower(options.model, folder, "text", device, trust, checkpoint.weights)
        sentence_settings = checkpoint.read_json(backbone, "sentence_bert_config.json")
        usual = sentence_settings.get("max_seq_length") or self._tokenizer.model_max_length
        self._max_length = longest_input(options.model, options.max_length, usual, tower.module)
        if options.max_token_length:
            self._max_length = options.max_token_length + 2
        if options.drop_rows >= self._max_length:
            raise PipelineError(f"`drop_rows` leaves none of {self._max_length} tokens. Lower it.")
        self._padded_length: int | None = None
        if options.padding == "keep":
            self._padded_length = self._max_length
        elif tower.config.model_type in _POOLS_ITS_LAST_POSITION:
            self._padded_length = tower.config.max_position_embeddings
        self._masked = self._passes_mask(checkpoint.read_json(backbone, "config.json"))
        end_token = self._tokenizer.eos_token_id
        if (options.pad_token_id or 0) >= len(self._tokenizer):
            raise PipelineError(
                f"{options.model!r} has {len(self._tokenizer)} tokens. Lower `pad_token_id`."
            )
        pad_ids = options.pad_token_id, self._tokenizer.pad_token_id, end_token, 0
        self._pad_id: int = next(token for token in pad_ids if token is not None)
        self.info |= {"max_length": self._max_length, "pad_token_id": self._pad_id}
        self.info |= {"fix_text": True} if options.fix_text else {}

        inputs = self._inputs(self.move(self.collate(self.prepare(["a small test"]))))
        self._readout = (
            WholePass(tower, options, end_token, inputs)
            if options.pooled or options.projection is not None
            else Readout(options.model, tower, options, inputs)
        )

    def _passes_mask(self, saved_config: dict[str, Any]) -> bool:
        if self._options.attention_mask is not None:
            return self._options.attention_mask
        if saved_config.get("model_type") == "clip_text_model":
            return bool(saved_config.get("use_attention_mask"))
        return "attention_mask" in self._tokenizer.model_input_names

    def probes(self) -> list[Prepared]:
        return self.prepare(PROBE_TEXTS, "")

    def prepare(self, inputs: Sequence[str], prefix: str | None = None) -> list[Prepared]:
        prefix = self._prefix if prefix is None else prefix
        texts = [self._wrapped(prefix + self._cleaned(text)) for text in inputs]
        # Some tokenizers give nothing at all for an empty text.
        return [
            Prepared(ids or [self._pad_id], self._padded_length or tokens or 1, remark=remark)
            for ids, tokens, _, remark in tokenize(self._tokenizer, texts, self._max_length)
        ]

    def _cleaned(self, text: str) -> str:
        options = self._options
        text = ftfy.fix_text(text) if options.fix_text else text
        if options.clean:
            text = html.unescape(html.unescape(text)) if "html" in options.clean else text
            text = " ".join(text.split()) if "whitespace" in options.clean else text
        return text

    def _wrapped(self, text: str) -> str:
        options = self._options
        text = options.template.replace("{text}", text) if options.template else text
        if options.chat_template is None:
            return text
        settings = {"tokenize": False, "add_generation_prompt": True, **options.chat_template}
        return str(
            self._tokenizer.apply_chat_template([{"role": "user", "content": text}], **settings)
        )

    def _padded(self, batch: Sequence[Prepared], length: int) -> Arrays:
        return padded([prepared.inputs for prepared in batch], length, self._pad_id)

    def collate(self, batch: Sequence[Prepared]) -> Tensors:
        arrays = self._padded(batch, max(prepared.tokens for prepared in batch))
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _inputs(self, batch: Tensors) -> Tensors:
        if self._options.max_token_length:
            end = self._tokenizer.eos_token_id
            return {"input_ids": into_windows(batch["input_ids"], end, self._pad_id)}
        return batch if self._masked else {"input_ids": batch["input_ids"]}

    def forward(self, batch: Tensors) -> dict[str, torch.Tensor]:
        inputs, readout = self._inputs(batch), self._readout
        if isinstance(readout, WholePass):
            outputs = readout(inputs)
        else:
            outputs = {readout.array_name: readout(inputs, batch["attention_mask"])}
        if self._options.max_token_length:
            return {
                name: joined(output, len(batch["input_ids"])) for name, output in outputs.items()
            }
        return outputs

    def finish(self, batch: Sequence[Prepared], outputs: Stacked) -> Sequence[Arrays]:
        if self._options.output == "pooled":
            return outputs
        return list(map(self._with_tokens, batch, outputs))

    def _with_tokens(self, prepared: Prepared, outputs: Arrays) -> Arrays:
        length = self._max_length if self._options.padding == "keep" else len(prepared.inputs)
        rows = slice(self._options.drop_rows, length)
        tokens = {name: array[0, rows] for name, array in self._padded([prepared], length).items()}
        # A copy, or the row would keep its whole batch in memory while it waits to be written.
        return outputs | {"hidden_state": outputs["hidden_state"][rows].copy(), **tokens}
