"""Caches what a process knows about S3 objects, so that it need not ask the server again.

An object's status is cached while `cached_listings` covers its folder, and while this process holds
the lock of its shard. A table's footer is cached for as long as the object keeps its ETag.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple
from weakref import WeakValueDictionary

from embedding_assets.store.status import Status

_SMALL = 4096
_OF_A_SHARD = re.compile(r".*/([0-9]{5,})(\.parquet|-[0-9a-f]{32}\.h5)|.*/current\.json")
_LEASE = re.compile(r".*/(locks|jobs)(/[^/]+)?")

Folders = defaultdict[str, dict[str, Status]]


class Seen(NamedTuple):
    """The cached status of one object, and its bytes if they were kept."""

    status: Status | None
    """None if there is no such object."""
    data: bytes | None = None


class StatusCache:
    """Caches the statuses, folder listings and Parquet footers of objects, by address."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._roots: dict[str, Callable[[], Mapping[str, Status]]] = {}
        self._listed: dict[str, Folders] = {}
        self._store = ""
        self._held: dict[str | None, dict[str, Seen]] = {}
        """The cached objects of each locked shard. Those that all shards share are under None."""
        self.ends: dict[str, tuple[str, bytes]] = {}
        """For each address, a stamp and either a small object's bytes or a table's footer."""
        self.new_ends = 0
        self._turns: WeakValueDictionary[str, threading.RLock] = WeakValueDictionary()

    def turn(self, address: str) -> AbstractContextManager[object]:
        """Return the lock for requests about one object.

        Hold it from the request until `saw`, so that an older answer cannot replace a newer one.
        """
        with self._lock:
            return self._turns.setdefault(address, threading.RLock())

    @contextmanager
    def cached_listings(
        self, roots: Mapping[str, Callable[[], Mapping[str, Status]]]
    ) -> Iterator[None]:
        """Answer from one listing of each root during the block.

        A root is listed when it is first needed. What other processes write after that is not seen.
        """
        with self._lock:
            added = roots.keys() - self._roots.keys()
            self._roots = {**roots, **self._roots}
        try:
            yield
        finally:
            with self._lock:
                for root in added:
                    del self._roots[root]
                    self._listed.pop(root, None)

    @contextmanager
    def holding(self, store: str, shard: str) -> Iterator[None]:
        """Cache a shard's objects during the block. The caller must hold the shard's lock."""
        with self._lock:
            self._store, self._held[shard], self._held[None] = store, {}, {}
        try:
            yield
        finally:
            with self._lock:
                del self._held[shard]
                if len(self._held) == 1:
                    self._held.clear()

    def _of_held_shard(self, address: str) -> dict[str, Seen] | None:
        found = address.startswith(f"{self._store}/") and _OF_A_SHARD.fullmatch(address)
        return self._held.get(found[1]) if found else None

    def is_held(self, address: str) -> bool:
        return self._of_held_shard(address) is not None

    def folder(self, address: str) -> dict[str, Status] | None:
        """Return the objects directly in a folder, or None if no cached listing covers it."""
        with self._lock:
            root = next((r for r in self._roots if f"{address}/".startswith(f"{r}/")), None)
            if root is None or _LEASE.fullmatch(address):
                return None
            if root not in self._listed:
                folders: Folders = defaultdict(dict)
                for path, status in self._roots[root]().items():
                    parent, _, name = f"{root}/{path}".rpartition("/")
                    folders[parent][name] = status
                self._listed[root] = folders
            return self._listed[root].get(address, {})

    def get(self, address: str) -> Seen | None:
        if (held := self._of_held_shard(address)) is not None:
            return held.get(address)
        parent, _, name = address.rpartition("/")
        if (folder := self.folder(parent)) is None:
            return None
        return None if self.folder(address) else Seen(folder.get(name))

    def content(self, address: str, *, footer_will_do: bool) -> bytes | None:
        if (seen := self.get(address)) is None:
            return None
        if seen.status is None:
            raise FileNotFoundError(address)
        stamp, end = self.ends.get(address, ("", b""))
        serves = stamp == seen.status.stamp and (footer_will_do or len(end) == seen.status.size)
        return seen.data or (end if serves else None)

    def saw(self, address: str, status: Status | None, end: bytes = b"") -> None:
        """Record a request's answer. `end` is the object's last bytes, as read or written."""
        whole = status is not None and len(end) == status.size
        parent, _, name = address.rpartition("/")
        with self._lock:
            if (held := self._of_held_shard(address)) is not None:
                held[address] = Seen(status, end if whole and not name.endswith(".h5") else None)
            for root, folders in self._listed.items():
                if address.startswith(f"{root}/"):
                    folders[parent].pop(name, None)
                    folders[parent].update({name: status} if status else {})
            if status is None or not end or not name.endswith((".parquet", ".json")):
                return
            footer = int.from_bytes(end[-8:-4], "little") + 8
            size = status.size if whole and status.size <= _SMALL else footer
            if size <= len(end) and self.ends.get(address) != (status.stamp, end[-size:]):
                self.ends[address] = status.stamp, end[-size:]
                self.new_ends += 1

    def forget(self, address: str) -> None:
        """Drop a locked shard's object before a write, which may take effect even if it fails."""
        with self._lock:
            (self._of_held_shard(address) or {}).pop(address, None)
