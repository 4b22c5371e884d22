"""A compact list of one stored column's items, from any number of shards.

It takes 16 bytes for each item, and holds no file open.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from embedding_assets.core.sample import Array, Arrays
from embedding_assets.store.segment_reader import Segment

PLACE = np.dtype([("segment", np.int32), ("row", np.int32), ("checksum", np.uint64)])
"""The location of one item. `segment` indexes a list, or is -1 if the item is not stored."""


class Items(NamedTuple):
    """A list of stored items: the segment, row and checksum of each, and the segments to read."""

    places: Array
    segments: Sequence[Segment]

    @classmethod
    def joined(cls, parts: Iterable["Items"]) -> "Items":
        places, segments = [np.empty(0, PLACE)], list[Segment]()
        for part in parts:
            places.append(part.places.copy())
            places[-1]["segment"][part.are_stored] += len(segments)
            segments += part.segments
        return cls(np.concatenate(places), segments)

    def take(self, positions: Array) -> "Items":
        return Items(self.places.take(positions), self.segments)

    @property
    def are_stored(self) -> Array:
        """A mask of the stored items. It is False where a sample lacks an optional field."""
        return np.asarray(self.places["segment"] >= 0)

    def read(self, position: int) -> Arrays:
        segment, row, checksum = self.places.item(position)
        return self.segments[int(segment)].read(row, f"{checksum:016x}")

    def by_segment(self) -> Iterator[tuple[Segment, Array]]:
        """Yield each segment with the positions of its items, in rising order."""
        numbers = self.places["segment"]
        if len(self.segments) == 1 and len(numbers):
            yield self.segments[0], np.arange(len(numbers))
            return
        order = np.argsort(numbers, kind="stable")
        ends = np.bincount(numbers, minlength=len(self.segments)).cumsum().tolist()
        for segment, start, end in zip(self.segments, [0, *ends], ends, strict=False):
            if end > start:
                yield segment, order[start:end]

    def shapes(self, name: str) -> Array:
        """Return the shape of the named array in each item, as an (items, rank) array."""
        parts = [(at, s.shapes(name, self.places["row"][at])) for s, at in self.by_segment()]
        shapes = np.empty((len(self.places), parts[0][1].shape[1] if parts else 0), np.int32)
        for positions, part in parts:
            shapes[positions] = part
        return shapes
