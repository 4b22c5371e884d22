"""Pixels that one encoder made for the next, so that a shard's images are decoded only once."""

import pickle
import tempfile
import threading
from contextlib import suppress
from typing import IO

from embedding_assets.core.sample import Arrays
from embedding_assets.images.preparation import Preparation

_MOST_BYTES = 2 << 30


class PixelSpool:
    """An unnamed temporary file. What does not fit in it, or on its disk, is decoded again."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._spans: dict[tuple[object, str], tuple[int, int]] = {}
        self._end, self._lock = 0, threading.Lock()

    @staticmethod
    def kind(preparation: Preparation) -> object:
        """Equal for preparations that give the very same pixels."""
        return type(preparation), preparation.fingerprint

    @property
    def is_full(self) -> bool:
        return self._end >= _MOST_BYTES

    def put(self, kind: object, digest: str, arrays: Arrays) -> None:
        data = pickle.dumps(arrays, pickle.HIGHEST_PROTOCOL)
        with self._lock, suppress(OSError):
            start, self._end = self._end, _MOST_BYTES
            if start < _MOST_BYTES:
                self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                self._file.seek(start)
                if self._file.write(data) == len(data):
                    self._spans[kind, digest], self._end = (start, len(data)), start + len(data)

    def get(self, kind: object, digest: str) -> Arrays | None:
        with self._lock:
            if self._file is None or (span := self._spans.get((kind, digest))) is None:
                return None
            self._file.seek(span[0])
            data = self._file.read(span[1])
        arrays: Arrays = pickle.loads(data)
        return arrays

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                self._file.close()
            self._file, self._end = None, _MOST_BYTES
