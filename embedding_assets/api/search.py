"""Private. The stored vectors that are nearest to a text or an image, one shard at a time."""

import heapq
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from embedding_assets.api.encoder import Encoder, Input
from embedding_assets.core.errors import PipelineError, SampleError, unknown
from embedding_assets.core.options import ArrayRef
from embedding_assets.core.sample import Array
from embedding_assets.filters.base import unit_length
from embedding_assets.pipeline.pipeline import Workspace
from embedding_assets.stages.queries import Queries
from embedding_assets.store.columns import Column
from embedding_assets.store.reader import NotStoredError


class Hit(NamedTuple):
    key: str
    score: float
    """The cosine; of several candidate texts, the best."""
    status: str
    text: str
    """The text that matched, or else the sample's first."""


class Search:
    """Keeps the models that it loads, for the next query."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._queries = workspace, Queries(workspace)
        self._image_encoders: dict[str, Encoder] = {}

    def by_text(self, text: str, count: int, column: str | None) -> list[Hit]:
        if not text.strip():
            raise PipelineError("The query is empty. Give a text to search for.")
        columns = self._workspace.spec.columns
        fitting = [name for name in self._vectors() if self._queries.text_encoder(name)]
        images = [name for name in fitting if columns[name].modality == "image"]
        column = self._choose(column, fitting, images or fitting, "a text")
        return self._nearest(column, self._queries.text_vectors(column, [text])[0], count)

    def by_image(self, image: Input, count: int, column: str | None) -> list[Hit]:
        if isinstance(image, str | Path) and not Path(image).is_file():
            raise PipelineError(f"There is no file {image}. Give the path of an image.")
        columns = self._workspace.spec.columns
        fitting = [name for name in self._vectors() if columns[name].modality == "image"]
        column = self._choose(column, fitting, fitting, "an image")
        name = column.partition("/")[0]
        if name not in self._image_encoders:
            self._image_encoders[name] = Encoder(self._workspace.pipeline.file, name, None, "cpu")
        try:
            vector = self._image_encoders[name].encode(image)["embedding"][0]
        except SampleError as error:
            raise PipelineError(
                f"The query cannot be used ({error}). Give another image."
            ) from None
        return self._nearest(column, vector, count)

    def _vectors(self) -> list[str]:
        return [n for n, e in self._workspace.spec.columns.items() if "embedding" in e.array_names]

    def _choose(self, column: str | None, fitting: list[str], best: list[str], query: str) -> str:
        if not fitting:
            raise PipelineError(
                f"No column can be searched by {query}. Add an encoder with `output: pooled`; to "
                "find images by text, one of a model such as SigLIP or CLIP."
            )
        if column is None and len(best) > 1:
            raise PipelineError(
                f"Several columns can be searched by {query}. Choose one with `--column` (in "
                f"Python, `column=`): {', '.join(fitting)}."
            )
        if column is not None and column not in fitting:
            raise PipelineError(f"To search by {query}: {unknown('column', column, fitting)}")
        column, workspace = column or best[0], self._workspace
        checkpoint = workspace.checkpoint(column.partition("/")[0])
        fingerprint = workspace.spec.columns[column].fingerprint(checkpoint)
        if not Column(workspace.store.embeddings / column, fingerprint).is_current():
            raise NotStoredError(
                f"{column} has not been computed with its present model and options, so a query "
                "cannot be compared with it. Run the pipeline."
            )
        return column

    def _nearest(self, column: str, query: Array, count: int) -> list[Hit]:
        if count < 1:
            raise PipelineError(f"`k` is {count}. Ask for at least one result.")
        hits = self._hits(column, unit_length(query))
        return heapq.nsmallest(count, hits, key=lambda hit: (-hit.score, hit.key))

    def _hits(self, column: str, query: Array) -> Iterator[Hit]:
        ref = ArrayRef(column, None)
        for shard in self._workspace.store.shards():
            with closing(self._workspace.view()) as dataset:
                view = dataset.shard(shard)
                items = [
                    item
                    for key in view.samples
                    for item in view.reader(column).by_key.get(key, ())
                    if item.state == "done"
                ]
                if not items:
                    continue
                vectors = np.stack([view.array(item.key, ref, item.number) for item in items])
                if vectors.shape[1] != len(query):
                    raise PipelineError(
                        f"{column} has {vectors.shape[1]} dimensions and the query has "
                        f"{len(query)}. Search a column of a model such as SigLIP or CLIP."
                    )
                # Summed row by row, so that equal vectors tie wherever they are.
                scores = (unit_length(vectors) * query).sum(axis=1).tolist()
                best: dict[str, tuple[float, int]] = {}
                for item, score in zip(items, scores, strict=True):
                    best[item.key] = max(best.get(item.key, (-2, 0)), (score, item.number))
                for key, (score, number) in best.items():
                    texts, decision = view.samples[key].texts, view.decisions.get(key)
                    shown = texts.get(ref.field) or next(filter(None, texts.values()), [""])
                    yield Hit(key, score, decision.status if decision else "pending", shown[number])
