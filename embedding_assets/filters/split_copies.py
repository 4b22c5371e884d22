"""Drops exact copies that fall into different hashed splits.

The filter is added automatically to a pipeline with such splits, unless `duplicates` already drops
exact copies.
"""

from collections.abc import Sequence

import numpy as np

from embedding_assets.core.sample import Array
from embedding_assets.core.splits import Splits
from embedding_assets.filters.base import DatasetFilter, Population, Verdicts
from embedding_assets.filters.duplicates import Duplicates, exact_copies
from embedding_assets.store.census import digest_halves
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import KeptSample

_COPIES = Duplicates(kind="duplicates")


class CopiesAcrossSplits(DatasetFilter):
    """Drops the exact copies that would straddle splits. The copies in the smallest split stay."""

    splits: Splits
    """The pipeline's splits."""
    scores_kept_samples = False

    @property
    def _smallest_first(self) -> list[str]:
        return [name for name, _ in sorted(self.splits.shares, key=lambda entry: -entry[1])][::-1]

    def traits(self, samples: Sequence[KeptSample]) -> dict[str, Array]:
        content, rest = digest_halves(list(map(_COPIES.content, samples)))
        rank_of = {name: rank for rank, name in enumerate(self._smallest_first)}
        ranks = [rank_of[self.splits.of_sample(kept.sample, {})] for kept in samples]
        return {"content": content, "rest": rest, "split": np.array(ranks, np.int32)}

    def judge(self, population: Population) -> Verdicts:
        if self.splits.is_by_cluster:  # Copies share a cluster, unless that comes from their texts.
            copies, bests = exact_copies(population, [("key", "ascending")])
            found_in = population.groups(str(self.splits.by))
            names = (self.splits.of_cluster("", n) for n in range(found_in.max(initial=0) + 1))
            ranks = np.array(list(map(self._smallest_first.index, names)))[found_in]
        else:
            copies, bests = exact_copies(population, [("split", "ascending"), ("key", "ascending")])
            ranks = population.column("split", np.int32) if len(copies) else copies
        order = (found := np.flatnonzero(ranks[copies] != ranks[bests]))[np.argsort(copies[found])]
        return Verdicts(copies[order], bests[order], ranks[bests[order]].astype(float))

    def drop(self, decision: Decision, original: str, detail: float) -> None:
        split = self._smallest_first[int(detail)]
        decision.reject("filtered", f"{self.label}: copy of {original}, which is in {split}")
