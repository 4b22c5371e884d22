"""The base class of `clusters` and `diverse`, which reads all vectors in an order set by key."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np
from pydantic import NonNegativeInt

from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.core.sample import Array
from embedding_assets.filters.base import DatasetFilter, Population
from embedding_assets.filters.spread import Spread, lots_of
from embedding_assets.filters.stored_vectors import StoredVectors
from embedding_assets.store.reader import KeptSample


class ByVectors(DatasetFilter):
    """The base of `clusters` and `diverse`.

    Their results depend on the samples' keys and vectors, and never on the order of rows or shards.
    """

    column: ArrayRef
    """The encoder's output whose vectors are compared, as `encoder/field`."""
    seed: NonNegativeInt = 0
    """Another seed gives another result that is equally good."""

    def references(self) -> list[Reference]:
        return [Reference(("column",), self.column, None, ("embedding",))]

    def traits(self, samples: Sequence[KeptSample]) -> dict[str, Array]:
        items = [kept.numbers(self.column)[0] for kept in samples]
        lots = lots_of((kept.key for kept in samples), self.seed)
        return {"lot": lots, "item": np.array(items, np.int32)}

    @contextmanager
    def _vectors(self, population: Population) -> Iterator[tuple[Array, StoredVectors, Spread]]:
        """Give the positions of the samples in the order of their lots, and their vectors."""
        lots, positions = population.column("lot", np.float64), np.flatnonzero(population.is_kept)
        positions = positions[np.argsort(lots[positions])]
        items = population.column("item", np.int32)[positions]
        about = population.census, self.column, positions, items, population.check
        with closing(StoredVectors(population.dataset, *about)) as vectors:
            vectors.fetch(np.arange(len(positions)))
            yield positions, vectors, Spread(vectors, lots[positions], population.check)
