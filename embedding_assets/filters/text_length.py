"""The `text_length` filter: a gate on the length of texts."""

import math
from collections.abc import Mapping
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from embedding_assets.core.options import invalid
from embedding_assets.core.sample import Sample
from embedding_assets.filters.base import Gate, Mention
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import ImageHeader


class TextLength(Gate):
    """Drops the texts that are too short or too long, and a sample that has none left.

    Its score is the length.
    """

    min: NonNegativeInt = 0
    """The least length."""
    max: PositiveInt | None = None
    """The greatest length."""
    unit: Literal["characters", "words"] = "characters"
    """What the length is counted in."""
    field: str | None = None
    """The text field to check. By default it is the first."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.min and self.max is None:
            raise invalid("set `min`, `max` or both.")
        if self.max is not None and self.max < self.min:
            raise invalid("must be at least `min`.", "max")
        return self

    @property
    def cut(self) -> float | None:
        return self.min - 0.5 if self.min or self.max is None else self.max + 0.5

    @property
    def keeps_above(self) -> bool:
        return self.min > 0

    @property
    def rule(self) -> str:
        return f"{self.min} {f'to {self.max}' if self.max else 'or more'} {self.unit}"

    def mentions(self) -> list[Mention]:
        return [Mention("field", "text field", self.field)]

    def admit(self, sample: Sample, headers: Mapping[str, ImageHeader], decision: Decision) -> None:
        field = self.field or next(iter(sample.texts))
        texts = sample.texts[field] or [""]
        lengths = [len(text.split() if self.unit == "words" else text.strip()) for text in texts]
        candidates = decision.captions[field] or [0]
        if sample.texts[field]:
            decision.scores[f"{self.label}/{field}"] = [
                float(length) if n in candidates else None for n, length in enumerate(lengths)
            ]
        fitting = [n for n in candidates if self.min <= lengths[n] <= (self.max or math.inf)]
        decision.captions[field] = [n for n in decision.captions[field] if n in fitting]
        if not fitting:
            length = lengths[candidates[0]]
            unit = self.unit.removesuffix("s") if length == 1 else self.unit
            decision.reject("filtered", f"{self.label}: {length} {unit}")
