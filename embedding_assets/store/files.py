"""How files reach the disk: whole or not at all."""

import io
import os
from collections.abc import Iterator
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
    """A new file that is on the disk when the block ends, and gone if the block raises."""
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
    with create(temporary) as file:
        file.write(data)
    path.publish(temporary)


class _DeferredErrors:
    """A file that holds back its first error.

    HDF5 cannot unwind a failed write: it keeps the file open and may crash the process later. So
    it is told that all went well, and the error is raised once HDF5 has returned.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error: BaseException | None = None

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._file, name)

        def call(*arguments: Any) -> Any:
            if self._error is None:
                try:
                    return method(*arguments)
                except BaseException as error:
                    self._error = error
            return b"" if name == "read" else 0

        return call

    def check(self) -> None:
        if self._error is not None:
            raise self._error


@contextmanager
def hdf5_writer(file: BinaryIO, mode: str = "w") -> Iterator[h5py.File]:
    """`file` as HDF5. A full disk surfaces as a plain OSError when the block ends."""
    guarded = _DeferredErrors(file)
    try:
        with h5py.File(guarded, mode) as hdf5:
            yield hdf5
    finally:
        guarded.check()


def hdf5_reader(path: Location) -> h5py.File:
    # Without a chunk cache HDF5 reads only the bytes asked for. No lock is needed, because our
    # files are never changed in place.
    with path.on_disk() as file:
        return h5py.File(file, "r", locking=False, rdcc_nbytes=0)
