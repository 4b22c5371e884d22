"""Finds the vectors that are near copies of earlier ones, in bounded memory and about linear
time."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from embedding_assets.compute.child_process import ChildProcess
from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.core.sample import Array
from embedding_assets.filters.approximate_index import index_process

if TYPE_CHECKING:
    from embedding_assets.compute.gpu_index import GpuIndex

EXACT_UP_TO = 50_000
"""The search is exact for up to this many vectors, so it misses no copy."""
KEPT, UNDECIDED = -1, -2
"""Markers that take the place of a row's original, if the row is kept or not yet decided."""
_BLOCK = 1024
_TRAINING_PER_CENTROID = 32


class Vectors(Protocol):
    """Unit float32 vectors, which need not be in memory. A NumPy array is one kind."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Array, /) -> Array: ...


class Index(Protocol):
    """A growing set of vectors that proposes candidates for near copies."""

    def add(self, vectors: Array, rows: Array) -> None: ...

    def candidates(self, vectors: Array) -> tuple[Array, Array]:
        """Return pairs that may be near: a position in `vectors`, and a row that was added."""


def find_originals(
    vectors: Vectors, threshold: float, *, exact: bool = False
) -> tuple[Array, Array]:
    """Go through the vectors in order, and keep each one that is not near a kept one.

    Returns two arrays. For each row, they give the earlier kept row whose cosine with it is above
    `threshold` (-1 if the row is kept), and that cosine.

    The index only proposes candidates, so it can miss a copy but never invent one. The index holds
    only kept rows, so many copies cost no more than as many distinct rows.
    """
    originals, cosines = np.full(len(vectors), UNDECIDED), np.zeros(len(vectors))
    with new_index(vectors, np.arange(len(vectors)), threshold, exact=exact) as index:
        decide(vectors, threshold, index, originals, cosines)
    return originals, cosines


def find_across(
    vectors: Vectors, sizes: Sequence[int], threshold: float
) -> dict[int, tuple[int, float]]:
    """Find the rows that are near a row of an earlier group.

    The vectors lie in consecutive groups of the given `sizes`. The result maps each such row to the
    earlier row and their cosine.
    """
    found: dict[int, tuple[int, float]] = {}
    with new_index(vectors, np.arange(len(vectors)), threshold, exact=False) as index:
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            for rows in in_blocks(np.arange(start, stop) if start else np.empty(0, int)):
                at, others, cosines = _near_pairs(vectors, vectors[rows], threshold, index)
                pairs = zip(others.tolist(), cosines.tolist(), strict=True)
                found.update(zip(rows[at].tolist(), pairs, strict=True))
            for rows in in_blocks(
                np.arange(start, stop) if stop < len(vectors) else np.empty(0, int)
            ):
                index.add(vectors[rows], rows)
    return found


def in_blocks(rows: Array) -> Iterator[Array]:
    return (rows[start : start + _BLOCK] for start in range(0, len(rows), _BLOCK))


def _near_pairs(
    vectors: Vectors, block: Array, threshold: float, index: Index
) -> tuple[Array, Array, Array]:
    """Return the candidates whose true cosine is above the threshold, the nearest last."""
    at, rows = index.candidates(block)
    cosines = np.einsum("ij,ij->i", block[at], vectors[rows], dtype=np.float64) if len(at) else at
    order = (near := np.flatnonzero(cosines > threshold))[np.argsort(cosines[near], kind="stable")]
    return at[order], rows[order], np.minimum(cosines[order], 1)


def decide(
    vectors: Vectors, threshold: float, index: Index, originals: Array, cosines: Array
) -> None:
    """Decide the `UNDECIDED` rows, in place. `index` must hold the rows that are `KEPT`.

    A row that is kept now may drop a later one that was kept before, whose own copies are then
    decided anew.
    """
    while True:
        originals[(originals >= 0) & (originals[originals.clip(0)] != KEPT)] = UNDECIDED
        if not len(waiting := np.flatnonzero(originals == UNDECIDED)):
            return
        for rows in in_blocks(waiting):
            block = vectors[rows]
            at, others, found = _near_pairs(vectors, block, threshold, index)
            is_kept = originals[others] == KEPT
            earlier = is_kept & (others < rows[at])
            originals[rows[at[earlier]]], cosines[rows[at[earlier]]] = (
                others[earlier],
                found[earlier],
            )
            is_left = originals[rows] == UNDECIDED
            _decide_within(block[is_left], rows[is_left], threshold, originals, cosines)
            later = is_kept & (others > rows[at]) & (originals[rows[at]] == KEPT)
            originals[others[later]], cosines[others[later]] = rows[at[later]], found[later]
            if (stays := originals[rows] == KEPT).any():
                index.add(block[stays], rows[stays])


def _decide_within(
    block: Array, rows: Array, threshold: float, originals: Array, cosines: Array
) -> None:
    within, kept = np.tril(block @ block.T > threshold, -1), np.ones(len(rows), bool)
    for row in np.flatnonzero(within.any(axis=1)):
        if len(earlier := np.flatnonzero(within[row] & kept)):
            found = block[earlier].astype(np.float64) @ block[row]
            if found.max() > threshold:
                kept[row] = False
                originals[rows[row]] = rows[earlier[found.argmax()]]
                cosines[rows[row]] = min(found.max(), 1)
    originals[rows[kept]] = KEPT


class ExactIndex:
    """An index that compares each query with every added vector. The vectors are kept in a file."""

    def __init__(self, file: Any) -> None:
        self._file, self._rows = file, np.empty(0, int)

    def add(self, vectors: Array, rows: Array) -> None:
        self._file.seek(len(self._rows) * vectors[0].nbytes)
        self._file.write(np.ascontiguousarray(vectors, np.float32).data)
        self._rows = np.concatenate([self._rows, rows])

    def candidates(self, vectors: Array) -> tuple[Array, Array]:
        """Pair each vector with its nearest added row. The first row wins a tie."""
        nearest, best = np.full(len(vectors), -1), np.full(len(vectors), -np.inf)
        self._file.seek(0)
        for rows in in_blocks(self._rows):
            added = np.frombuffer(self._file.read(len(rows) * vectors[0].nbytes), np.float32)
            cosines = vectors @ added.reshape(len(rows), -1).T
            top = cosines.argmax(axis=1)
            found = cosines[np.arange(len(vectors)), top]
            nearest, best = np.where(found > best, rows[top], nearest), np.maximum(found, best)
        return np.flatnonzero(nearest >= 0), nearest[nearest >= 0]


class ApproximateIndex:
    """A FAISS index in another process. It stores ids, which stay valid when row numbers change."""

    def __init__(self, call: Callable[..., Any], ids: Array) -> None:
        self.call, self._ids, self._by_id = call, ids, np.argsort(ids)

    def add(self, vectors: Array, rows: Array) -> None:
        self.call("add", vectors, self._ids[rows])

    def candidates(self, vectors: Array) -> tuple[Array, Array]:
        at, ids = self.call("candidates", vectors)
        return at, self._by_id[self._ids.searchsorted(ids, sorter=self._by_id)]


@contextmanager
def approximate_index(ids: Array) -> Iterator[ApproximateIndex]:
    try:
        with index_process() as call:
            yield ApproximateIndex(call, ids)
    except ChildProcessError as error:
        raise EmbeddingAssetsError(
            f"The process that searches for near copies ended ({error}). Check that there is "
            "enough memory and that faiss-cpu is installed, or set `exact: true` on the filter."
        ) from None


def _gpu_index(device: str) -> "GpuIndex":
    from embedding_assets.compute.gpu_index import GpuIndex

    return GpuIndex(device)


@contextmanager
def new_index(
    vectors: Vectors, ids: Array, threshold: float, *, exact: bool, device: str = "cpu"
) -> Iterator[Index]:
    """Make an empty index that suits the vectors. A large exact one is on a GPU if there is one."""
    if exact and len(vectors) > EXACT_UP_TO and device != "cpu":
        make = partial(_gpu_index, device)
        with closing(ChildProcess(make, "The search for near copies", runs_models=True)) as child:
            if child.remote.has_a_gpu():
                yield child.remote
                return
    if not exact and len(vectors) > EXACT_UP_TO:
        # About one cell for each vector, so that a search costs the same at any size. A cell
        # takes 200 bytes, so past a million of them, each holds about 16 vectors.
        bits = round(math.log2(len(vectors)) / 2)
        bits = max(min(bits, 10), bits - 2)
        step = max(1, len(vectors) // (_TRAINING_PER_CENTROID << bits))
        sample = vectors[np.arange(0, len(vectors), step)]
        # A crowd of copies would draw many centroids, and its kept row be lost among their cells.
        sample = sample[find_originals(sample, threshold, exact=True)[0] < 0]
        if len(sample) >= 1 << bits:  # Otherwise nearly all are copies, and few rows are kept.
            with approximate_index(ids) as index:
                index.call("train", sample, bits, threshold)
                del sample
                yield index
            return
    with tempfile.TemporaryFile() as file:
        yield ExactIndex(file)
