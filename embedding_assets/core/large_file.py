"""A file that is too large to hold in memory, and is read in pieces."""

import io
import os
from typing import BinaryIO, TypeAlias

import xxhash

from embedding_assets.core.errors import SourceChangedError

LARGE_BYTES = 8 << 20
_BLOCK = 1 << 20


class LargeFile:
    """A file that is read in pieces, and is checked against the digest it was opened with.

    The digest is checked once. After that, each read checks that the file has not been written to.
    """

    def __init__(self, file: BinaryIO, digest: str, name: object) -> None:
        with file:
            self._descriptor, self._name = os.dup(file.fileno()), name
        self._status, hasher = self._present_status(), xxhash.xxh3_128()
        self.size = self._status[0]
        for start in range(0, self.size, _BLOCK):
            hasher.update(self.read_at(start, _BLOCK))
        if hasher.hexdigest() != digest:
            raise SourceChangedError(name)

    def __del__(self) -> None:
        os.close(self._descriptor)

    def _present_status(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def read_at(self, start: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, start)
        if self._present_status() != self._status:
            raise SourceChangedError(self._name)
        return data


Content: TypeAlias = bytes | LargeFile
"""The content of a media file."""


class _Reader(io.RawIOBase):
    def __init__(self, file: LargeFile) -> None:
        self._file, self._position = file, 0

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._file.read_at(self._position, self._file.size if size < 0 else size)
        self._position += len(data)
        return data


def as_stream(content: Content) -> io.BytesIO | io.RawIOBase:
    """Return a seekable stream that starts at the content's first byte."""
    return io.BytesIO(content) if isinstance(content, bytes) else _Reader(content)
