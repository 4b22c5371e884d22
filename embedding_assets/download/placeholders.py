"""Finds the pictures that hosts send for images that are gone, such as "photo unavailable"."""

from collections import Counter
from collections.abc import Collection, Sequence

from embedding_assets.store import tables
from embedding_assets.store.downloads import UNFINISHED, Download, downloads_if_any, write_downloads
from embedding_assets.store.store import Store

_FEWEST_ADDRESSES = 5
"""How many URLs of one shard must redirect to a picture for it to count as a placeholder. The
picture then counts as a placeholder in every shard."""


def _name(address: str) -> str:
    return address.partition("?")[0].rstrip("/").rpartition("/")[2].rpartition(".")[0] or address


def _picture(item: Download) -> str:
    """Return the digest of the served picture if the URL redirected to an unrelated file name, and
    otherwise ""."""
    is_unrelated = item.redirect and _name(item.url) != _name(item.redirect)
    return item.original or item.digest if is_unrelated else ""


class Placeholders:
    """Detects placeholder pictures, and records their digests in the store.

    With each digest, the store notes whether all shards have been searched for it.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    def _read(self) -> dict[str, bool]:
        return dict(tables.read_json(self._store.placeholders) or {})

    def among(self, items: Collection[Download]) -> list[Download]:
        """Return the downloads of one shard that gave a placeholder."""
        suspects = [item for item in items if _picture(item)]
        counts, known = Counter(map(_picture, suspects)), self._read() if suspects else {}
        if new := {p for p, count in counts.items() if count >= _FEWEST_ADDRESSES} - known.keys():
            with self._store.lock("placeholders"):
                known = dict.fromkeys(new, False) | self._read()
                self._store.write_json(self._store.placeholders, known)
        return [item for item in suspects if _picture(item) in known]

    def spread(self, shards: Sequence[str]) -> list[str]:
        """Mark as stale, and return, the shards that hold a placeholder which was detected after
        they were built."""
        store, stale = self._store, []
        if not (new := {digest for digest, is_spread in self._read().items() if not is_spread}):
            return []
        store.open()
        for shard in shards:
            with store.lock(shard):
                if new.intersection(
                    map(_picture, items := downloads_if_any(store, shard).values())
                ):
                    write_downloads(store, shard, items, UNFINISHED)
                    stale.append(shard)
        if len(shards) == len(store.shards()):
            with store.lock("placeholders"):
                store.write_json(store.placeholders, self._read() | dict.fromkeys(new, True))
        return stale
