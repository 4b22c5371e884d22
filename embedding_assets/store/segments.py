"""Segments: immutable HDF5 files that hold the arrays of many items.

Each array name is a group of three datasets. `values` holds every item's elements end to end, row
`i` is `values[offsets[i]:offsets[i + 1]]`, and `shapes[i]` is its shape. An item without that array
has no elements, and -1s for a shape. bfloat16 values have the opaque type of two bytes.
"""

import json
import math
import os
from array import array as packed
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import h5py
import msgspec
import numpy as np
import xxhash

from embedding_assets.core.dtypes import packed as packed_bfloat16
from embedding_assets.core.dtypes import unpacked
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.sample import Array, Arrays, Stacked
from embedding_assets.store import files
from embedding_assets.store.locations import Location, local

_BUFFER_BYTES = 8 << 20
_CHUNK_BYTES = 1 << 20
_BLOCK_CHUNKS = 16
_WHOLE_BYTES, _VECTOR_WIDTH = 64 << 20, 4096


@lru_cache(1024)
def _description(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return f"{name}:{dtype.str}:{shape}".encode()


def checksum(arrays: Arrays) -> str:
    hasher = xxhash.xxh3_64()
    for name in sorted(arrays):
        array = arrays[name]
        hasher.update(_description(name, array.dtype, array.shape))
        hasher.update(array.ravel().data)
    return hasher.hexdigest()


def checksums(items: Sequence[Arrays]) -> list[str]:
    """Return `checksum` of each item. Rows of one stacked array take a third of the time."""
    if not isinstance(items, Stacked) or len(items.arrays) > 1:
        return list(map(checksum, items))
    ((name, array),) = items.arrays.items()
    start, size = _description(name, array.dtype, array.shape[1:]), array[0].nbytes
    data, digest = array.tobytes(), xxhash.xxh3_64_hexdigest
    return [digest(start + data[row * size : (row + 1) * size]) for row in range(len(array))]


class _Ragged:
    """One array name, across the rows of a segment that is being written."""

    def __init__(self, group: h5py.Group, kind: tuple[np.dtype[Any], int]) -> None:
        self._group, self._kind = group, kind
        self._shapes: dict[int, tuple[int, ...]] = {}
        self._pending: list[Array] = []

    def add(self, rows: range, shape: tuple[int, ...], values: Array) -> None:
        """Append rows that all have this shape."""
        if (values.dtype, len(shape)) != self._kind:
            raise ValueError(f"{self._group.name} changed its dtype or rank within a segment.")
        self._shapes.update(dict.fromkeys(rows, shape))
        self._pending.append(values.reshape(-1))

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

    def __init__(self, file: files.Hdf5Writer, is_bfloat16: bool = False) -> None:
        self._file, self._is_bfloat16 = file, is_bfloat16
        self._arrays: dict[str, _Ragged] = {}
        self.rows = 0
        self._buffered = 0

    @classmethod
    @contextmanager
    def create(cls, path: Path, info: dict[str, Any]) -> Iterator[Self]:
        """Create a segment. `info` records how it was made, such as the device and precision."""
        with files.create(path) as raw, files.hdf5_writer(raw) as file:
            writer = cls(file, info.get("bfloat16", False))
            yield writer
            for ragged in writer._arrays.values():
                ragged.finish(writer.rows)
            # Fixed-length strings keep HDF5's global heap, which has no checksum, out of the file.
            file.attrs["arrays"] = np.bytes_(json.dumps(list(writer._arrays)))
            file.attrs["info"] = np.bytes_(json.dumps(info))

    def add(self, arrays: Arrays) -> int:
        """Append one item, and return its row."""
        self._append(arrays, 1, 0)
        return self.rows - 1

    def extend(self, items: Sequence[Arrays]) -> Sequence[int]:
        """Append items, and return their rows."""
        if not isinstance(items, Stacked):
            return list(map(self.add, items))
        self._append(items.arrays, len(items), 1)
        return range(self.rows - len(items), self.rows)

    def _append(self, arrays: Arrays, count: int, batch_axes: int) -> None:
        for name, array in arrays.items():
            shape = array.shape[batch_axes:]
            if self._is_bfloat16 and array.dtype == np.float32:
                array = packed_bfloat16(array)
            if name not in self._arrays:
                group = self._file.create_group(name)
                self._arrays[name] = _Ragged(group, (array.dtype, len(shape)))
            self._arrays[name].add(range(self.rows, self.rows + count), shape, array)
            self._buffered += array.nbytes
        if self._buffered >= _BUFFER_BYTES:
            for ragged in self._arrays.values():
                ragged.flush()
            self._buffered = 0
            self._file.check()
        self.rows += count


def _integers(file: h5py.File, name: str) -> Array:
    """Read a dataset of integers with h5py's low-level calls, which take a fifth of the time."""
    dataset = h5py.h5d.open(file.id, name.encode())
    dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values := np.empty(dataset.shape, np.int64))
    return values


def _steps(rows: int, shape: tuple[int, ...]) -> range:
    return range(0, (rows + 1) * math.prod(shape), math.prod(shape))


