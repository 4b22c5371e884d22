"""Reuse by content: an item is computed once, whichever shard, column or store it was made for."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.sample import Array, Arrays
from embedding_assets.store.column_update import ColumnUpdate
from embedding_assets.store.columns import Column, ColumnReader
from embedding_assets.store.index import Index
from embedding_assets.store.locations import Location
from embedding_assets.store.store import Store, earlier_copies


class Claim(NamedTuple):
    """The digests that one update of this process is to compute."""

    own: set[str]
    ended: threading.Event
    awaited: list[threading.Event]
    """The earlier claims that have the rest of what it lacks."""


class Reuse:
    """For all the columns with one fingerprint. It is called on many threads."""

    def __init__(self, store: Store, fingerprint: str) -> None:
        self._store, self._fingerprint = store, fingerprint
        self._indexes: list[Index] = []
        """Our store's, then those under `reuse:`. They are opened when an item is first missed."""
        self._lock, self._claiming = threading.Lock(), threading.Lock()
        self._claims: dict[threading.Event, set[str]] = {}

    @contextmanager
    def claim(self, digests: Collection[str]) -> Iterator[Claim]:
        """A claim waits only for earlier ones, so none waits for itself."""
        own, ended = set(digests), threading.Event()
        with self._claiming:
            rivals = {end: held for end, held in self._claims.items() if not own.isdisjoint(held)}
            own.difference_update(*rivals.values())
            self._claims[ended] = own
        try:
            yield Claim(own, ended, list(rivals))
        finally:
            ended.set()
            with self._claiming:
                del self._claims[ended]

    def _opened(self) -> list[Index]:
        if not self._indexes:
            roots = self._store.root, *self._store.others.usable
            self._indexes = [Index(root, self._fingerprint, self._store) for root in roots]
        return self._indexes

    def may_hold(self, prefixes: Array) -> bool:
        with self._lock:
            return any(index.may_hold(prefixes) for index in self._opened())

    def add(self, update: ColumnUpdate) -> None:
        """After its last commit."""
        with self._lock:
            if self._indexes:
                self._indexes[0].add(update.receipt, update.digests())

    def save(self) -> None:
        with self._lock:
            for index in self._indexes:
                index.save()

    def supply(
        self,
        update: ColumnUpdate,
        meanwhile: Callable[[], None] | None,
        arrays: dict[str, Arrays] | None = None,
    ) -> None:
        """Copy in the missing items that are stored. Without `meanwhile`, only count them.

        `arrays` is given theirs, by digest.
        """
        lacking = list(filter(update.lacks, update.missing))
        with self._lock:
            indexes = self._opened() if lacking else []
            found = [index.places(lacking) for index in indexes]
        for index, places in zip(indexes, found, strict=True):
            for place, digests in sorted(places.items(), key=lambda e: (-len(e[1]), e[0])):
                home, fingerprint, shard = place.rsplit("/", 2)
                column = Column(index.folder / home, fingerprint)
                for receipt in _receipts(column, shard, digests, update):
                    with closing(ColumnReader(column, receipt, missing_ok=True)) as reader:
                        _take(reader, digests, update, meanwhile, arrays, ours=index is indexes[0])


def _receipts(
    column: Column, shard: str, digests: list[str], update: ColumnUpdate
) -> Iterator[Location]:
    """The present one and then the earlier ones, for as long as one of `digests` is missing."""

    def lacks_some() -> bool:
        return any(map(update.lacks, digests))

    if lacks_some():
        yield column.receipt(shard)
    if lacks_some():
        folder = earlier_copies(column.receipt(shard))
        yield from (folder / name for name in sorted(folder.names()) if lacks_some())


def _take(
    reader: ColumnReader,
    digests: list[str],
    update: ColumnUpdate,
    meanwhile: Callable[[], None] | None,
    arrays: dict[str, Arrays] | None,
    *,
    ours: bool,
) -> None:
    """Another store's failures are not taken, as their cause may lie in its machine."""
    items = reader.with_digests(digests)
    whole = reader.column.whole_segments(reader.header.facts) if items else {}
    for item in sorted(items, key=lambda item: (item.segment, item.row)):
        usable = item.segment in whole or (ours and item.state == "failed")
        if usable and update.lacks(item.digest):
            with suppress(DamagedFileError):  # It is found elsewhere, or computed.
                update.take(reader, item, copy=meanwhile is not None)
                if arrays is not None and item.segment and item.digest not in update.missing:
                    arrays[item.digest] = reader.read(item)
            if meanwhile is not None:
                meanwhile()
