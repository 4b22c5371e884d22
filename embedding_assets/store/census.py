"""A census caches a few numbers per sample, for the steps that must see every sample.

Each shard has its own table. Such a step then decodes only the shards that have changed, and
compares all samples in NumPy. A table that is missing, damaged or stale is made again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.hashes import by_range
from embedding_assets.core.sample import Array
from embedding_assets.store import tables
from embedding_assets.store.locations import Location, local
from embedding_assets.store.store import Store
from embedding_assets.store.tables import Header

Counted = tuple[pa.Table, dict[str, Any]]
"""A shard's rows, and facts about the shard as a whole."""


class Census:
    """One step's cached tables for all shards, read as a single table.

    A row is identified by its position, counted through the shards in order.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        inputs: Mapping[str, str],
        count: Callable[[str], Counted],
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        """Call `count` for each shard whose table is missing or stale.

        `inputs` gives, for each shard, the digest of all that `count` makes its rows from. If that
        digest is empty, or the store is not open for writing, new rows go to a temporary file.
        """
        self._store, self._name, self._inputs, self._count = store, name, inputs, count
        self.shards, self._files = list(inputs), dict[str, Location]()
        self.facts: list[dict[str, Any]] = []
        for done, shard in enumerate(self.shards, start=1):
            header = tables.read_header(path := store.censuses / name / f"{shard}.parquet", dict)
            if header is not None and header.inputs == inputs[shard]:
                self._files[shard] = path
            self.facts.append(
                header.facts if header and shard in self._files else self._make(shard)
            )
            progress(done, len(self.shards))
        self.starts = np.cumsum([0, *(facts["rows"] for facts in self.facts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def _scratch(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(dir=self._store.scratch if self._store.writable else None)

    def _make(self, shard: str) -> dict[str, Any]:
        table, facts = self._count(shard)
        header = Header(self._inputs[shard], "", facts | {"rows": len(table)})
        if self._store.writable and header.inputs:
            self._files[shard] = self._store.censuses / self._name / f"{shard}.parquet"
            self._store.write_table(self._files[shard], table, header)
        else:
            self._files[shard] = local(path := Path(self._scratch.name, shard))
            path.write_bytes(tables.encode_table(table, header))
        return header.facts

    def table(self, number: int, columns: Sequence[str]) -> pa.Table:
        """Return some columns of one shard's rows."""
        shard = self.shards[number]
        with suppress(DamagedFileError):
            table, header = tables.read_table(self._files[shard], tables.NoFacts, list(columns))
            if header.inputs == self._inputs[shard]:
                return table
        self._make(shard)
        return tables.read_table(self._files[shard], tables.NoFacts, list(columns))[0]

    def columns(self, **dtypes: type) -> list[Array]:
        """Return these columns of numbers, for all rows."""
        found: list[Array] = [np.empty(len(self), dtype) for dtype in dtypes.values()]
        for number, (start, stop) in enumerate(pairwise(self.starts)):
            for array, values in zip(found, self.table(number, list(dtypes)).columns, strict=True):
                array[start:stop] = values.to_numpy()
        return found

    def by_shard(self, positions: Array, *columns: str) -> Iterator[tuple[str, pa.Table]]:
        """Yield each shard that has any of the sorted positions, with those rows."""
        for number, rows in by_range(positions, self.starts):
            yield self.shards[number], self.table(number, columns).take(rows)

    def take(self, positions: Array, *columns: str) -> pa.Table:
        """Return the rows at these positions, in the order given. `positions` must not be empty."""
        order = np.argsort(positions, kind="stable")
        found = pa.concat_tables(table for _, table in self.by_shard(positions[order], *columns))
        wide = [
            (f.name, pa.large_string() if f.type == pa.string() else f.type) for f in found.schema
        ]
        return found.cast(pa.schema(wide)).take(np.argsort(order))

    def shard_at(self, position: int) -> str:
        return self.shards[self.starts.searchsorted(position, "right") - 1]


def digest_halves(digests: Sequence[str]) -> tuple[Array, Array]:
    """Return hex digests of 128 bits as two columns of numbers."""
    both = np.frombuffer(bytes.fromhex("".join(digests)), ">u8").astype(np.uint64)
    return both[::2].copy(), both[1::2].copy()
