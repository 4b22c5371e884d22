"""The filter `top_fraction`, which keeps the samples that have the best scores."""

import math
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
import pyarrow.compute as pc
from pydantic import Field, PositiveInt, PrivateAttr, model_validator

from embedding_assets.core.errors import PipelineError
from embedding_assets.core.hashes import joined
from embedding_assets.core.options import invalid
from embedding_assets.core.sample import Array
from embedding_assets.filters.base import (
    DatasetFilter,
    Mention,
    Population,
    Verdicts,
    group_trait,
    split_by_group,
)
from embedding_assets.filters.where import number_in
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import KeptSample


def count_kept(fraction: float, samples: int) -> int:
    return max(1, math.ceil(round(fraction * samples, 6)))  # Unrounded, 0.07 of 100 would be 8.


class Quota(DatasetFilter):
    """A filter that keeps a number or a share of the samples."""

    fraction: float | None = Field(None, gt=0, le=1)
    """The share to keep of the samples that reach this filter, rounded up."""
    count: PositiveInt | None = None
    """The number of samples to keep, in place of `fraction`."""

    @model_validator(mode="after")
    def _check_quota(self) -> Self:
        if (self.fraction is None) == (self.count is None):
            raise invalid("set either `count` or `fraction`.")
        return self

    def quota(self, samples: int) -> int:
        return min(samples, self.count or count_kept(self.fraction or 1, samples))

    @property
    def amount(self) -> str:
        return f"{self.count:,}" if self.count else f"{(self.fraction or 1) * 100:g}%"


class TopFraction(Quota):
    """Keeps the samples with the best scores in the whole dataset, or in each group.

    Keys break a tie, and a sample with no score comes last.
    """

    score: str
    """The name of an earlier filter, or else a source column of numbers."""
    best: Literal["highest", "lowest"] = "highest"
    """Which scores are the best."""
    per: str | None = None
    """A source column, or the name of an earlier `clusters` filter. `count` or `fraction` then
    applies to each group by itself."""

    _reads_the_source: bool = PrivateAttr(False)

    def take_score_from_the_source(self) -> None:
        self._reads_the_source = True

    @property
    def keeps_above(self) -> bool:
        return self.best == "highest"

    @property
    def rule(self) -> str:
        return f"the {self.best} {self.amount} by {self.score}" + f" of each {self.per}" * bool(
            self.per
        )

    def mentions(self) -> list[Mention]:
        return [] if self._reads_the_source else [Mention("score", "score", self.score)]

    def source_columns(self) -> dict[str, str]:
        named = {"score": self.score if self._reads_the_source else None, "per": self.per}
        return {option: column for option, column in named.items() if column}

    def _score_of(self, kept: KeptSample) -> float | None:
        if (score := kept.decision.best_scores().get(self.score)) is not None:
            return score
        number = number_in(kept.sample.row.get(self.score)) if self._reads_the_source else None
        return float(number) if number is not None and math.isfinite(number) else None

    def add_score(self, kept: KeptSample) -> None:
        if (score := self._score_of(kept)) is not None:
            kept.decision.scores[f"{self.label}/"] = [score]

    def traits(self, samples: Sequence[KeptSample]) -> dict[str, Array]:
        """Return each sample's rank, where the lowest is the best, and its group."""
        scores = map(self._score_of, samples)
        ranks = [math.inf if s is None else -s if self.keeps_above else s for s in scores]
        return {"rank": np.array(ranks, np.float64), **group_trait(samples, self.per)}

    def judge(self, population: Population) -> Verdicts:
        ranks, rows = population.column("rank", np.float64), np.flatnonzero(population.is_kept)
        if not len(rows):
            return Verdicts.dropping(rows)
        if self._reads_the_source and np.isinf(ranks).all():
            raise PipelineError(
                f"{self.label}: no sample has a number in the source column {self.score!r}. Set "
                "`score` to a source column of numbers, or to the name of an earlier filter."
            )
        worse, ties = [], []
        for group in split_by_group(rows, population.groups(self.per)) if self.per else [rows]:
            own, count = ranks[group], self.quota(len(group))
            last = np.partition(own, count - 1)[count - 1]
            worse.append(group[own > last])
            if len(tied := group[own == last]) > (room := count - np.count_nonzero(own < last)):
                ties.append((tied, room))
        if ties:
            keys, start = population.take(joined((tied for tied, _ in ties), np.int64))["key"], 0
            for tied, room in ties:
                worse.append(
                    tied[pc.sort_indices(keys[start : start + len(tied)]).to_numpy()[room:]]
                )
                start += len(tied)
        return Verdicts.dropping(np.sort(joined(worse, np.int64)))

    def drop(self, decision: Decision, original: str, detail: float) -> None:
        decision.reject("filtered", self.label)
