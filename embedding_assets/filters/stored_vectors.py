"""Reads the vectors of many samples from the store on demand, for a search."""

import os
import tempfile
from collections.abc import Callable

import numpy as np

from embedding_assets.core.references import ArrayRef
from embedding_assets.core.sample import Array
from embedding_assets.filters.base import unit_length
from embedding_assets.store.census import Census
from embedding_assets.store.reader import DatasetReader


class StoredVectors:
    """An array-like view of stored vectors at unit length, which are read on demand.

    Row `n` is item `items[n]` of the sample at `positions[n]` of a census. Vectors are fetched a
    shard at a time, and cached in a temporary file.
    """

    def __init__(
        self,
        dataset: DatasetReader,
        census: Census,
        column: ArrayRef,
        positions: Array,
        items: Array,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self._dataset, self._census, self._column = dataset, census, column
        self._positions, self._items, self._check = positions, items, check
        store = dataset.store
        self._file = tempfile.TemporaryFile(dir=store.scratch if store.writable else None)  # noqa: SIM115
        self._slots, self._count, self._bytes = np.full(len(positions), -1), 0, 0

    def __len__(self) -> int:
        return len(self._positions)

    def fetch(self, rows: Array) -> None:
        rows = np.unique(rows[self._slots[rows] < 0])
        rows = rows[np.argsort(self._positions[rows])]
        for name, table in self._census.by_shard(self._positions[rows], "key"):
            self._check()
            own, rows = rows[: len(table)], rows[len(table) :]
            with self._dataset.open(name) as shard:
                reader = shard.column(self._column.column)
                for block in reader.vectors(table["key"], self._items[own]):
                    vectors = unit_length(block).astype(np.float32)
                    self._file.write(vectors.data)
                    self._bytes = vectors[0].nbytes
            self._slots[own] = self._count + np.arange(len(own))
            self._count += len(own)
        self._file.flush()

    def __getitem__(self, rows: Array) -> Array:
        self._check()
        self.fetch(rows)
        file, size = self._file.fileno(), self._bytes
        data = b"".join([os.pread(file, size, slot * size) for slot in self._slots[rows].tolist()])
        return np.frombuffer(data, np.float32).reshape(len(rows), size // 4)

    def close(self) -> None:
        self._file.close()
