"""Texts as vectors in the space of a stored column, for prompts and for search."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from embedding_assets.compute.clock import Clock
from embedding_assets.core.errors import PipelineError, SampleError
from embedding_assets.core.options import ArrayRef
from embedding_assets.core.sample import Array, Arrays
from embedding_assets.encoders.base import Encoder
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.text import TextEncoder
from embedding_assets.filters.caption_similarity import CaptionSimilarity
from embedding_assets.pipeline.pipeline import Workspace

if TYPE_CHECKING:
    from embedding_assets.compute.inference import Inference


class Queries:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._loaded: dict[str, Inference] = {}

    @property
    def base(self) -> Path:
        return self._workspace.pipeline.base

    def text_encoder(self, column: str) -> tuple[Encoder, Checkpoint] | None:
        """The column's own encoder, the one a filter pairs it with, or its model's other tower."""
        workspace, spec = self._workspace, self._workspace.spec
        paired = [
            e.text for e in spec.filters if isinstance(e, CaptionSimilarity) and e.image == column
        ]
        for name in (column, *paired):
            if (encoder := spec.columns[ArrayRef.parse(name).column]).modality == "text":
                return encoder, workspace.checkpoint(name.partition("/")[0])
        image, checkpoint = spec.columns[column], workspace.checkpoint(column.partition("/")[0])
        config = checkpoint.read_json(checkpoint.backbone(image.subfolder), "config.json")
        if "text_config" not in config or not getattr(image, "wants_own_vector", False):
            return None
        shared = {"model", "revision", "subfolder", "trust_remote_code"}
        return TextEncoder(kind="transformers", **image.model_dump(include=shared)), checkpoint

    def text_vectors(self, column: str, texts: Sequence[str]) -> Array:
        """Each is kept in the store, so that a new threshold loads no model."""
        found = self.text_encoder(column)
        if found is None:
            raise PipelineError(
                f"{column} cannot be compared with text, because its model has no text tower. Use "
                "a column of a model such as SigLIP or CLIP."
            )
        encoder, checkpoint = found
        # On the CPU, because only embedding steps hold the GPU pool.
        compute = self._workspace.compute.overridden(device="cpu")
        fingerprint = encoder.fingerprint(checkpoint)

        def encode(text: str) -> list[float]:
            if fingerprint not in self._loaded:
                self._loaded[fingerprint] = encoder.load(checkpoint, compute)
            inference = self._loaded[fingerprint]
            vector: list[float] = []

            def deliver(_: int, result: Arrays | SampleError, remark: str) -> None:
                if isinstance(result, SampleError):
                    raise PipelineError(f"The text {text!r} could not be encoded: {result}")
                vector.extend(result["embedding"].tolist())

            list(inference.run(enumerate(inference.model.prepare([text])), deliver, Clock()))
            return vector

        vectors = [checkpoint.fact((fingerprint, text), partial(encode, text)) for text in texts]
        return np.array(vectors, np.float32)
