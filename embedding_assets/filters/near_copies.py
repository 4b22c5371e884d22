"""Which vectors are near copies of earlier ones, in about linear time."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.core.sample import Array
from embedding_assets.filters.approximate_index import index_process

EXACT_UP_TO = 50_000
"""With no more vectors than this, none is missed."""

_BLOCK = 1024
_TRAINING_PER_CENTROID = 32


def find_originals(vectors: Array, threshold: float, *, exact: bool = False) -> tuple[Array, Array]:
    """Go through unit float32 `vectors` in order, keeping each that is not near a kept one.

    Returns, for each row, the earlier kept row whose cosine with it is above `threshold` (-1 if the
    row is kept), and that cosine. The index only proposes, so it can miss a copy but never invent
    one. It holds only kept rows, so a crowd of copies costs no more than as many other rows.
    """
    with _index(vectors, threshold, exact=exact) as (nearest_of, add):
        return _sweep(vectors, threshold, nearest_of, add)


def find_across(
    vectors: Array, sizes: Sequence[int], threshold: float
) -> dict[int, tuple[int, float]]:
    """Of unit float32 `vectors` that lie in groups of these `sizes`, the rows that are near a row
    of an earlier group. Each has that row, and their cosine."""
    found: dict[int, tuple[int, float]] = {}
    with _index(vectors, threshold, exact=False) as (nearest_of, add):
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            blocks = [np.arange(n, min(n + _BLOCK, stop)) for n in range(start, stop, _BLOCK)]
            for rows in blocks if start else ():
                nearest = nearest_of(vectors[rows])
                cosines = np.einsum("ij,ij->i", vectors[rows], vectors[nearest], dtype=np.float64)
                for n in np.flatnonzero((nearest >= 0) & (cosines > threshold)):
                    found[int(rows[n])] = int(nearest[n]), min(float(cosines[n]), 1)
            for rows in blocks if stop < len(vectors) else ():
                add(vectors[rows], rows)
    return found


@contextmanager
def _index(
    vectors: Array, threshold: float, *, exact: bool
) -> Iterator[tuple[Callable[[Array], Array], Callable[[Array, Array], None]]]:
    """An empty index that suits the vectors, as its `nearest` and its `add`."""
    if not exact and len(vectors) > EXACT_UP_TO:
        # About one cell for each vector, so that a search costs the same at any size.
        bits = round(math.log2(len(vectors)) / 2)
        sample = vectors[:: max(1, len(vectors) // (_TRAINING_PER_CENTROID << bits))]
        # A crowd of copies would draw many centroids, and its kept row be lost among their cells.
        sample = sample[find_originals(sample, threshold, exact=True)[0] < 0]
        if len(sample) >= 1 << bits:  # Otherwise nearly all are copies, and few rows are kept.
            try:
                with index_process() as call:
                    call("train", sample, bits, threshold)
                    yield partial(call, "nearest"), partial(call, "add")
                    return
            except ChildProcessError as error:
                raise EmbeddingAssetsError(
                    f"The process that searches for near copies ended ({error}). Check that there "
                    "is enough memory and that faiss-cpu is installed, or set `exact: true` on "
                    "the filter."
                ) from None
    index = _ExactIndex(vectors)
    yield index.nearest, index.add


class _ExactIndex:
    """Holds only row numbers, and compares one block with another at a time."""

    def __init__(self, vectors: Array) -> None:
        self._vectors, self._rows = vectors, np.empty(0, int)

    def add(self, _: Array, rows: Array) -> None:
        self._rows = np.concatenate([self._rows, rows])

    def nearest(self, vectors: Array) -> Array:
        """Of equally near rows, the first."""
        nearest, best = np.full(len(vectors), -1), np.full(len(vectors), -np.inf)
        for start in range(0, len(self._rows), _BLOCK):
            rows = self._rows[start : start + _BLOCK]
            cosines = vectors @ self._vectors[rows].T
            top = cosines.argmax(axis=1)
            found = cosines[np.arange(len(vectors)), top]
            nearest, best = np.where(found > best, rows[top], nearest), np.maximum(found, best)
        return nearest


def _sweep(
    vectors: Array,
    threshold: float,
    nearest_of: Callable[[Array], Array],
    add: Callable[[Array, Array], None],
) -> tuple[Array, Array]:
    originals, cosines = np.full(len(vectors), -1), np.zeros(len(vectors))
    for start in range(0, len(vectors), _BLOCK):
        rows = np.arange(start, min(start + _BLOCK, len(vectors)))
        if start:
            nearest = nearest_of(vectors[rows])
            found = np.einsum("ij,ij->i", vectors[rows], vectors[nearest], dtype=np.float64)
            near = (nearest >= 0) & (found > threshold)
            originals[rows[near]], cosines[rows[near]] = nearest[near], found[near]
            rows = rows[~near]
        block = vectors[rows]
        within = np.tril(block @ block.T > threshold, -1)
        kept = np.ones(len(rows), bool)
        for row in np.flatnonzero(within.any(axis=1)):
            if len(earlier := np.flatnonzero(within[row] & kept)):
                found = block[earlier].astype(np.float64) @ block[row]
                if found.max() > threshold:
                    kept[row] = False
                    originals[rows[row]] = rows[earlier[found.argmax()]]
                    cosines[rows[row]] = found.max()
        if kept.any():
            add(block[kept], rows[kept])
    return originals, np.minimum(cosines, 1)
