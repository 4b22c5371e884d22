"""The stored vectors that are nearest to a text or an image, one shard at a time."""

import heapq
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from embedding_assets.api.encoder import Encoder, Input
from embedding_assets.core.errors import PipelineError, SampleError, reason_code, unknown
from embedding_assets.core.references import ArrayRef, ColumnName
from embedding_assets.core.sample import Array
from embedding_assets.filters.base import unit_length
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.serving.models import Models
from embedding_assets.stages.exclusion_match import Exclusion, first_match
from embedding_assets.stages.queries import Queries
from embedding_assets.store.reader import DatasetReader, NotStoredError, ShardReader
from embedding_assets.versions.snapshot import Snapshot


class Hit(NamedTuple):
    key: str
    score: float
    """The cosine; of several candidate texts, the best."""
    status: str
    text: str
    """The text that matched, or else the sample's first."""


class Search:
    """Keeps the models that it loads, for the next query."""

    def __init__(
        self, pipeline: Pipeline, dataset: DatasetReader, exclusions: list[Exclusion]
    ) -> None:
        """It never returns what `exclusions` take, or what an `exclude` filter has dropped."""
        self._exclusions, self._labels = exclusions, {e.label for e in pipeline.spec.exclusions}
        spec, self._pipeline, self._dataset = pipeline.spec, pipeline, dataset
        self._models = Models(pipeline, dataset.store, spec.compute)
        self._queries = Queries(spec, self._models)
        self._vectors = {n: e for n, e in spec.columns.items() if "embedding" in e.array_names}
        self._image_encoders: dict[str, Encoder] = {}

    def by_text(self, text: str, count: int, wanted: str | None) -> list[Hit]:
        if not text.strip():
            raise PipelineError("The query is empty. Give a text to search for.")
        fitting = [name for name in self._vectors if self._queries.text_model(name)]
        images = [name for name in fitting if self._vectors[name].modality != "text"]
        column = self._choose(wanted, fitting, images or fitting, "a text")
        return self._nearest(
            column, self._queries.text_vectors(column, [text], searching=True)[0], count
        )

    def by_image(self, image: Input, count: int, wanted: str | None) -> list[Hit]:
        if isinstance(image, str | Path) and not Path(image).is_file():
            raise PipelineError(f"There is no file {image}. Give the path of an image.")
        fitting = [name for name, encoder in self._vectors.items() if encoder.modality != "text"]
        column = self._choose(wanted, fitting, fitting, "an image")
        if (name := column.encoder) not in self._image_encoders:
            self._image_encoders[name] = Encoder(self._pipeline, name, None, "cpu")
        try:
            vector = self._image_encoders[name].encode(image)["embedding"][0]
        except SampleError as error:
            raise PipelineError(
                f"The query cannot be used ({error}). Give another image."
            ) from None
        return self._nearest(column, vector, count)

    def _choose(
        self, wanted: str | None, fitting: list[ColumnName], best: list[ColumnName], query: str
    ) -> ColumnName:
        by_name = {str(name): name for name in fitting}
        if not fitting:
            raise PipelineError(
                f"No column can be searched by {query}. Add an encoder with `output: pooled`; to "
                "find images by text, one of a model such as SigLIP or CLIP."
            )
        if wanted is None and len(best) > 1:
            raise PipelineError(
                f"Several columns can be searched by {query}. Choose one with `--column` (in "
                f"Python, `column=`): {', '.join(by_name)}."
            )
        if wanted is not None and wanted not in by_name:
            raise PipelineError(f"To search by {query}: {unknown('column', wanted, by_name)}")
        column = by_name[wanted] if wanted else best[0]
        store = self._dataset.store
        if store.followed(store.embeddings(column)) != self._models.fingerprint(column.encoder):
            is_past = isinstance(store, Snapshot)
            remedy = "Put back the model that this version used" if is_past else "Run the pipeline"
            raise NotStoredError(
                f"{column} has not been computed with its present model and options, so a query "
                f"cannot be compared with it. {remedy}."
            )
        return column

    def _nearest(self, column: ColumnName, query: Array, count: int) -> list[Hit]:
        if count < 1:
            raise PipelineError(f"`k` is {count}. Ask for at least one result.")
        hits = self._hits(column, unit_length(query))
        return heapq.nsmallest(count, hits, key=lambda hit: (-hit.score, hit.key))

    def _hits(self, column: ColumnName, query: Array) -> Iterator[Hit]:
        for name in self._dataset.store.shards():
            with self._dataset:
                shard = self._dataset.shard(name)
                hits = _hits_in(shard, column, query)
                yield from (hit for hit in hits if not self._is_excluded(shard, hit.key))

    def _is_excluded(self, shard: ShardReader, key: str) -> bool:
        decision = shard.decisions.get(key) if self._labels else None
        if decision is not None and reason_code(decision.reason) in self._labels:
            return True
        return bool(self._exclusions and first_match(self._exclusions, shard.samples[key]))


def _hits_in(shard: ShardReader, column: ColumnName, query: Array) -> Iterator[Hit]:
    stored = shard.column(column).all_items()
    items = [item for item in stored if item.state == "done" and item.key in shard.samples]
    if not items:
        return
    vectors = np.stack([shard.array(item.key, ArrayRef(column), item.number) for item in items])
    if vectors.shape[1] != len(query):
        raise PipelineError(
            f"{column} has {vectors.shape[1]} dimensions and the query has {len(query)}. Search a "
            "column of a model such as SigLIP or CLIP."
        )
    # Summed row by row, so that equal vectors tie wherever they are.
    scores = (unit_length(vectors) * query).sum(axis=1).tolist()
    best: dict[str, tuple[float, int]] = {}
    for item, score in zip(items, scores, strict=True):
        best[item.key] = max(best.get(item.key, (-2, 0)), (score, item.number))
    for key, (score, number) in best.items():
        texts, decision = shard.samples[key].texts, shard.decisions.get(key)
        shown = texts.get(column.field, [])[number:] or next(filter(None, texts.values()), [""])
        yield Hit(key, score, decision.status if decision else "pending", shown[0])
