"""Keeps one sample of each group of copies, across all shards."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from embedding_assets.core.digests import digest_of
from embedding_assets.core.options import invalid
from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.filters.base import DatasetFilter, Decider, unit_length
from embedding_assets.filters.near_copies import find_originals
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import KeptSample


class _Rank(NamedTuple):
    """Sorts the sample to keep first. Pixels and bytes are negated."""

    pixels: int
    bytes: int
    key: str


class Duplicates(DatasetFilter):
    """Only a dropped sample gets a score, so that new data leaves kept samples as they are."""

    column: ArrayRef | None = None
    """Unset, only exact copies are dropped."""
    threshold: float = Field(0.95, gt=0, lt=1)
    exact: bool = False
    """Miss no near copy in a large dataset either, in a time that grows with its square."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for option in sorted({"threshold", "exact"} & self.model_fields_set):
            if self.column is None:
                raise invalid("applies only with `column`, the vectors to compare.", option)
        return self

    @property
    def cut(self) -> float | None:
        return None if self.column is None else self.threshold

    @property
    def rule(self) -> str:
        near = "" if self.column is None else f", where a cosine over {self.threshold:g} is a copy"
        return f"one of each set of copies{near}"

    @property
    def keeps_above(self) -> bool:
        return False

    def references(self) -> list[Reference]:
        return [Reference(("column",), self.column, None, ("embedding",))] if self.column else []

    def original_of(self, decision: Decision) -> str:
        """The kept key that the reason of a dropped sample names."""
        return decision.reason.partition("copy of ")[2]

    def content(self, kept: KeptSample) -> str:
        """Equal for exact copies, which therefore have the same vector in `column`."""
        sample, field = kept.sample, self.column.field if self.column else ""
        if field in sample.texts:
            parts: list[object] = [*kept.captions(field)[:1]]
        elif sample.images:
            parts = [ref.digest for ref in sample.images.values()]
        else:
            parts = [kept.captions(name) for name in sample.texts]
        return digest_of(parts if any(parts) else sample.key)

    def fit(self, samples: Iterable[KeptSample]) -> Decider:
        numbers: dict[str, int] = {}
        """Each distinct content's index in `best` and `values`."""
        best: list[_Rank] = []
        values, members = bytearray(), {}
        for kept in samples:
            rank = _rank(kept)
            number = members[kept.key] = numbers.setdefault(self.content(kept), len(best))
            if number < len(best):
                best[number] = min(best[number], rank)
                continue
            best.append(rank)
            if self.column is not None:
                vector = unit_length(kept.array(self.column))
                values += vector.astype(np.float32).tobytes()

        near: dict[int, tuple[str, float]] = {}
        if values:
            order = sorted(range(len(best)), key=best.__getitem__)
            vectors = np.frombuffer(values, np.float32).reshape(len(best), -1)[order]
            del values
            originals, cosines = find_originals(vectors, self.threshold, exact=self.exact)
            for row in np.flatnonzero(originals >= 0):
                near[order[row]] = best[order[originals[row]]].key, float(cosines[row])

        def decide(decision: Decision) -> None:
            number = members[decision.key]
            original, score = near.get(number, (best[number].key, 1.0))
            if original != decision.key:
                decision.scores[f"{self.label}/"] = [score]
                what = "near copy" if number in near else "copy"
                decision.reject("filtered", f"{self.label}: {what} of {original}")

        return decide


def _rank(kept: KeptSample) -> _Rank:
    images = kept.sample.images
    headers = (kept.shard.image_header(kept.key, field) for field in images)
    pixels = sum(header.width * header.height for header in headers)
    return _Rank(-pixels, -sum(ref.size for ref in images.values()), kept.key)
