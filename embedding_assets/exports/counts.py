"""Maintains an export's index, such as sizes.json, with the number of samples in each file."""

import json
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from embedding_assets.store import files
from embedding_assets.store.ledger import Entry
from embedding_assets.store.locations import Location
from embedding_assets.store.store import Store

_STEPS = 20


class Counts:
    """Reads and updates an export's index file, which maps file names to sample counts."""

    def __init__(
        self,
        path: Location,
        store: Store,
        temporary: Callable[[Location], Path],
        from_ledgers: Callable[[], dict[str, int]],
    ) -> None:
        """`from_ledgers` rebuilds all counts, in case the index file is lost or damaged."""
        self.path, self._store = path, store
        self._temporary, self._from_ledgers = temporary, from_ledgers
        self._last_read: tuple[str, dict[str, Any] | None] = "", None
        self._waiting: dict[str, int] = {}

    def read(self) -> dict[str, Any]:
        return self._read_if_sound() or {}

    def _read_if_sound(self) -> dict[str, Any] | None:
        try:
            if (stamp := self.path.stat().stamp) != self._last_read[0]:
                counts = json.loads(self.path.read_bytes())
                self._last_read = stamp, counts if isinstance(counts, dict) else None
        except (FileNotFoundError, ValueError):
            return None
        return self._last_read[1]

    def has(self, entries: Iterable[Entry]) -> bool:
        counts = ChainMap(self._waiting.copy(), self.read())
        return all(counts.get(entry.path) == entry.samples for entry in entries)

    def add(self, entries: Iterable[Entry]) -> None:
        """Queue these files' counts, and write the index once enough are queued or on `flush`.

        Rewriting a large index for every shard would take time quadratic in the number of shards.
        """
        self._waiting |= {entry.path: entry.samples for entry in entries}
        if _STEPS * len(self._waiting) >= len(self.read()):
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self.write(self._waiting)
            self._waiting = {}

    def write(self, new: dict[str, int], gone: Collection[str] = ()) -> None:
        with self._store.lock("index"):
            self._last_read = "", None
            before = self._read_if_sound()
            known = self._from_ledgers() if before is None else before
            counts = {name: count for name, count in known.items() if name not in gone} | new
            if counts != before:
                data = json.dumps(dict(sorted(counts.items())), indent=1).encode() + b"\n"
                files.replace(self.path, data, self._temporary(self.path))
            self._last_read = "", None
