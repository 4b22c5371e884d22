"""Decides whether an `exclude` filter matches a sample, and gives the reason."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from embedding_assets.core.sample import Sample
from embedding_assets.filters.exclude import Exclude
from embedding_assets.stages.reference_vectors import NearCopy, References
from embedding_assets.store.columns import ColumnReader, Item
from embedding_assets.store.decisions import Decision
from embedding_assets.store.erasure import is_image, matching_marks


class Match(NamedTuple):
    """Says which `exclude` filter matched a sample, with the reason and the score."""

    label: str
    reason: str
    score: float

    def apply(self, sample: Sample, decision: Decision) -> None:
        """Mark the decision as filtered by this exclusion.

        The results of other filters are cleared, so that the decision stays the same once the
        sample's arrays are erased.
        """
        decision.status, decision.reason = "filtered", self.reason
        decision.captions = Decision.of(sample).captions
        decision.scores = {f"{self.label}/": [self.score]}


@dataclass
class Exclusion:
    """Everything that one `exclude` filter excludes: keys, exact copies and near copies."""

    entry: Exclude
    keys: frozenset[str]
    names: dict[str, str]
    """Maps each excluded mark (see `store/erasure.py`) to the key or file that has that content."""
    near: dict[str, NearCopy]

    def match(self, sample: Sample) -> Match | None:
        label, marks = self.entry.label, matching_marks(sample)
        if sample.key.strip() in self.keys:
            return Match(label, f"{label}: listed in {self.entry.keys}", 1.0)
        for mark in (mark for mark in marks if mark in self.names):
            return Match(label, f"{label}: copy of {self.names[mark]}", 1.0)
        for near in (self.near[mark] for mark in marks if mark in self.near):
            return Match(label, f"{label}: near copy of {self.names[near.reference]}", near.cosine)
        return None

    def near_among(
        self, references: References, reader: ColumnReader, items: Iterable[Item]
    ) -> dict[str, NearCopy]:
        others = (item for item in items if item.digest not in self.names)
        return references.near(reader, others, self.entry.threshold)


def first_match(exclusions: Iterable[Exclusion], sample: Sample) -> Match | None:
    return next(filter(None, (exclusion.match(sample) for exclusion in exclusions)), None)


def exclusion_warnings(
    exclusion: Exclusion, remembered: dict[str, list[str]], references: References | None
) -> Iterator[str]:
    """Yield a warning for each way in which the filter may exclude less than was meant."""
    entry, remedy = exclusion.entry, "Put a sound file of each in a folder that `images` names."
    if strays := exclusion.keys - remembered.keys():
        yield (
            f"{len(strays):,} key(s) in {entry.keys} name no sample, such as "
            f"{min(strays)[:200]!r}. Such a sample is excluded if it comes."
        )
    if empty := [key for key in exclusion.keys - strays if not remembered[key]]:
        yield (
            f"{len(empty):,} listed sample(s) have no content that could be read, such as "
            f"{min(empty)!r}, so their copies are not known. A web address is not fetched for a "
            f"row that a gate drops. {remedy}"
        )
    if references and (lacking := {*filter(is_image, exclusion.names)} - {*references.digests}):
        yield (
            f"{len(lacking):,} excluded image(s) have no vector in {entry.column}, such as "
            f"{min(exclusion.names[digest] for digest in lacking)!r}, as they have gone or cannot "
            f"be decoded. New near copies of them are not found. {remedy}"
        )
