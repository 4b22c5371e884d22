"""How files reach the disk: whole or not at all."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import h5py

from embedding_assets.store import locations
from embedding_assets.store.cache import process_cache
from embedding_assets.store.locations import Place
from embedding_assets.store.s3 import RemotePath


def size_of(path: str | Place) -> int | None:
    try:
        return (path.stat() if isinstance(path, RemotePath) else os.stat(path)).st_size
    except (FileNotFoundError, NotADirectoryError):
        return None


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
        with io.BufferedRandom(_Sink(path, "w+"), 1 << 16) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def publish(temporary: Path, path: Place, *, read_soon: bool = False) -> None:
    """Give a finished file its name. Readers see the old file or the new one."""
    if isinstance(path, Path):
        path.parent.mkdir(parents=True, exist_ok=True)
        os.replace(temporary, path)
        return
    try:
        path.upload(temporary)
        if read_soon:
            with process_cache().copy_of(path, locations.stamp(path.stat()), ready=temporary):
                pass
    finally:
        temporary.unlink(missing_ok=True)


def replace(path: Place, data: bytes, temporary: Path) -> None:
    with create(temporary) as file:
        file.write(data)
    publish(temporary, path)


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


def hdf5_reader(path: Place) -> h5py.File:
    # Without a chunk cache HDF5 reads only the bytes asked for. No lock is needed, because our
    # files are never changed in place.
    with locations.on_disk(path) as file:
        return h5py.File(file, "r", locking=False, rdcc_nbytes=0)
