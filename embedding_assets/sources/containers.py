"""Reads images out of files that hold many, such as tars, and keeps the last files open."""

import threading
from abc import ABC, abstractmethod
from typing import Any

from embedding_assets.core.sample import ImageRef
from embedding_assets.sources.base import ImageReader
from embedding_assets.store.locations import Location

_MOST_OPEN = 16


class ContainerReader(ImageReader, ABC):
    """The base of readers for tars and HDF5 files. It keeps the 16 last-used files open."""

    def __init__(self, root: Location) -> None:
        super().__init__(root)
        self._files: dict[str, Any] = {}
        """The open files by path, with the most recently used last."""
        self._lock = threading.Lock()

    @abstractmethod
    def _open(self, path: Location) -> Any: ...

    @abstractmethod
    def _read(self, file: Any, ref: ImageRef) -> bytes: ...

    def read(self, ref: ImageRef) -> bytes:
        with self._lock:
            file = self._files.pop(ref.path, None)
            self._files[ref.path] = self._open(self.root / ref.path) if file is None else file
            if len(self._files) > _MOST_OPEN:
                self._files.pop(next(iter(self._files))).close()
            return self._read(self._files[ref.path], ref)

    def close(self) -> None:
        with self._lock:
            while self._files:
                self._files.popitem()[1].close()
