"""Segments that are open only during a read, so that any number of them can be read in turn."""

import io
import os
from functools import partial

import numpy as np

from embedding_assets.core.digests import digest_large
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.sample import Array, Arrays
from embedding_assets.store.columns import SegmentFacts
from embedding_assets.store.locations import Location
from embedding_assets.store.segments import UNREADABLE, Layout, fail


class ClosedSegment:
    """Every item read is checked against its checksum, or with its whole file against a digest."""

    __slots__ = ("_known", "facts", "path")

    def __init__(self, path: Location, facts: SegmentFacts) -> None:
        self.path, self.facts = path, facts
        self._known = Layout.of_block(path, facts.bytes, facts.block) if facts.block else None

    @property
    def _layout(self) -> Layout:
        if self._known is None:
            try:
                with self.path.on_disk(self.facts.digest) as file:
                    self._known = Layout.of(self.path, file)
            except UNREADABLE as error:
                fail(self.path, error)
        return self._known

    def _open(self) -> int:
        if self.path.storage is None:
            return os.open(self.path.text, os.O_RDONLY)
        with self.path.on_disk(self.facts.digest) as file:
            return os.open(file, os.O_RDONLY)

    def read(self, row: int, expected_checksum: int) -> Arrays:
        try:
            descriptor = self._open()
            try:
                read_at = partial(os.preadv, descriptor)
                return self._layout.read(row, f"{expected_checksum:016x}", read_at)
            finally:
                os.close(descriptor)
        except UNREADABLE as error:
            fail(self.path, error)

    def shapes(self, name: str, rows: Array) -> Array:
        """(rows, rank), of one array."""
        shapes = self._layout.arrays[name].shapes
        return np.tile(shapes, (len(rows), 1)) if isinstance(shapes, tuple) else shapes[rows]

    def all_rows(self, name: str, buffer: Array) -> Array | None:
        """An array's rows, stacked, in a `buffer` that holds the file. None if shapes differ."""
        stored = self._layout.arrays.get(name)
        if stored is None or not isinstance(stored.shapes, tuple):
            return None
        try:
            with io.FileIO(self._open()) as file:
                data = buffer[: file.readinto(buffer.data)]
        except OSError as error:
            fail(self.path, error)
        if digest_large(data.data) != self.facts.digest:
            raise DamagedFileError(self.path)
        first, step, size = stored.addresses[0], stored.chunk_bytes, stored.offsets[-1]
        if all(address == first + n * step for n, address in enumerate(stored.addresses)):
            data = data[first:]
        else:
            data = np.concatenate([data[address : address + step] for address in stored.addresses])
        return data[: size * stored.dtype.itemsize].view(stored.dtype).reshape(-1, *stored.shapes)
