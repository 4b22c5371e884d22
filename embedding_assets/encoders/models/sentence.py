"""A sentence-transformers model, run through its own modules."""

from collections.abc import Sequence
from typing import Any

import torch
from sentence_transformers import SentenceTransformer

from embedding_assets.compute.batching import Prepared
from embedding_assets.compute.device import Device
from embedding_assets.compute.inference import Model, Tensors
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.models.loading import (
    allow_sentencepiece,
    needed_weights,
    refuse_missing_weights,
)
from embedding_assets.encoders.models.onednn import speed_up_linear_layers
from embedding_assets.encoders.models.text import longest_input, tokenize
from embedding_assets.encoders.options import TextOptions


class SentenceModel(Model):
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
        model.eval().requires_grad_(False).to(device.dtype)
        speed_up_linear_layers(model, device)
        self._transformer = getattr(model[0], "auto_model", None)
        self._check_weights(options, checkpoint)
        if self._transformer is not None and options.max_length is not None:
            model.max_seq_length = longest_input(
                options.model, options.max_length, model.max_seq_length, self._transformer
            )
        own_prompt = model.prompts.get(model.default_prompt_name, "")
        self._prefix = own_prompt if options.prefix is None else options.prefix

    def _check_weights(self, options: TextOptions, checkpoint: Checkpoint) -> None:
        """sentence-transformers keeps no loading report, so the weights are mapped once more."""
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

    def prepare(self, inputs: Sequence[str], prefix: str | None = None) -> list[Prepared]:
        prefix = self._prefix if prefix is None else prefix
        if self._transformer is None:  # Static embeddings have no length limit and no padding.
            return [Prepared(text, len(text) // 4 + 1, prefix) for text in inputs]
        texts = [prefix + text for text in inputs]
        counted = tokenize(self._model.tokenizer, texts, self._model.max_seq_length)
        return [
            Prepared(text, len(ids), prefix, remark)
            for text, (ids, remark) in zip(inputs, counted, strict=True)
        ]

    def collate(self, batch: Sequence[Prepared]) -> Tensors:
        # The prefix stands as the shape. Passed as the prompt, it can be left out of the pooling.
        texts = [prepared.inputs for prepared in batch]
        return dict(self._model.preprocess(texts, prompt=batch[0].shape or None))

    def forward(self, batch: Tensors) -> dict[str, torch.Tensor]:
        vectors = self._model(batch)["sentence_embedding"].float()[:, : self._model.truncate_dim]
        if self._normalize:
            vectors = torch.nn.functional.normalize(vectors, dim=-1)
        return {"embedding": vectors}
