"""Gives filters and search what they need of models: text vectors, and score heads from the hub."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from embedding_assets.core.corrections import OldItem
from embedding_assets.core.errors import PipelineError, SampleError, unknown
from embedding_assets.core.hub import download
from embedding_assets.core.references import ArrayRef, ColumnName
from embedding_assets.core.sample import Array
from embedding_assets.encoders.checkpoints import pinned
from embedding_assets.filters.caption_similarity import CaptionSimilarity
from embedding_assets.legacy.encoders import corrections_of
from embedding_assets.pipeline.spec import Spec
from embedding_assets.serving.models import Models
from embedding_assets.stages.agreement import ValueCheck


class Queries:
    """Encodes query texts and fetches score heads, for filters and for search."""

    def __init__(self, spec: Spec, models: Models) -> None:
        self._spec, self._models, self.base = spec, models, models.base
        self._corrections = cache(self._find_corrections)
        self._pins: dict[tuple[str, str | None, bool], dict[str, Any]] = {}

    def hub_commit(self, model: str, revision: str | None, name: str) -> str:
        store = self._models.store
        # It is asked again once the store is open for writing, as only that pins it.
        if (asked := (model, revision, store.writable)) not in self._pins:
            self._pins[asked] = pinned(model, revision, store)
        commit, names = str(self._pins[asked]["commit"]), self._pins[asked]["files"]
        if name not in names:
            heads = (other for other in names if other.endswith(".safetensors"))
            raise PipelineError(
                f"{model}: {unknown('file', name, heads)} Set `path` to a safetensors file of that "
                "repository. If it has none, convert the head and give `path` alone."
            )
        return commit

    def hub_file(self, model: str, commit: str, name: str) -> Path:
        return download(model, name, commit)

    def text_model(self, column: ColumnName) -> str | None:
        """Return the encoder that turns texts into vectors comparable with a stored column's.

        That is the column's own encoder if it is precomputed or takes texts, the text encoder that
        a filter pairs the column with, or the column's encoder if its model has a text tower.
        Otherwise return None.
        """
        spec = self._spec
        if column in spec.precomputed:
            return column.encoder
        pairs = (entry for entry in spec.filters if isinstance(entry, CaptionSimilarity))
        for name in (column, *(e.text.column for e in pairs if e.image == ArrayRef(column))):
            if spec.columns[name].modality == "text":
                return name.encoder
        image, checkpoint = spec.columns[column], self._models.checkpoint(column.encoder)
        config = checkpoint.read_json(checkpoint.backbone(image.subfolder), "config.json")
        has_text_tower = "text_config" in config or checkpoint.is_open_clip
        return (
            column.encoder if has_text_tower and getattr(image, "wants_own_vector", False) else None
        )

    def corrections(self, column: ColumnName, text: str) -> list[str]:
        """Return the names of the corrections that affect a text's vector.

        The answer is cached, as each shard's freshness check asks and it may read model settings.
        """
        return self._corrections(column, text)

    def _find_corrections(self, column: ColumnName, text: str) -> list[str]:
        if (name := self.text_model(column)) is None:
            return []
        encoder, checkpoint = self._models.text_encoder(name), self._models.checkpoint(name)
        precision = encoder.precision.replace("auto", "float32")
        old = OldItem(lambda: text, "", {"device": "cpu", "precision": precision})
        wrong = (
            c for c in corrections_of(encoder, checkpoint) if not c.concerns and c.affects(old)
        )
        return [*(entry.name for entry in wrong), *ValueCheck(self._models, name).changes()]

    def text_vectors(
        self, column: ColumnName, texts: Sequence[str], *, searching: bool = False
    ) -> Array:
        """Return a vector for each text, comparable with the vectors of a stored column.

        Each vector is cached in the store, so that a new threshold loads no model.
        """
        if (name := self.text_model(column)) is None:
            raise PipelineError(
                f"{column} cannot be compared with text, because its model has no text tower. Use "
                "the output of a model such as SigLIP or CLIP."
            )
        models = self._models
        encoder, checkpoint = models.text_encoder(name), models.checkpoint(name)
        fingerprint = encoder.fingerprint(checkpoint)
        prefix = encoder.search_prefix(checkpoint) if searching else None

        def encode(text: str) -> list[float]:
            try:
                return models.servers.first().encode_query(models.id_of(name), text, prefix)
            except SampleError as error:
                raise PipelineError(f"The text {text!r} could not be encoded: {error}") from None

        def question(text: str) -> tuple[object, ...]:
            prefixed = [] if prefix is None else [{"prefix": prefix}]
            return fingerprint, text, *prefixed, *self.corrections(column, text)

        vectors = [checkpoint.fact(question(text), partial(encode, text)) for text in texts]
        return np.array(vectors, np.float32)
