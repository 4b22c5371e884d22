"""The base classes of the filters that score a sample and compare the score with a threshold."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from pydantic import FiniteFloat

from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.core.sample import Array
from embedding_assets.filters.base import Decider, FilterContext, SampleFilter
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import KeptSample, ShardReader

Scorer: TypeAlias = Callable[[Array], tuple[float, str]]
"""Maps a vector to its score, and to the detail for the reason if the sample is dropped."""


class ThresholdFilter(SampleFilter):
    """The base of the filters that give each sample a score and compare it with a threshold."""

    threshold: FiniteFloat | None = None
    """The score that separates the kept samples from the dropped ones. Without it, the filter only
    scores."""

    @property
    def cut(self) -> float | None:
        return self.threshold

    def passes(self, score: float) -> bool:
        return self.threshold is None or (score > self.threshold) == self.keeps_above

    def fail_if_not_finite(self, score: float, decision: Decision) -> bool:
        """Fail the sample if its score is NaN or infinite, and return whether it failed."""
        if not math.isfinite(score):
            decision.reject("failed", f"not_finite: {self.label} gave the score {score}")
        return not math.isfinite(score)

    def decide_by_items(
        self, shard: ShardReader, ref: ArrayRef, scorer: Scorer, decision: Decision
    ) -> None:
        """Score each surviving item. Drop those that miss, and the sample if none is left."""
        sample = shard.samples[decision.key]
        if shard.fields[ref.field].is_optional and not KeptSample(shard, sample, decision).numbers(
            ref
        ):
            return
        numbers = decision.captions.get(ref.field) or [0]
        found = {n: scorer(shard.array(decision.key, ref, n)) for n in numbers}
        if any(self.fail_if_not_finite(score, decision) for score, _ in found.values()):
            return
        count = sample.count(ref.field) if decision.captions.get(ref.field) else 1
        scores = [found[n][0] if n in found else None for n in range(count)]
        decision.scores[f"{self.label}/{ref.field}"] = scores
        passing = [n for n in numbers if self.passes(found[n][0])]
        if decision.captions.get(ref.field):
            decision.captions[ref.field] = passing
        if not passing:
            detail = found[numbers[0]][1]
            decision.reject("filtered", f"{self.label}: {detail}" if detail else self.label)


class VectorFilter(ThresholdFilter):
    """The base of the filters that score one stored vector.

    On text vectors it drops single captions, and a sample that has none left.
    """

    column: ArrayRef
    """The encoder output to score, as `encoder/field`."""

    def references(self) -> list[Reference]:
        return [Reference(("column",), self.column, None, ("embedding",))]

    @abstractmethod
    def scorer(self, context: FilterContext) -> Scorer: ...

    def decider(self, shard: ShardReader, context: FilterContext) -> Decider:
        return partial(self.decide_by_items, shard, self.column, self.scorer(context))
