"""Tracks where each computed item is stored, and which shard is now computing each other item."""

import threading
from collections.abc import Generator
from itertools import count

import numpy as np

from embedding_assets.core.sample import Array
from embedding_assets.store.index import Index
from embedding_assets.store.store import Store


class ReuseIndex:
    """A run's shared index of stored items, and of the items that shards have claimed.

    The driver process has one, and its workers call it. Digests are passed as prefixes, so every
    answer is a hint that the caller checks against the store.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._numbers = store, count()
        self._indexes: dict[str, list[Index]] = {}
        """For each fingerprint, the index of our store and then of each store under `reuse:`. They
        are opened at the first miss."""
        self._lock, self._claiming = threading.Lock(), threading.Condition()
        self._claims: dict[int, tuple[str, Array]] = {}

    def claim(self, fingerprint: str, keys: Array) -> Generator[tuple[Array, set[int]], None, None]:
        """Claim the keys that no other shard is computing, until this generator is closed.

        It yields a mask of the keys that earlier claims hold, and the numbers of those claims. A
        claim waits only for earlier ones, so claims never wait in a circle.
        """
        order, taken, rivals = np.argsort(keys), np.zeros(len(keys), bool), set()
        ordered = keys[order]
        with self._claiming:
            for other, (theirs, held) in self._claims.items():
                if theirs == fingerprint and len(held):
                    shared = held.take(held.searchsorted(ordered), mode="clip") == ordered
                    taken[order[shared]] = True
                    rivals |= {other} if shared.any() else set()
            self._claims[number := next(self._numbers)] = fingerprint, ordered[~taken[order]]
        try:
            yield taken, rivals
        finally:
            with self._claiming:
                del self._claims[number]
                self._claiming.notify_all()

    def wait_for(self, claims: set[int], seconds: float) -> bool:
        """Return whether all of these claims have ended, after at most `seconds`."""
        with self._claiming:
            return self._claiming.wait_for(lambda: claims.isdisjoint(self._claims), seconds)

    def _opened(self, fingerprint: str) -> list[Index]:
        if fingerprint not in self._indexes:
            roots = self._store.root, *self._store.others.usable
            self._indexes[fingerprint] = [Index(root, fingerprint, self._store) for root in roots]
        return self._indexes[fingerprint]

    def is_empty(self, fingerprint: str) -> bool:
        with self._lock:
            return not any(self._opened(fingerprint))

    def may_hold(self, fingerprint: str, keys: Array) -> bool:
        with self._lock:
            return any(index.may_hold(keys) for index in self._opened(fingerprint))

    def places(self, fingerprint: str, keys: Array) -> list[dict[str, list[int]]]:
        """Return, for each store, the positions of the keys that each of its shards may hold."""
        with self._lock:
            return [index.places(keys) for index in self._opened(fingerprint)]

    def add(self, fingerprint: str, receipt: str, stamp: str, keys: Array) -> None:
        """Add a receipt that was just written. Its path is relative to `embeddings/`."""
        with self._lock:
            for ours in self._indexes.get(fingerprint, [])[:1]:
                ours.add(receipt, stamp, keys)

    def save(self) -> None:
        with self._lock:
            for indexes in self._indexes.values():
                for index in indexes:
                    index.save()
