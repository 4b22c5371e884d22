"""Items of one column from any number of shards, at 16 bytes each and with no file held open."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from embedding_assets.core.sample import Array, Arrays
from embedding_assets.store.segments import ClosedSegment

PLACE = np.dtype([("segment", np.int32), ("row", np.int32), ("checksum", np.uint64)])
"""The segment is a position in a list, or -1 for an item that is not stored."""


class Items(NamedTuple):
    places: Array
    segments: Sequence[ClosedSegment]

    @classmethod
    def joined(cls, parts: Iterable["Items"]) -> "Items":
        places, segments = [np.empty(0, PLACE)], list[ClosedSegment]()
        for part in parts:
            places.append(part.places.copy())
            places[-1]["segment"] += len(segments)
            segments += part.segments
        return cls(np.concatenate(places), segments)

    def take(self, positions: Array) -> "Items":
        return Items(self.places.take(positions), self.segments)

    def read(self, position: int) -> Arrays:
        segment, row, checksum = self.places.item(position)
        arrays: Arrays = self.segments[segment].read(row, checksum)
        return arrays

    def by_segment(self) -> Iterator[tuple[ClosedSegment, Array]]:
        """Each segment with the positions of its items, in rising order."""
        numbers = self.places["segment"]
        order = np.argsort(numbers, kind="stable")
        ends = np.bincount(numbers, minlength=len(self.segments)).cumsum().tolist()
        for segment, start, end in zip(self.segments, [0, *ends], ends, strict=False):
            if end > start:
                yield segment, order[start:end]

    def shapes(self, name: str) -> Array:
        """(items, rank): the shape of an array in each."""
        parts = [(at, s.shapes(name)[self.places["row"][at]]) for s, at in self.by_segment()]
        shapes = np.empty((len(self.places), parts[0][1].shape[1] if parts else 0), np.int32)
        for positions, part in parts:
            shapes[positions] = part
        return shapes

    def copier(self, name: str, out: Array) -> Callable[[tuple[ClosedSegment, Array]], bool]:
        """Copies what `by_segment` gives into `out`, on any thread. False if a shape differs."""
        own = threading.local()

        def room(size: int) -> Array:
            """A new buffer for each segment would cost more in page faults than reading does."""
            if len(getattr(own, "buffer", ())) < size:
                own.buffer = np.empty(size, np.uint8)
            return own.buffer[:size]  # type: ignore[no-any-return]

        def copy(part: tuple[ClosedSegment, Array]) -> bool:
            segment, positions = part
            if (stacked := segment.all_rows(name, len(positions), room)) is None:
                for position in positions.tolist():
                    if (array := self.read(position)[name]).shape != out.shape[1:]:
                        return False
                    out[position] = array
                return True
            if stacked.shape[1:] != out.shape[1:]:
                return False
            rows, first, last = self.places["row"][positions], positions[0], positions[-1]
            if last - first + 1 == len(positions) and 0 <= rows.min() <= rows.max() < len(stacked):
                stacked.take(rows, 0, out[first : last + 1], mode="clip")  # "raise" copies twice.
            else:
                out[positions] = stacked[rows]
            return True

        return copy
