"""Segments: immutable HDF5 files that hold the arrays of many items.

Each array name is a group of three datasets. `values` holds every item's elements end to end, row
`i` is `values[offsets[i]:offsets[i + 1]]`, and `shapes[i]` is its shape. An item without that array
has no elements, and -1s for a shape.
"""

import errno
import io
import json
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import h5py
import numpy as np
import xxhash

from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.sample import Array, Arrays
from embedding_assets.store import files
from embedding_assets.store.locations import Location, local

_BUFFER_BYTES = 8 << 20
_CHUNK_BYTES = 1 << 20
_SMALL_BYTES = 1 << 18


@lru_cache(1024)
def _description(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return f"{name}:{dtype.str}:{shape}".encode()


def checksum(arrays: Arrays) -> str:
    hasher = xxhash.xxh3_64()
    for name in sorted(arrays):
        array = arrays[name]
        hasher.update(_description(name, array.dtype, array.shape))
        hasher.update(np.ascontiguousarray(array).reshape(-1).data)
    return hasher.hexdigest()


class _Ragged:
    """One array name, across the rows of a segment that is being written."""

    def __init__(self, group: h5py.Group, first: Array) -> None:
        self._group = group
        self._kind = first.dtype, first.ndim
        self._shapes: dict[int, tuple[int, ...]] = {}
        self._pending: list[Array] = []

    def add(self, row: int, array: Array) -> None:
        if (array.dtype, array.ndim) != self._kind:
            raise ValueError(f"{self._group.name} changed its dtype or rank within a segment.")
        self._shapes[row] = array.shape
        self._pending.append(array.reshape(-1))

    def flush(self) -> None:
        if not self._pending:
            return
        block = np.concatenate(self._pending)
        self._pending.clear()
        if "values" not in self._group:
            # A chunk takes its full size on disk, so a small segment gets small chunks.
            chunk = max(1, min(block.size, _CHUNK_BYTES // block.itemsize))
            self._group.create_dataset(
                "values", (0,), block.dtype, maxshape=(None,), chunks=(chunk,)
            )
        values = self._group["values"]
        start = len(values)
        values.resize((start + block.size,))
        values[start:] = block

    def finish(self, rows: int) -> None:
        self.flush()
        shapes = np.full((rows, self._kind[1]), -1, np.int64)
        sizes = np.zeros(rows + 1, np.int64)
        present = np.fromiter(self._shapes, np.int64)
        shapes[present] = list(self._shapes.values())
        sizes[present + 1] = shapes[present].prod(axis=1)
        self._group["shapes"] = shapes
        self._group["offsets"] = sizes.cumsum()


class SegmentWriter:
    """Appends items to a segment, holding only a few megabytes at a time."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self._arrays: dict[str, _Ragged] = {}
        self.rows = 0
        self._buffered = 0

    @classmethod
    @contextmanager
    def create(cls, path: Path, info: dict[str, Any]) -> Iterator[Self]:
        """`info` records how the arrays were really made, such as the device and precision."""
        with files.create(path) as raw, files.hdf5_writer(raw) as file:
            writer = cls(file)
            yield writer
            for ragged in writer._arrays.values():
                ragged.finish(writer.rows)
            # Fixed-length strings keep HDF5's global heap, which has no checksum, out of the file.
            file.attrs["arrays"] = np.bytes_(json.dumps(list(writer._arrays)))
            file.attrs["info"] = np.bytes_(json.dumps(info))

    def add(self, arrays: Arrays) -> int:
        """Append one item, and return its row."""
        for name, array in arrays.items():
            if name not in self._arrays:
                self._arrays[name] = _Ragged(self._file.create_group(name), array)
            self._arrays[name].add(self.rows, array)
            self._buffered += array.nbytes
        if self._buffered >= _BUFFER_BYTES:
            for ragged in self._arrays.values():
                ragged.flush()
            self._buffered = 0
        self.rows += 1
        return self.rows - 1


_UNREADABLE = (OSError, KeyError, ValueError, IndexError, RuntimeError, TypeError, OverflowError)


class _Stored(NamedTuple):
    """Where one array name's values lie in the file."""

    dtype: np.dtype[Any]
    chunk_bytes: int
    addresses: dict[int, int]
    """Of each chunk, by its number."""
    offsets: Array
    shapes: Array

    @classmethod
    def of(cls, group: h5py.Group) -> Self:
        values, addresses = group["values"], {}
        (chunk,) = values.chunks

        def record(found: Any) -> None:
            addresses[found.chunk_offset[0] // chunk] = found.byte_offset

        values.id.chunk_iter(record)
        index = group["offsets"][:], group["shapes"][:]
        return cls(values.dtype, chunk * values.dtype.itemsize, addresses, *index)


class Segment:
    """An open segment. Every item read is checked against its checksum.

    HDF5 says where the chunks are, and rows are then read straight from the file: a small row takes
    a fraction of the time, and holds no lock that other segments wait for.
    """

    def __init__(self, path: Location) -> None:
        self._path, self._lock = path, threading.Lock()
        try:
            with path.on_disk() as file:
                with files.hdf5_reader(local(file)) as hdf5:
                    names = json.loads(hdf5.attrs["arrays"])
                    self._arrays = {name: _Stored.of(hdf5[name]) for name in names}
                self._size = file.stat().st_size
                # Each system call lets other threads take the GIL, and a small row is not worth it.
                small = self._size <= _SMALL_BYTES
                self._file = io.BytesIO(file.read_bytes()) if small else io.FileIO(file)
        except _UNREADABLE as error:
            self._fail(error)

    def _fail(self, error: Exception) -> NoReturn:
        lasting = not isinstance(error, OSError) or error.errno in (None, 0, errno.EINVAL)
        if not lasting and self._path.exists():
            raise error
        raise DamagedFileError(self._path) from error

    def _elements(self, stored: _Stored, start: int, stop: int) -> Array:
        if (stop - start) * stored.dtype.itemsize > self._size or stored.dtype.hasobject:
            raise ValueError("The index is damaged.")
        values = np.empty(stop - start, stored.dtype)
        rest, position = values.view(np.uint8).data, start * values.itemsize
        with self._lock:
            while rest:
                number, within = divmod(position, stored.chunk_bytes)
                self._file.seek(stored.addresses[number] + within)
                if not (count := self._file.readinto(rest[: stored.chunk_bytes - within])):
                    raise ValueError("The file is cut short.")
                rest, position = rest[count:], position + count
        return values

    def read(self, row: int, expected_checksum: str) -> Arrays:
        arrays = {}
        try:
            for name, stored in self._arrays.items():
                start, stop = stored.offsets[row : row + 2].tolist()
                if math.prod(shape := stored.shapes[row].tolist()) == stop - start:
                    arrays[name] = self._elements(stored, start, stop).reshape(shape)
        except _UNREADABLE as error:
            self._fail(error)
        if checksum(arrays) != expected_checksum:
            raise DamagedFileError(self._path)
        return arrays

    def close(self) -> None:
        self._file.close()
