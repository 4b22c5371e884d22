"""Reuse by content: an item is computed once, whichever shard, column or store it was made for."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import compress
from typing import NamedTuple

from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.sample import Array, Arrays
from embedding_assets.store.column_update import ColumnUpdate
from embedding_assets.store.columns import Column, ColumnReader, is_encoder_error
from embedding_assets.store.digest_map import prefixes
from embedding_assets.store.locations import Location
from embedding_assets.store.reuse_index import ReuseIndex
from embedding_assets.store.store import Store, earlier_copies


class Claim(NamedTuple):
    """The digests that one update is to compute, and the earlier claims that cover the rest."""

    own: list[str]
    rivals: set[int]


class Reuse:
    """Finds the items that are stored under one fingerprint, and copies them into an update."""

    def __init__(self, store: Store, index: ReuseIndex, fingerprint: str) -> None:
        self._store, self._index, self._fingerprint = store, index, fingerprint

    @contextmanager
    def claim(self, update: ColumnUpdate) -> Iterator[Claim]:
        """Keep other shards from computing what this update lacks, for the `with` block."""
        with closing(self._index.claim(self._fingerprint, prefixes(update.missing))) as held:
            taken, rivals = next(held)
            yield Claim(list(compress(update.missing, (~taken).tolist())), rivals)

    def may_hold(self, keys: Array) -> bool:
        return self._index.may_hold(self._fingerprint, keys)

    def add(self, update: ColumnUpdate) -> None:
        """Add an update's items to the index. Call this after the update's last commit."""
        path = update.receipt.relative_to(self._store.root / "embeddings")
        stamp, keys = update.receipt.stat().stamp, prefixes(update.digests())
        self._index.add(self._fingerprint, path, stamp, keys)

    def supply(
        self,
        update: ColumnUpdate,
        meanwhile: Callable[[], None] | None,
        arrays: dict[str, Arrays] | None = None,
    ) -> None:
        """Copy into an update the missing items that are stored elsewhere.

        `meanwhile` is called after each item. Without `meanwhile`, the items are only counted. If
        `arrays` is given, it is filled with the items' arrays, by digest.
        """
        lacking = list(filter(update.lacks, update.missing))
        found = self._index.places(self._fingerprint, prefixes(lacking)) if lacking else []
        roots = (self._store.root, *self._store.others.usable) if any(found) else ()
        for root, places in zip(roots, found, strict=False):
            for place, positions in sorted(places.items(), key=lambda e: (-len(e[1]), e[0])):
                home, fingerprint, shard = place.rsplit("/", 2)
                column = Column(root / "embeddings" / home, fingerprint)
                digests = [lacking[position] for position in positions]
                for receipt in _receipts(column, shard, digests, update):
                    with closing(ColumnReader(column, receipt, missing_ok=True)) as reader:
                        _take(reader, digests, update, meanwhile, arrays, ours=root is roots[0])


def _receipts(
    column: Column, shard: str, digests: list[str], update: ColumnUpdate
) -> Iterator[Location]:
    """Yield the present receipt and then the earlier ones, while one of `digests` is missing."""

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
    """Give an update the missing items that one receipt holds.

    Encoder errors and another store's failures are not taken, as their cause may have passed.
    """
    items = reader.with_digests(digests)
    whole = reader.column.whole_segments(reader.header.facts) if items else {}
    for item in sorted(items, key=lambda item: (item.segment, item.row)):
        usable = item.segment in whole or (
            ours and item.state == "failed" and not is_encoder_error(item)
        )
        if usable and update.lacks(item.digest):
            with suppress(DamagedFileError):  # It is found elsewhere, or computed.
                update.take(reader, item, copy=meanwhile is not None)
                if arrays is not None and item.segment and item.digest not in update.missing:
                    arrays[item.digest] = reader.read(item)
            if meanwhile is not None:
                meanwhile()
