"""The filter `clusters`, which gives every sample a cluster and drops none."""

import numpy as np
from pydantic import Field

from embedding_assets.core.sample import Array
from embedding_assets.filters.base import Population, Verdicts, split_by_group, unit_length
from embedding_assets.filters.by_vectors import ByVectors
from embedding_assets.filters.spread import nearest
from embedding_assets.store.decisions import Decision

_ROUNDS = 25
_FEWEST_TRAINED_ON, _TRAINED_ON_FOR_EACH = 20_000, 50


class Clusters(ByVectors):
    """Groups similar samples by k-means on their unit vectors.

    Each sample gets its cluster's number, under this filter's name. Tables and exports show it,
    and `balance`, `per` and `splits.by` take that name.
    """

    count: int = Field(ge=1, le=2000)
    """The number of clusters. They are numbered from 0."""

    def judge(self, population: Population) -> Verdicts:
        clusters = np.full(len(population.is_kept), -1, np.int32)
        if population.is_kept.any():
            with self._vectors(population) as (positions, vectors, spread):
                rows = np.arange(len(positions))
                some = vectors[rows[: max(_FEWEST_TRAINED_ON, _TRAINED_ON_FOR_EACH * self.count)]]
                centres = vectors[spread.pick(rows, self.count)].copy()
                for _ in range(_ROUNDS):
                    population.check()
                    if np.array_equal(centres, centres := _moved(centres, some)):
                        break
                clusters[positions] = nearest(vectors, rows, centres)
        return Verdicts.dropping(np.empty(0, int))._replace(clusters=clusters)

    def drop(self, decision: Decision, original: str, detail: float) -> None:
        raise AssertionError("Clusters drop nothing.")


def _moved(centres: Array, vectors: Array) -> Array:
    """Return each centre at the mean of the vectors that are nearest to it."""
    owners, moved = nearest(vectors, rows := np.arange(len(vectors)), centres), centres.copy()
    for members in split_by_group(rows, owners):
        moved[owners[members[0]]] = unit_length(vectors[members].sum(axis=0))
    return moved
