"""64-bit hashes in NumPy arrays, which stand in for keys wherever a step sees every sample.

Two different texts may share a hash, so a caller compares the texts of the few rows that match.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from embedding_assets.core.sample import Array

_MOST_IN_A_TABLE = 1 << 20
"""Arrow's hash table takes about 90 bytes for each value, so more values are taken in groups."""


def hashes_of(texts: Iterable[str]) -> Array:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, texts)), np.uint64)


def repeated(values: Array) -> Array:
    """Return the values that occur more than once."""
    ordered = np.sort(values)
    return np.unique(ordered[1:][ordered[1:] == ordered[:-1]])


def among(values: Array, others: Array) -> Array:
    """Return a mask of the values that are in `others`."""
    if not len(others):
        return np.zeros(len(values), bool)
    return np.asarray(places_in(values, others) >= 0)


def places_in(values: Array, others: Array) -> Array:
    """Return the first position of each value in `others`, or -1."""
    if (groups := min(len(others) // _MOST_IN_A_TABLE + 1, 255)) == 1:
        return _places(values, others)
    own, theirs = ((numbers % groups).astype(np.uint8) for numbers in (values, others))
    found = np.empty(len(values), np.int32)
    for group in range(groups):
        at, rivals = np.flatnonzero(own == group), np.flatnonzero(theirs == group)
        found[at] = np.append(rivals, -1)[_places(values[at], others[rivals])]
    return found


def _places(values: Array, others: Array) -> Array:
    return np.asarray(pc.index_in(pa.array(values), pa.array(others)).fill_null(-1))


def joined(arrays: Iterable[Array], dtype: type) -> Array:
    return np.concatenate([np.empty(0, dtype), *arrays])


def by_range(positions: Array, starts: Array) -> Iterator[tuple[int, Array]]:
    """Divide sorted positions among ranges, which `starts` bounds. Yield the number of each range
    that gets any, and those positions counted from its start."""
    cuts = np.searchsorted(positions, starts)
    for number in np.flatnonzero(np.diff(cuts)).tolist():
        yield number, positions[cuts[number] : cuts[number + 1]] - starts[number]
