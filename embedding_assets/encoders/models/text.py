"""A transformers text model. Texts are padded only as far as the model or the options need."""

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
"""Trained on texts padded to full length. With less padding their vectors are silently wrong."""


class TextModel(Model):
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
        tower = load_tower(
            options.model, checkpoint.folder() / backbone, "text", device, options.trust_remote_code
        )
        sentence_settings = checkpoint.read_json(backbone, "sentence_bert_config.json")
        usual = sentence_settings.get("max_seq_length") or self._tokenizer.model_max_length
        self._max_length = longest_input(options.model, options.max_length, usual, tower.module)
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
        inputs = list(map(ftfy.fix_text, inputs)) if self._options.fix_text else inputs
        # Some tokenizers give nothing at all for an empty text.
        return [
            Prepared(ids or [self._pad_id], self._padded_length or tokens or 1, remark=remark)
            for ids, tokens, _, remark in tokenize(
                self._tokenizer, [prefix + text for text in inputs], self._max_length
            )
        ]

    def _padded(self, batch: Sequence[Prepared], length: int) -> Arrays:
        return padded([prepared.inputs for prepared in batch], length, self._pad_id)

    def collate(self, batch: Sequence[Prepared]) -> Tensors:
        arrays = self._padded(batch, max(prepared.tokens for prepared in batch))
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _inputs(self, batch: Tensors) -> Tensors:
        return batch if self._masked else {"input_ids": batch["input_ids"]}

    def forward(self, batch: Tensors) -> dict[str, torch.Tensor]:
        if isinstance(self._readout, WholePass):
            return self._readout(self._inputs(batch))
        output = self._readout(self._inputs(batch), batch["attention_mask"])
        return {self._readout.array_name: output}

    def finish(self, batch: Sequence[Prepared], outputs: Stacked) -> Sequence[Arrays]:
        if self._options.output == "pooled":
            return outputs
        return list(map(self._with_tokens, batch, outputs))

    def _with_tokens(self, prepared: Prepared, outputs: Arrays) -> Arrays:
        length = self._max_length if self._options.padding == "keep" else len(prepared.inputs)
        tokens = {name: array[0] for name, array in self._padded([prepared], length).items()}
        # A copy, or the row would keep its whole batch in memory while it waits to be written.
        return outputs | {"hidden_state": outputs["hidden_state"][:length].copy(), **tokens}
