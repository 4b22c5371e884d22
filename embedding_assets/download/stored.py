"""Looks up URLs among the downloads of all shards, so that each URL is fetched only once."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

import pyarrow.compute as pc

from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.sample import Array
from embedding_assets.core.threads import in_order
from embedding_assets.store import tables
from embedding_assets.store.digest_map import DigestMap, text_prefixes
from embedding_assets.store.downloads import (
    Download,
    Request,
    address_keys,
    downloads_if_any,
    still_stored,
)
from embedding_assets.store.store import Store, shards_in

_REQUESTS_AT_ONCE = 16


class StoredDownloads:
    """An index from URLs to the shards that have downloaded them.

    The index covers what was stored at the first lookup, and what this process has added since.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._map: DigestMap | None = None
        self._claims: dict[Request, threading.Event] = {}

    def _keys_of(self, shard: str) -> Array:
        with suppress(DamagedFileError):
            path, columns = self._store.downloads(shard), ["url", "path"]
            table, _ = tables.read_table(path, tables.NoFacts, columns)
            return text_prefixes(table["url"].filter(pc.not_equal(table["path"], "")))
        return address_keys([])

    def _note(self, keys: Array, shard: str) -> None:
        assert self._map is not None
        self._map.add(keys, shard)
        if self._map.is_full:
            self._map.turn_page()

    def find(self, urls: Collection[str]) -> dict[str, list[Download]]:
        """Return the stored downloads of each URL that has any."""
        store, found = self._store, defaultdict(list)
        with self._lock:
            if self._map is None:
                shards, self._map = shards_in(store.download_receipts), DigestMap()
                width = 1 if store.root.is_local else _REQUESTS_AT_ONCE
                for shard, keys in zip(shards, in_order(self._keys_of, shards, width), strict=True):
                    self._note(keys, shard)
            holders = self._map.places(address_keys(list(urls)))
        for shard in holders:
            theirs = [
                i for i in downloads_if_any(store, shard).values() if i.url in urls and i.path
            ]
            for item in still_stored(store, theirs):
                found[item.url].append(item)
        return found

    @contextmanager
    def claiming(
        self, shard: str, requests: Iterable[Request]
    ) -> Iterator[dict[Request, threading.Event]]:
        """Claim requests for a shard, so that no other shard of this process fetches them too.

        Yield the requests that another shard has already claimed, each with an event that is set
        when that shard ends. The caller must store the remaining requests before the block ends.
        """
        ended = threading.Event()
        with self._lock:
            claims = {request: self._claims.setdefault(request, ended) for request in requests}
        own = [request for request, event in claims.items() if event is ended]
        try:
            yield {request: event for request, event in claims.items() if event is not ended}
        finally:
            with self._lock:
                if self._map is not None:
                    self._note(address_keys([request.url for request in own]), shard)
                for request in own:
                    del self._claims[request]
            ended.set()
