"""Reads the items of a segment, and checks each against its checksum."""

import errno
import io
import os
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np

from embedding_assets.core.digests import digest_large
from embedding_assets.core.dtypes import unpacked
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.sample import Array, Arrays
from embedding_assets.store.locations import Location
from embedding_assets.store.segments import Layout, SegmentFacts

UNREADABLE = (OSError, KeyError, ValueError, IndexError, RuntimeError, TypeError, OverflowError)


def _fail(path: Location, error: Exception) -> NoReturn:
    lasting = not isinstance(error, OSError) or error.errno in (None, 0, errno.EINVAL)
    if not lasting and path.exists():
        raise error
    raise DamagedFileError(path) from error


class Segment:
    """Reads the rows of one segment file.

    Unless `held` was called, the file is open only during a read, so a reader may have any number
    of segments.
    """

    __slots__ = ("_file", "_known", "_stamp", "_vectors", "facts", "path")

    def __init__(self, path: Location, facts: SegmentFacts) -> None:
        self.path, self.facts, self._stamp = path, facts, facts.digest
        self._known = Layout.of_block(path, facts.bytes, facts.block) if facts.block else None
        self._file: io.FileIO | None = None
        self._vectors: dict[str, Any] | None = None

    def held(self, in_bulk: bool = False) -> Self:
        """Keep the file open until `close`. With `in_bulk`, read small vectors all at once."""
        self._stamp = ""  # A segment that was just published is cached under its own stamp.
        if self._layout.holds_small_vectors() and in_bulk:
            with suppress(DamagedFileError):  # Its other rows may be sound.
                buffer = partial(np.empty, self.facts.bytes, np.uint8)
                self._vectors = {n: self.all_rows(n, buffer()) for n in self._layout.arrays}
        self._file = io.FileIO(self._open())
        return self

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    @property
    def _layout(self) -> Layout:
        if self._known is None:
            try:
                with self.path.on_disk(self._stamp) as file:
                    self._known = Layout.of(self.path, file)
            except UNREADABLE as error:
                _fail(self.path, error)
        return self._known

    def _open(self) -> int:
        try:
            if self.path.storage is None:
                return os.open(self.path.text, os.O_RDONLY)
            with self.path.on_disk(self._stamp) as file:
                return os.open(file, os.O_RDONLY)
        except OSError as error:
            _fail(self.path, error)

    def read(self, row: int, expected_checksum: str) -> Arrays:
        if self._vectors:
            return {name: rows[row].copy() for name, rows in self._vectors.items()}
        descriptor = self._open() if self._file is None else self._file.fileno()
        try:
            return self._layout.read(row, expected_checksum, descriptor)
        except UNREADABLE as error:
            _fail(self.path, error)
        finally:
            if self._file is None:
                os.close(descriptor)

    def shapes(self, name: str, rows: Array) -> Array:
        """Return the shape of the named array in each of `rows`, as a (rows, rank) array."""
        shapes = self._layout.arrays[name].shapes
        return np.tile(shapes, (len(rows), 1)) if isinstance(shapes, tuple) else shapes[rows]

    def all_rows(self, name: str, buffer: Array) -> Array | None:
        """Return all rows of the named array, stacked, or None if their shapes differ.

        The file is read into `buffer`, which must be large enough to hold all of it.
        """
        stored = self._layout.arrays.get(name)
        if stored is None or not isinstance(stored.shapes, tuple):
            return None
        with io.FileIO(self._open()) as file:
            data = buffer[: file.readinto(buffer.data)]
        if digest_large(data.data) != self.facts.digest:
            raise DamagedFileError(self.path)
        first, step, size = stored.addresses[0], stored.chunk_bytes, stored.offsets[-1]
        if all(address == first + n * step for n, address in enumerate(stored.addresses)):
            data = data[first:]
        else:
            data = np.concatenate([data[address : address + step] for address in stored.addresses])
        values = data[: size * stored.dtype.itemsize].view(stored.dtype)
        return unpacked(values).reshape(-1, *stored.shapes)
