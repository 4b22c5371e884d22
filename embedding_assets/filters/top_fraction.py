"""Keeps the best share of the whole dataset."""

import math
from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from embedding_assets.filters.base import DatasetFilter, Decider, Mention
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

    def _rank(self, decision: Decision) -> tuple[float, str]:
        score = decision.best_scores().get(self.score)
        return math.inf if score is None else -score if self.keeps_above else score, decision.key

    def fit(self, samples: Iterable[KeptSample]) -> Decider:
        ranks = sorted(self._rank(kept.decision) for kept in samples)
        last = ranks[count_kept(self.fraction, len(ranks)) - 1] if ranks else None

        def decide(decision: Decision) -> None:
            if (score := decision.best_scores().get(self.score)) is not None:
                decision.scores[f"{self.label}/"] = [score]
            if last is not None and self._rank(decision) > last:
                decision.reject("filtered", self.label)

        return decide
