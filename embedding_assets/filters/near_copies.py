"""Which vectors are near copies of earlier ones, in about linear time."""

import math
from typing import Any

import numpy as np

from embedding_assets.core.sample import Array

EXACT_UP_TO = 50_000
"""With no more vectors than this, none is missed."""

_BLOCK = 1024
_PROBED_CELLS = 128
_MOST_COMPARISONS = 2048
_TRAINING_PER_CENTROID = 32


def find_originals(vectors: Array, threshold: float, *, exact: bool = False) -> tuple[Array, Array]:
    """Go through unit float32 `vectors` in order, keeping each that is not near a kept one.

    Returns, for each row, the earlier kept row whose cosine with it is above `threshold` (-1 if the
    row is kept), and that cosine. The index only proposes, so it can miss a copy but never invent
    one. It holds only kept rows, so a crowd of copies costs no more than as many other rows.
    """
    originals, cosines = np.full(len(vectors), -1), np.zeros(len(vectors))
    index = _index_for(vectors, threshold, exact)
    for start in range(0, len(vectors), _BLOCK):
        rows = np.arange(start, min(start + _BLOCK, len(vectors)))
        if index.ntotal:
            nearest = index.search(_even_width(vectors[rows]), 1)[1][:, 0]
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
            index.add_with_ids(_even_width(block[kept]), rows[kept])
    return originals, np.minimum(cosines, 1)


def _even_width(vectors: Array) -> Array:
    """A multi-index cuts each vector in half."""
    return np.pad(vectors, ((0, 0), (0, 1))) if vectors.shape[1] % 2 else vectors


def _index_for(vectors: Array, threshold: float, exact: bool) -> Any:
    import faiss

    count, width = len(vectors), _even_width(vectors[:1]).shape[1]
    flat = faiss.index_factory(width, "IDMap,Flat", faiss.METRIC_INNER_PRODUCT)
    if exact or count <= EXACT_UP_TO:
        return flat
    # About one cell for each vector, so that a search costs the same at any size.
    bits = round(math.log2(count) / 2)
    sample = vectors[:: max(1, count // (_TRAINING_PER_CENTROID << bits))]
    # A crowd of copies would draw many centroids, and its one kept row be lost among their cells.
    sample = sample[find_originals(sample, threshold, exact=True)[0] < 0]
    if len(sample) < 1 << bits:  # Nearly all are copies, so the index stays small.
        return flat
    index: Any = faiss.index_factory(width, f"IMI2x{bits},SQfp16")
    index.by_residual = False
    quantizer: Any = faiss.downcast_index(index.quantizer)
    quantizer.pq.cp.niter, quantizer.pq.cp.min_points_per_centroid = 6, 1
    index.train(_even_width(sample))
    # The further apart two copies may be, the more cells can lie between them.
    effort = min(max((1 - threshold) / 0.05, 1), 4) ** 2
    index.nprobe = round(_PROBED_CELLS * effort)
    index.max_codes = round(_MOST_COMPARISONS * effort)
    return index
