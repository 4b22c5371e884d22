"""Keeps bytes for the later stages of a shard, so that they are not read or decoded again."""

import tempfile
import threading
from collections.abc import Hashable
from contextlib import suppress
from typing import IO

_MOST_IN_MEMORY = 64 << 20
_MOST_BYTES = 2 << 30


class Spool:
    """A thread-safe cache of bytes, with a size limit.

    The first values stay in memory, and the rest go to an unnamed temporary file. A value that does
    not fit in `room`, or on that file's disk, is dropped, and the caller makes it again.
    """

    def __init__(self, room: float = 0) -> None:
        self._room, self._lock = min(room, _MOST_BYTES), threading.Lock()
        self._values: dict[Hashable, bytes | tuple[int, int]] = {}
        """Maps each key to the value itself, or to the value's start and size in the file."""
        self._file: IO[bytes] | None = None
        self._used = self._end = 0

    @property
    def is_full(self) -> bool:
        return self._used >= self._room

    def put(self, key: Hashable, data: bytes) -> None:
        with self._lock, suppress(OSError):
            if self.is_full or key in self._values:
                return
            self._used += len(data)
            if self._used <= _MOST_IN_MEMORY:
                self._values[key] = data
                return
            room, self._room = self._room, 0  # It stays full unless the write succeeds.
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._file.seek(self._end)
            if self._file.write(data) == len(data):
                self._values[key] = self._end, len(data)
                self._end, self._room = self._end + len(data), room

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def get(self, key: Hashable) -> bytes | None:
        with self._lock:
            if not isinstance(value := self._values.get(key), tuple):
                return value
            assert self._file is not None
            self._file.seek(value[0])
            return self._file.read(value[1])

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                self._file.close()
            self._values, self._room = {}, 0
