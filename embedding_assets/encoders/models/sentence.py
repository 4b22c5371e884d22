"""Runs a sentence-transformers model through its own modules."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from embedding_assets.compute.batching import Prepared
from embedding_assets.compute.device import Device
from embedding_assets.compute.inference import Model, Tensors
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.models.loading import (
    needed_weights,
    refuse_missing_weights,
)
from embedding_assets.encoders.models.onednn import speed_up_linear_layers
from embedding_assets.encoders.models.tokenizing import (
    PROBE_TEXTS,
    allow_sentencepiece,
    longest_input,
    lower_case,
    padded,
    tokenize,
)
from embedding_assets.encoders.options import TextOptions
from embedding_assets.encoders.traits import traits_of

_AWKWARD_TEXTS = "", " Two  Spaces\tÉ 字\n", "a very long text " * 4000, "https://example.com/a.jpg"


class SentenceModel(Model):
    """A loaded sentence-transformers model, which returns one vector for each text."""

    libraries = "torch", "transformers", "tokenizers", "sentence_transformers"

    def __init__(self, options: TextOptions, checkpoint: Checkpoint, device: Device) -> None:
        super().__init__(device)
        self._normalize = options.normalize
        allow_sentencepiece()
        self._model = model = SentenceTransformer(
            str(checkpoint.folder() / (options.subfolder or "")),
            device=str(device.target),
            trust_remote_code=options.trust_remote_code,
            model_kwargs={"dtype": device.dtype},
        )
        model.eval().requires_grad_(False)
        speed_up_linear_layers(model, device)
        self._transformer = getattr(model[0], "auto_model", None)
        self._check_weights(options, checkpoint)
        if self._transformer is not None and options.max_length is not None:
            model.max_seq_length = longest_input(
                options.model, options.max_length, model.max_seq_length, self._transformer
            )
        if self._transformer is None:
            for weight in filter(torch.is_floating_point, model.parameters()):
                weight.data = weight.data.to(device.dtype)  # Not the buffers: they need float32.
        else:
            if traits_of(options, checkpoint).needs_lower_case:
                lower_case(model.tokenizer)
            task = getattr(model[0], "transformer_task", None)
            if task == "feature-extraction" and not getattr(model[0], "processing_kwargs", None):
                model.tokenizer.padding_side = "right"  # On the left it would shift the positions.
        own_prompt = model.prompts.get(model.default_prompt_name, "")
        self._prefix = own_prompt if options.prefix is None else options.prefix
        self._besides_ids: Tensors | None = None
        if self._transformer is not None:
            self._try_our_own_ids()

    def _try_our_own_ids(self) -> None:
        """Test whether batches can be built from our token ids, which saves tokenizing twice.

        On awkward texts, the model's modules must give exactly our ids and add only constants. The
        shortcut then applies to batches with the usual prefix.
        """
        with suppress(Exception):
            batch = self.prepare([*PROBE_TEXTS, *_AWKWARD_TEXTS])
            theirs, one = self.collate(batch), self.collate(batch[-1:])
            besides = {n: v for n, v in one.items() if n not in ("input_ids", "attention_mask")}
            ours = self._from_ids(batch, besides)
            if ours.keys() == theirs.keys() and all(
                np.array_equal(ours[n], theirs[n]) for n in ours
            ):
                self._besides_ids = besides

    def _from_ids(self, batch: Sequence[Prepared], besides: Tensors) -> Tensors:
        rows, length = [entry.inputs[1] for entry in batch], max(entry.tokens for entry in batch)
        arrays = padded(rows, length, self._model.tokenizer.pad_token_id)
        if "token_type_ids" in besides:
            arrays["token_type_ids"] = np.zeros_like(arrays["input_ids"])
        return besides | {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _check_weights(self, options: TextOptions, checkpoint: Checkpoint) -> None:
        """Raise if the checkpoint lacks weights. sentence-transformers keeps no loading report, so
        the weights are loaded once more to get one."""
        loader: Any = type(self._transformer)
        backbone = checkpoint.backbone(options.subfolder)
        if loader.__module__.startswith("transformers.") and checkpoint.has(
            backbone, "config.json"
        ):
            again, report = loader.from_pretrained(
                checkpoint.folder() / backbone, dtype="auto", output_loading_info=True
            )
            missing = needed_weights(report["missing_keys"], again.config)
            refuse_missing_weights(options.model, missing)

    def probes(self) -> list[Prepared]:
        probes = self.prepare(PROBE_TEXTS, "")
        # The modules tokenize for themselves. If `tokens` is not their count, equal ones prove
        # nothing, and the model is given no pair of equal length to pass on.
        ids = self.collate(probes[-1:]).get("input_ids")
        is_exact = ids is not None and ids.shape == (1, probes[-1].tokens)
        return probes if is_exact else probes[:-1]

    def prepare(self, inputs: Sequence[str], prefix: str | None = None) -> list[Prepared]:
        prefix = self._prefix if prefix is None else prefix
        if self._transformer is None:  # Static embeddings have no length limit and no padding.
            return [Prepared((text, None), len(text) // 4 + 1, prefix) for text in inputs]
        texts = [prefix + text for text in inputs]
        counted = tokenize(self._model.tokenizer, texts, self._model.max_seq_length)
        return [
            Prepared((text, ids), tokens, prefix, remark)
            for text, (ids, tokens, _, remark) in zip(inputs, counted, strict=True)
        ]

    def collate(self, batch: Sequence[Prepared]) -> Tensors:
        # The prefix stands as the shape. Passed as the prompt, it can be left out of the pooling.
        if self._besides_ids is not None and batch[0].shape == self._prefix:
            return self._from_ids(batch, self._besides_ids)
        texts = [prepared.inputs[0] for prepared in batch]
        return dict(self._model.preprocess(texts, prompt=batch[0].shape or None))

    def forward(self, batch: Tensors) -> dict[str, torch.Tensor]:
        vectors = self._model(batch)["sentence_embedding"].float()[:, : self._model.truncate_dim]
        if self._normalize:
            vectors = torch.nn.functional.normalize(vectors, dim=-1)
        return {"embedding": vectors}
