"""Picks vectors that are spread over a whole set. The picks change little when the set changes.

Each sample has a lot: a random number derived from its key. The next pick is the sample with the
highest `distance ** _POWER / lot`, where the distance is to the nearest pick so far. So a crowded
region gets fewer picks than its share, and each pick depends only on the other picks. The one
exception is that an isolated sample, which has no near neighbours, comes last.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np
import xxhash

from embedding_assets.core.sample import Array
from embedding_assets.filters.base import split_by_group
from embedding_assets.filters.near_copies import Vectors

_POWER = 4
_NEIGHBOUR = 3
"""A sample is judged to be isolated by its distance to the third nearest."""
_POOL = 12_000
"""The most vectors that are compared with each other at once."""
_CANDIDATES_FOR_A_PICK = 10
_CELL, _MOST_CELLS = 4000, 256
_BLOCK_VALUES = 1 << 24


def lots_of(keys: Iterable[str], seed: int) -> Array:
    """Return each key's lot: an exponentially distributed number, independent of its split."""
    hashes = (xxhash.xxh3_64_intdigest(f"lot/{seed}/{key}".encode()) for key in keys)
    return np.asarray(-np.log((np.fromiter(hashes, np.uint64) + 1.0) / (2.0**64 + 4096)))


def nearest(vectors: Vectors, rows: Array, centres: Array) -> Array:
    """Return the position of the nearest of the centres, for each of the rows."""
    step = max(1, _BLOCK_VALUES // max(centres.shape))
    blocks = (vectors[rows[start : start + step]] for start in range(0, len(rows), step))
    return np.concatenate([(block @ centres.T).argmax(axis=1) for block in blocks])


def shares(count: int, sizes: Array, weights: Array) -> Array:
    """Divide `count` among groups by weight. What a small group cannot take goes to others."""
    owners = np.repeat(np.arange(len(sizes)), most := np.minimum(sizes, count))
    turns = np.arange(len(owners)) - np.repeat(most.cumsum() - most, most)
    order = np.argsort(turns / weights[owners], kind="stable")
    return np.bincount(owners[order[:count]], minlength=len(sizes))


class Spread:
    """Picks well-spread rows of `vectors`, and assigns every other row to a nearby pick.

    Rows are positions in `vectors`, and must be given in the order of their lots.
    """

    def __init__(self, vectors: Vectors, lots: Array, check: Callable[[], None]) -> None:
        self._vectors, self._lots, self._check = vectors, lots, check
        self.stand_ins = np.full(len(lots), -1)
        """For each row that `cover` has seen, the pick that stands for it. A pick has itself."""

    def cover(self, parts: list[Array], counts: Array) -> Array:
        """Pick `counts[i]` rows from `parts[i]`, fill in `stand_ins`, and return the picks."""
        picks = np.concatenate(
            [self._cover(p, n) for p, n in zip(parts, counts.tolist(), strict=True) if n]
        )
        for part in (part for part, count in zip(parts, counts, strict=True) if not count):
            self.stand_ins[part] = picks[nearest(self._vectors, part, self._vectors[picks])]
        return picks

    def _cover(self, rows: Array, count: int) -> Array:
        if count >= len(rows):
            picks = rows
        elif len(rows) <= _POOL or count * _CANDIDATES_FOR_A_PICK <= _POOL:
            picks = self.pick(rows, count)
            self.stand_ins[rows] = picks[nearest(self._vectors, rows, self._vectors[picks])]
        else:
            cells = self._cells(rows)
            sizes = np.array(list(map(len, cells)))
            return self.cover(cells, shares(count, sizes, np.sqrt(sizes)))
        self.stand_ins[picks] = picks
        return picks

    def _cells(self, rows: Array) -> list[Array]:
        """Divide many rows into regions, so that the time is linear in the number of rows."""
        count = min(_MOST_CELLS, 2 ** math.ceil(math.log2(len(rows) / _CELL)))
        regions = nearest(self._vectors, rows, self._vectors[self.pick(rows, count)])
        if np.bincount(regions).max() > 0.9 * len(rows):  # Nearly all are copies of one vector.
            regions = np.where(
                regions == np.bincount(regions).argmax(),
                count + (self._lots[rows] * 1e9 % 4).astype(int),
                regions,
            )
        return [rows[own] for own in split_by_group(np.arange(len(rows)), regions)]

    def pick(self, rows: Array, count: int) -> Array:
        """Return `count` picks. Only the rows with the best lots are candidates."""
        pool, lots = self._vectors[rows := rows[:_POOL]], self._lots[rows]
        apart = _distances_to_neighbours(pool)
        # An isolated sample may still be picked while the picks are much further from it than that.
        near_enough = np.where(apart > 2 * np.quantile(apart, 0.75), 2 * apart, 0)
        distances, picks = np.ones(len(rows)), list[int]()
        for _ in range(min(count, len(rows))):
            self._check()
            # Copies come after isolated samples, and of equal samples the best lot comes first.
            priorities = (
                np.where(distances > near_enough, distances**_POWER, 1e-40 * distances) / lots
            )
            priorities[picks] = -1
            picks.append(int(priorities.argmax()))
            new = 1 - (pool @ pool[picks[-1]]).astype(np.float64)
            new[new < 1e-6] = 0
            distances = np.minimum(distances, new) if len(picks) > 1 else new
        return rows[picks]


def _distances_to_neighbours(pool: Array) -> Array:
    place, step = min(_NEIGHBOUR, len(pool) - 1), max(1, _BLOCK_VALUES // len(pool))
    blocks = (1 - pool[start : start + step] @ pool.T for start in range(0, len(pool), step))
    return np.concatenate([np.partition(b, place, axis=1)[:, place].copy() for b in blocks]).clip(0)
