"""The filter `diverse`, which keeps a subset that covers the whole dataset."""

from collections.abc import Sequence

import numpy as np

from embedding_assets.core.sample import Array
from embedding_assets.filters.base import Population, Verdicts, group_trait, split_by_group
from embedding_assets.filters.by_vectors import ByVectors
from embedding_assets.filters.spread import shares
from embedding_assets.filters.top_fraction import Quota
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import KeptSample

_STANDS_FOR = "represented by "


class Diverse(ByVectors, Quota):
    """Keeps samples that are spread over all the kinds of content that the dataset has."""

    scores_kept_samples = False

    balance: str | None = None
    """A source column, or the name of an earlier `clusters` filter. Each group then gets an equal
    share. What a small group cannot fill goes to the others."""

    @property
    def rule(self) -> str:
        return f"a varied {self.amount}" + f", balanced by {self.balance}" * bool(self.balance)

    def source_columns(self) -> dict[str, str]:
        return {"balance": self.balance} if self.balance else {}

    def original_of(self, decision: Decision) -> str:
        """Return the key of the kept sample that stands for a dropped one."""
        return decision.reason.partition(_STANDS_FOR)[2]

    def traits(self, samples: Sequence[KeptSample]) -> dict[str, Array]:
        return super().traits(samples) | group_trait(samples, self.balance)

    def judge(self, population: Population) -> Verdicts:
        reached = int(population.is_kept.sum())
        if (count := self.quota(reached)) == reached:
            return Verdicts.dropping(np.empty(0, int))
        with self._vectors(population) as (positions, _, spread):
            parts = [rows := np.arange(reached)]
            if self.balance:
                parts = split_by_group(rows, population.groups(self.balance)[positions])
            sizes = np.array(list(map(len, parts)))
            spread.cover(parts, shares(count, sizes, np.ones(len(parts))))
        dropped = np.flatnonzero(spread.stand_ins != rows)
        dropped = dropped[np.argsort(positions[dropped])]
        stand_ins = positions[spread.stand_ins[dropped]]
        return Verdicts(positions[dropped], stand_ins, np.broadcast_to(0.0, len(dropped)))

    def drop(self, decision: Decision, original: str, detail: float) -> None:
        decision.reject("filtered", f"{self.label}: {_STANDS_FOR}{original}")
