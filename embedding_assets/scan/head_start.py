"""Lists a new store's first shards while the scan goes on, so that the models need not wait for it.

These listings are provisional: a later file may repeat a key. The finished scan replaces those that
differ, and the arrays that were computed for them are found again by their content.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import accumulate, compress

import numpy as np
import pyarrow as pa

from embedding_assets.core.sample import Array
from embedding_assets.pipeline.spec import Spec
from embedding_assets.scan import sharding
from embedding_assets.scan.listings import listing_header
from embedding_assets.scan.parts import UNSETTLED, Outline, PartReader
from embedding_assets.store.store import Store, shard_name

_QUICK_SCAN_SECONDS = 2.0
"""A scan that ends sooner needs no head start, as a model takes longer to load."""


class HeadStart:
    """Writes provisional listings during a scan, and hands their shards over to be built.

    `offer` is called on the scan's thread, and `take` on the thread that builds.
    """

    def __init__(self, spec: Spec, store: Store, at_once: int) -> None:
        self._spec, self._store, self._at_once = spec, store, at_once
        self._due = time.monotonic() + _QUICK_SCAN_SECONDS
        self._chunks: deque[tuple[Callable[[], pa.Table], Array, bool]] = deque()
        """The chunks in no listing yet: how to read each, its outline, and if it ends a part."""
        self._skipped = self._waiting = self._listed = self._rows = self._work = 0
        self._ready: deque[str] = deque()
        self.expected_samples = 0

    def take(self) -> list[str]:
        """Return the shards that have been listed since the last call."""
        return [self._ready.popleft() for _ in range(len(self._ready))]

    def offer(self, reader: PartReader, name: str, outline: Outline) -> None:
        """Take in the source's next part, and list as many shards as can be built at once."""
        rows, facts = outline
        self._rows, self._work = self._rows + len(rows), self._work + reader.parts[name].work
        self.expected_samples = self._rows * reader.work // max(self._work, 1)
        if not facts.is_kept or (rows["flags"] & UNSETTLED).any():
            self._due = math.inf  # Nothing from here on is known until the scan has ended.
        for number, (count, _) in enumerate(facts.chunks if self._due < math.inf else ()):
            read = partial(reader.stored_chunk, name, number, facts)
            self._chunks.append((read, rows[:count], count == len(rows)))
            rows, self._waiting = rows[count:], self._waiting + count
        while time.monotonic() >= self._due and len(self._ready) < self._at_once:
            if not (size := self._next_size()):
                return
            self._list(size)

    def _next_size(self) -> int:
        """Return the rows of the next shard, or 0 if they have not all been read."""
        spec = self._spec
        if spec.source.parts_are_shards and spec.shard_size is None:
            sizes = accumulate(len(rows) for _, rows, _ in self._chunks)
            return next(compress(sizes, (is_last for *_, is_last in self._chunks)), 0)
        size = spec.shard_size or sharding.shard_size_for(spec, self.expected_samples)
        return size if size <= self._waiting else 0

    def _list(self, size: int) -> None:
        tables, outlines, self._waiting = [], [], self._waiting - size
        while size:
            read, rows, _ = self._chunks[0]
            outlines.append(rows[self._skipped : self._skipped + size])
            tables.append(read().slice(self._skipped, size).drop_columns("origin"))
            size, self._skipped = size - len(outlines[-1]), self._skipped + len(outlines[-1])
            if self._skipped == len(rows):
                self._chunks.popleft()
                self._skipped = 0
        rows = np.concatenate(outlines)
        firsts = np.unique(rows["key"], return_index=True)[1]
        table = pa.concat_tables(tables, promote_options="permissive").take(firsts).sort_by("key")
        outline = (rows[column][firsts] for column in ("digest", "flags", "blank"))
        header = listing_header(self._spec, table, *outline)
        self._store.write_table(
            self._store.listing(shard := shard_name(self._listed)), table, header
        )
        self._listed += 1
        self._ready.append(shard)
