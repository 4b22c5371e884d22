"""The filter `resembles`, which keeps or drops the samples that look like some examples."""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from pydantic import Field, PrivateAttr, model_validator

from embedding_assets.core.options import LocationText, invalid
from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.core.sample import Array
from embedding_assets.filters.base import DatasetFilter, Population, Verdicts, unit_length
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import KeptSample


class Resembles(DatasetFilter):
    """Scores each sample by its cosine with the nearest of some examples. It erases nothing."""

    column: ArrayRef
    """The encoder's output whose vectors are compared, as `encoder/field`."""
    images: LocationText | None = None
    """A folder of example images, at any depth. Each is encoded once."""
    keys: LocationText | None = None
    """A text file with the key of an example sample on each line."""
    threshold: float | None = Field(None, ge=-1, le=1)
    """A sample resembles an example if their cosine is above this. Without it, none is dropped."""
    action: Literal["keep", "drop"] = "keep"
    """What becomes of the samples that resemble an example. The others get the opposite."""

    _examples: Array = PrivateAttr()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.keys is None and self.images is None:
            raise invalid(
                "set `images` to a folder of examples, `keys` to a file of keys, or both."
            )
        return self

    def with_examples(self, vectors: Array) -> Self:
        """Return a copy that compares samples with these vectors."""
        copy = self.model_copy()
        copy._examples = unit_length(vectors)
        return copy

    @property
    def cut(self) -> float | None:
        return self.threshold

    @property
    def keeps_above(self) -> bool:
        return self.action == "keep"

    def references(self) -> list[Reference]:
        modality = "image or video" if self.images else None
        return [Reference(("column",), self.column, modality, ("embedding",))]

    def _score_of(self, kept: KeptSample) -> float:
        return min(1.0, float((self._examples @ unit_length(kept.array(self.column))).max()))

    def add_score(self, kept: KeptSample) -> None:
        kept.decision.scores[f"{self.label}/"] = [self._score_of(kept)]

    def traits(self, samples: Sequence[KeptSample]) -> dict[str, Array]:
        return {"cosine": np.array(list(map(self._score_of, samples)), np.float64)}

    def judge(self, population: Population) -> Verdicts:
        if self.threshold is None:
            return Verdicts.dropping(np.empty(0, int))
        misses = (population.column("cosine", np.float64) > self.threshold) != self.keeps_above
        return Verdicts.dropping(np.flatnonzero(misses & population.is_kept))

    def drop(self, decision: Decision, original: str, detail: float) -> None:
        what = "like no example" if self.keeps_above else "like an example"
        decision.reject("filtered", f"{self.label}: {what}")