class Block(NamedTuple):
    """The layout of a small segment with one array name, whose rows all have one shape.

    With this, a reader needs no HDF5 to read the segment.
    """

    name: str
    dtype: str
    rows: int
    shape: tuple[int, ...]
    chunk_bytes: int
    addresses: list[int]


class SegmentFacts(msgspec.Struct, omit_defaults=True):
    """A receipt's record of one segment."""

    bytes: int
    digest: str
    rows: int
    info: dict[str, Any]
    """What the encoder recorded, such as the device and the precision."""
    block: Block | None = None
    """The layout of a small segment, which saves a reader from opening the file as HDF5."""


class _Stored(NamedTuple):
    """Where one array name's values lie in the file."""

    dtype: np.dtype[Any]
    chunk_bytes: int
    addresses: Sequence[int]
    """The byte offset of each chunk in the file."""
    offsets: Sequence[int]
    shapes: Array | tuple[int, ...]
    """The shape of each row, or one tuple if all rows share it, which takes no memory per row."""

    @classmethod
    def of(cls, file: h5py.File, name: str) -> Self:
        values = h5py.h5d.open(file.id, f"{name}/values".encode())
        chunks: list[Any] = []
        values.chunk_iter(chunks.append)
        addresses = packed("q", [chunk.byte_offset for chunk in sorted(chunks)])
        place = values.dtype, chunks[0].size if chunks else 1, addresses
        shapes = _integers(file, f"{name}/shapes")
        shape = tuple(shapes[0].tolist())
        if min(shape, default=0) > 0 and (shapes == shapes[0]).all():
            return cls(*place, _steps(len(shapes), shape), shape)
        starts = packed("q", _integers(file, f"{name}/offsets").tobytes())
        return cls(*place, starts, shapes.astype(np.int32))

    def fill(self, values: Any, row: int, descriptor: int) -> Any:
        """Read elements into `values`, from the start of `row` on, and return `values`."""
        position = self.offsets[row] * values.itemsize
        number, within = divmod(position, self.chunk_bytes)
        in_one_chunk = 0 < (size := values.nbytes) <= self.chunk_bytes - within
        if (
            in_one_chunk
            and os.preadv(descriptor, [values], self.addresses[number] + within) == size
        ):
            return values
        rest = values.reshape(-1).view(np.uint8)
        while len(rest):
            number, within = divmod(position, self.chunk_bytes)
            part = rest[: self.chunk_bytes - within]
            if not (count := os.preadv(descriptor, [part], self.addresses[number] + within)):
                raise ValueError("The file is cut short.")
            rest, position = rest[count:], position + count
        return values


class Layout(NamedTuple):
    """The positions of a segment's arrays in its file, for reading rows without HDF5.

    HDF5 says once where the chunks are. A small row then takes a fraction of the time to read, and
    holds no lock that other segments wait for.
    """

    path: Location
    size: int
    arrays: dict[str, _Stored]

    @classmethod
    def of_block(cls, path: Location, size: int, block: Block) -> Self:
        place = np.dtype(block.dtype), block.chunk_bytes, block.addresses
        stored = _Stored(*place, _steps(block.rows, block.shape), block.shape)
        return cls(path, size, {block.name: stored})

    @classmethod
    def of(cls, path: Location, file: Path) -> Self:
        with files.hdf5_reader(local(file)) as hdf5:
            arrays = {name: _Stored.of(hdf5, name) for name in json.loads(hdf5.attrs["arrays"])}
        return cls(path, file.stat().st_size, arrays)

    def holds_small_vectors(self) -> bool:
        """Return whether all rows have one shape, and are too small to be worth a read each."""
        return self.size <= _WHOLE_BYTES and all(
            isinstance(stored.shapes, tuple) and math.prod(stored.shapes) <= _VECTOR_WIDTH
            for stored in self.arrays.values()
        )

    def read(self, row: int, expected_checksum: str, descriptor: int) -> Arrays:
        arrays = {}
        for name, stored in self.arrays.items():
            count = stored.offsets[row + 1] - stored.offsets[row]
            if count * stored.dtype.itemsize > self.size or stored.dtype.hasobject:
                raise ValueError("The index is damaged.")
            shapes = stored.shapes
            shape = shapes if isinstance(shapes, tuple) else shapes[row].tolist()
            if math.prod(shape) == count:
                arrays[name] = unpacked(stored.fill(np.empty(shape, stored.dtype), row, descriptor))
        if checksum(arrays) != expected_checksum:
            raise DamagedFileError(self.path)
        return arrays


def block_of(file: Path) -> Block | None:
    """Return a segment's `Block`, or None unless it is small, with one array name and one shape."""
    arrays = Layout.of(local(file), file).arrays
    for name, (dtype, chunk_bytes, addresses, offsets, shape) in arrays.items():
        if len(arrays) == 1 and isinstance(shape, tuple) and len(addresses) <= _BLOCK_CHUNKS:
            return Block(name, dtype.str, len(offsets) - 1, shape, chunk_bytes, list(addresses))
    return None
