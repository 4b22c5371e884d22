"""Keeps the best share of the whole dataset."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow.compute as pc
from pydantic import Field

from embedding_assets.core.sample import Array
from embedding_assets.filters.base import DatasetFilter, Mention, Population, Verdicts
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import KeptSample


def count_kept(fraction: float, samples: int) -> int:
    return max(1, math.ceil(round(fraction * samples, 6)))  # Unrounded, 0.07 of 100 would be 8.


class TopFraction(DatasetFilter):
    score: str
    """The name of an earlier filter."""
    fraction: float = Field(gt=0, le=1)
    """Of the samples that reach this filter, rounded up. Keys break a tie."""
    best: Literal["highest", "lowest"] = "highest"

    @property
    def keeps_above(self) -> bool:
        return self.best == "highest"

    @property
    def rule(self) -> str:
        return f"the {self.best} {self.fraction * 100:g}% by {self.score}"

    def mentions(self) -> list[Mention]:
        return [Mention("score", "score", self.score)]

    def add_score(self, decision: Decision) -> None:
        if (score := decision.best_scores().get(self.score)) is not None:
            decision.scores[f"{self.label}/"] = [score]

    def traits(self, samples: Sequence[KeptSample]) -> dict[str, Array]:
        """The lowest rank is the best."""
        scores = (kept.decision.best_scores().get(self.score) for kept in samples)
        ranks = [math.inf if s is None else -s if self.keeps_above else s for s in scores]
        return {"rank": np.array(ranks, np.float64)}

    def judge(self, population: Population) -> Verdicts:
        ranks, is_kept = population.column("rank", np.float64), population.is_kept
        dropped = np.empty(0, int)
        if reached := int(is_kept.sum()):
            count = count_kept(self.fraction, reached)
            last = np.partition(ranks[is_kept], count - 1)[count - 1]
            tied = np.flatnonzero(is_kept & (ranks == last))
            by_key = tied[pc.sort_indices(population.take(tied)["key"]).to_numpy()]
            room = count - np.count_nonzero(is_kept & (ranks < last))
            dropped = np.union1d(np.flatnonzero(is_kept & (ranks > last)), by_key[room:])
        return Verdicts(
            dropped, np.broadcast_to(-1, len(dropped)), np.broadcast_to(0.0, len(dropped))
        )

    def drop(self, decision: Decision, original: str, detail: float) -> None:
        decision.reject("filtered", self.label)
