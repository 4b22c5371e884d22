"""Finds the vectors of the examples that the `resembles` filters name."""

from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa

from embedding_assets.core.errors import PipelineError
from embedding_assets.core.sample import Array
from embedding_assets.filters.resembles import Resembles
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.stages.base import BuildStats
from embedding_assets.stages.exclusion_lists import Listed, read_listed_image, read_lists
from embedding_assets.stages.reference_vectors import ReferenceVectors
from embedding_assets.store.order import shards_of
from embedding_assets.store.reader import DatasetReader, NotStoredError


class Examples:
    """Provides the examples of the `resembles` filters, and their vectors.

    The lists and folders are read once, so that a run sees one state of them.
    """

    def __init__(
        self, pipeline: Pipeline, dataset: DatasetReader, vectors: ReferenceVectors
    ) -> None:
        self._pipeline, self._dataset, self._vectors = pipeline, dataset, vectors
        self.entries = [entry for entry in pipeline.spec.filters if isinstance(entry, Resembles)]

    @cached_property
    def _lists(self) -> dict[str, Listed]:
        return {e.label: read_lists(e, self._pipeline, self._dataset.store) for e in self.entries}

    def lists(self) -> dict[str, Listed]:
        """Return what each filter lists, by its name."""
        return self._lists

    def vectors_of(self, entry: Resembles, stats: BuildStats) -> Array:
        """Return the examples' vectors. A picture that the store has never seen is encoded."""
        listed, column = self._lists[entry.label], entry.column.column

        def read(digest: str) -> bytes:
            return read_listed_image(self._pipeline, listed.images[digest], digest)

        found: dict[str, Array] = {}
        if listed.images:
            self._vectors.update(column, listed.images, read, stats)
            loaded = self._vectors.load(column, listed.images)
            found = dict(
                zip(map(listed.images.__getitem__, loaded.digests), loaded.vectors, strict=True)
            )
        for name, keys in shards_of(
            self._dataset.store, pa.array(listed.keys, pa.string())
        ).items():
            with self._dataset.open(name) as shard:
                shard.only_keys = pa.array(keys, pa.string())
                for key in keys:
                    with suppress(NotStoredError):
                        found[key] = shard.array(key, entry.column)
        lacking = sorted({*listed.keys, *listed.images.values()} - found.keys())
        if not found:
            example = f", such as {lacking[0]!r}" if lacking else ""
            raise PipelineError(
                f"{entry.label}: no example has a vector in {column}{example}. List keys as "
                "`data.table()` shows them, or put sound images into the folder."
            )
        if lacking:
            stats.warn(
                f"{entry.label}: {len(lacking)} example(s), such as {lacking[0]!r}, have no vector "
                f"in {column} and are not used."
            )
        return np.stack([found[name] for name in sorted(found)])
