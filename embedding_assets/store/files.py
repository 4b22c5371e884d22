"""Writes files atomically, so that each reaches the disk whole or not at all."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import h5py

from embedding_assets.store.locations import Location


class _Sink(io.FileIO):
    """The one place where bytes are written, so that an error always names its file."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.name)) from None


@contextmanager
def create(path: Path) -> Iterator[BinaryIO]:
    """Create a file that is synced to disk when the block ends, and removed if the block raises."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with io.BufferedRandom(_Sink(path, "w+"), 1 << 20) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def replace(path: Location, data: bytes, temporary: Path) -> None:
    """Write `data` to `temporary`, and then move that file to `path` atomically."""
    with create(temporary) as file:
        file.write(data)
    path.publish(temporary)


class _DeferredErrors(io.RawIOBase):
    """A file that holds back its first error, and from then on keeps writes in memory.

    HDF5 cannot unwind a failed write: it keeps the file open and may crash the process later. So
    it is told that all went well. It must also read back what it wrote, as it takes the bytes for
    addresses and sizes.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._position, self._size = file, 0, file.seek(0, os.SEEK_END)
        file.flush()
        self._unwritten: list[tuple[int, bytes]] = []
        self._error: BaseException | None = None

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except BaseException as error:
            self._error = self._error or error

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def write(self, data: Any) -> int:
        def write_through() -> None:
            self._file.seek(self._position)
            self._file.write(data)
            self._file.flush()

        if not self._error:
            self._attempt(write_through)
        if self._error:
            self._unwritten.append((self._position, bytes(data)))
        self._position += len(data)
        self._size = max(self._size, self._position)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        """Fill the whole buffer, with zeros past the file's end, as h5py ignores the count."""
        view, start = memoryview(buffer).cast("B"), self._position
        view[:] = bytes(len(view))
        self._attempt(lambda: os.preadv(self._file.fileno(), [view], start))
        self._position += len(view)
        for at, data in self._unwritten:
            if (low := max(at, start)) < (high := min(at + len(data), self._position)):
                view[low - start : high - start] = data[low - at : high - at]
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        if not self._error:
            self._attempt(lambda: self._file.truncate(self._size))
        return self._size

    def check(self) -> None:
        if self._error:
            raise self._error


class Hdf5Writer(h5py.File):  # type: ignore[misc]
    """An HDF5 file for writing, whose write errors are deferred until `check` is called.

    Call `check` often, because writes after a failure pile up in memory.
    """

    def __init__(self, file: _DeferredErrors, mode: str) -> None:
        super().__init__(file, mode)
        self.check = file.check


@contextmanager
def hdf5_writer(file: BinaryIO, mode: str = "w") -> Iterator[Hdf5Writer]:
    """Open `file` as HDF5 for writing. A full disk raises OSError, at the latest on exit."""
    guarded = _DeferredErrors(file)
    try:
        with Hdf5Writer(guarded, mode) as hdf5:
            yield hdf5
    finally:
        guarded.check()


def hdf5_reader(path: Location) -> h5py.File:
    # Without a chunk cache HDF5 reads only the bytes asked for. No lock is needed, because our
    # files are never changed in place.
    with path.on_disk() as file:
        return h5py.File(file, "r", locking=False, rdcc_nbytes=0)
