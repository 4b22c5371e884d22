"""A transformers text model. Texts are padded only as far as the model or the options need."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from embedding_assets.compute.batching import Prepared
from embedding_assets.compute.device import Device
from embedding_assets.compute.inference import Model, Tensors
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.sample import Arrays
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.models.loading import allow_sentencepiece, load_tower
from embedding_assets.encoders.models.outputs import Readout, agree
from embedding_assets.encoders.options import TextOptions

_POOLS_ITS_LAST_POSITION = ("siglip_text_model", "siglip2_text_model")
"""Trained on texts padded to full length. With less padding their vectors are silently wrong."""
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
_UNLIMITED = 1_000_000


def tokenize(tokenizer: Any, texts: list[str], max_length: int) -> list[tuple[list[int], str]]:
    """Each text's ids, cut to `max_length` with its end token, and a remark if it was cut."""

    def ids_within(some: list[str], limit: int) -> list[list[int]]:
        encoded = tokenizer(
            some,
            truncation=True,
            max_length=limit,
            return_attention_mask=False,
            return_token_type_ids=False,
        )
        return list(encoded["input_ids"])

    results = [(ids, "") for ids in ids_within(texts, max_length + 1)]
    long = [index for index, (ids, _) in enumerate(results) if len(ids) > max_length]
    if long:
        cut = ids_within([texts[index] for index in long], max_length)
        for index, ids in zip(long, cut, strict=True):
            results[index] = ids, "truncated"
    return results


def longest_input(name: str, asked: int | None, usual: int, module: Any) -> int:
    """How many tokens to allow. `usual` is what the tokenizer says, which may be nothing."""
    config = module.config
    positions = getattr(config, "max_position_embeddings", None) or _UNLIMITED
    table = getattr(getattr(module, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:  # RoBERTa counts on from its pad id.
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    if asked is None:
        return min(usual, positions) if min(usual, positions) < _UNLIMITED else 512
    if asked > positions and getattr(config, "position_biased_input", True):
        raise PipelineError(f"{name!r} takes up to {positions} tokens. Lower `max_length` to that.")
    return asked


class TextModel(Model):
    def __init__(self, options: TextOptions, checkpoint: Checkpoint, device: Device) -> None:
        super().__init__(device)
        self._options = options
        backbone = checkpoint.backbone(options.subfolder)
        self._tokenizer = _load_tokenizer(options, checkpoint, backbone)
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
        pad_ids = self._tokenizer.pad_token_id, self._tokenizer.eos_token_id, 0
        self._pad_id: int = next(token for token in pad_ids if token is not None)
        self.info |= {"max_length": self._max_length, "pad_token_id": self._pad_id}

        self._equal_lengths_only = False
        probe = self.prepare(["a small test"])
        inputs = self._inputs(self.move(self.collate(probe)))
        self._readout = Readout(options.model, tower, options, inputs)
        self._equal_lengths_only = self._padded_length is None and self._padding_leaks()

    def _passes_mask(self, saved_config: dict[str, Any]) -> bool:
        if self._options.attention_mask is not None:
            return self._options.attention_mask
        if saved_config.get("model_type") == "clip_text_model":
            return bool(saved_config.get("use_attention_mask"))
        return "attention_mask" in self._tokenizer.model_input_names

    @torch.inference_mode()
    def _padding_leaks(self) -> bool:
        """Whether padding changes this model's output, as in FNet and ConvBERT."""
        (probe,) = self.prepare(["a"], "")  # Short, so that any `max_length` leaves room to pad.
        longer = min(self._max_length, probe.tokens + 16)
        alone, padded = (
            next(iter(self.forward(self.move(self.collate([entry]))).values()))[0]
            for entry in (probe, probe._replace(tokens=longer))
        )
        return not agree(alone, padded[: len(alone)], self.device.dtype)

    def prepare(self, inputs: Sequence[str], prefix: str | None = None) -> list[Prepared]:
        prefix = (self._options.prefix or "") if prefix is None else prefix
        prepared = []
        for ids, remark in tokenize(
            self._tokenizer, [prefix + t for t in inputs], self._max_length
        ):
            ids = ids or [self._pad_id]  # Some tokenizers give nothing at all for an empty text.
            shape = len(ids) if self._equal_lengths_only else None
            prepared.append(Prepared(ids, self._padded_length or len(ids), shape, remark))
        return prepared

    def _padded(self, batch: Sequence[Prepared], length: int) -> Arrays:
        ids = np.full((len(batch), length), self._pad_id, np.int64)
        mask = np.zeros_like(ids)
        for row, prepared in enumerate(batch):
            ids[row, : len(prepared.inputs)] = prepared.inputs
            mask[row, : len(prepared.inputs)] = 1
        return {"input_ids": ids, "attention_mask": mask}

    def collate(self, batch: Sequence[Prepared]) -> Tensors:
        padded = self._padded(batch, max(prepared.tokens for prepared in batch))
        return {name: torch.from_numpy(array) for name, array in padded.items()}

    def _inputs(self, batch: Tensors) -> Tensors:
        return batch if self._masked else {"input_ids": batch["input_ids"]}

    def forward(self, batch: Tensors) -> dict[str, torch.Tensor]:
        output = self._readout(self._inputs(batch), batch["attention_mask"])
        return {self._readout.array_name: output}

    def finish(self, prepared: Prepared, outputs: Arrays) -> Arrays:
        if self._options.output == "pooled":
            return outputs
        length = self._max_length if self._options.padding == "keep" else len(prepared.inputs)
        tokens = {name: array[0] for name, array in self._padded([prepared], length).items()}
        # A copy, or the row would keep its whole batch in memory while it waits to be written.
        return {"hidden_state": outputs["hidden_state"][:length].copy(), **tokens}


def _load_tokenizer(options: TextOptions, checkpoint: Checkpoint, backbone: str) -> Any:
    allow_sentencepiece()
    named = [options.tokenizer_subfolder] if options.tokenizer_subfolder else []
    for folder in named or (backbone, *options.folders(), ""):
        # Given a folder with no tokenizer, transformers makes an empty one and says nothing.
        if any(checkpoint.has(folder, name) for name in (*_TOKENIZER_FILES, "spiece.model")):
            return transformers.AutoTokenizer.from_pretrained(
                checkpoint.folder() / folder, trust_remote_code=options.trust_remote_code
            )
    raise PipelineError(
        f"The model {options.model!r} has no tokenizer. Set `tokenizer_subfolder`, or, if it is an "
        "image model, list it under `image_embeddings`."
    )
