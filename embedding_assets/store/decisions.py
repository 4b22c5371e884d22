"""The outcome of each sample (kept, filtered or failed), as the `selection` stage stores it."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self, get_args

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from embedding_assets.core.errors import reason_code
from embedding_assets.core.sample import Sample, Status


class Decision(msgspec.Struct, gc=False):
    """One sample's outcome: its status, reason, scores and surviving captions."""

    key: str
    captions: dict[str, list[int]]
    """For each text field and each field of clips, the numbers of the items that survive."""
    status: Status = "kept"
    reason: str = ""
    """Why the sample is not kept. A kept sample has one only if `overrides` overruled a filter."""
    scores: dict[str, list[float | None]] = {}
    """The scores of each filter that reached the sample, under `filter/field`. Each item has a
    score, or None if it was dropped earlier."""

    @classmethod
    def of(cls, sample: Sample) -> "Decision":
        """Return a sample's decision after the scan alone, before the filters."""
        captions = {field: list(range(len(texts))) for field, texts in sample.texts.items()}
        if clips := sample.clips:
            captions = {f: [n for n in own if sample.texts[f][n]] for f, own in captions.items()}
            captions |= {field: list(range(len(spans))) for field, spans in clips.items()}
        return cls(sample.key, captions, sample.status, sample.reason)

    def reject(self, status: Status, reason: str) -> None:
        """Mark the sample as filtered or failed. The first reason given is kept.

        `reason` is `code: detail`, and samples are counted by its code. A filter's is its `label`.
        """
        if self.status == "kept":
            self.status, self.reason = status, reason

    def share_survivors(self, linked: Mapping[str, Sequence[str]], sample: Sample) -> None:
        """Drop an item from all `linked_fields` if a filter dropped it from one of them."""
        for own, others in linked.items():
            if sample.count(own):
                alike = [own, *(name for name in others if sample.texts.get(name))]
                left = sorted(set.intersection(*(set(self.captions[name]) for name in alike)))
                self.captions.update((name, left.copy()) for name in alike)

    def keeps(self, field: str, number: int) -> bool:
        """Return whether the sample is kept so far, and this item of the field has survived."""
        survivors = self.captions.get(field) or [number]  # They are sorted.
        return self.status == "kept" and survivors[bisect_right(survivors, number) - 1] == number

    def best_scores(self) -> dict[str, float]:
        """Return the sample's score for each filter, which is the score of its best item."""
        return {
            name.partition("/")[0]: max(s for s in scores if s is not None)
            for name, scores in self.scores.items()
        }


class Reason(msgspec.Struct):
    """The count of the samples with one reason code, and the first such sample as an example."""

    status: Status
    key: str
    reason: str
    count: int = 0


class Tally(msgspec.Struct):
    """Counts of samples by status and by reason code."""

    samples: int = 0
    kept: int = 0
    filtered: int = 0
    failed: int = 0
    usable: int = 0
    """The number of samples that reached the filters."""
    reasons: dict[str, Reason] = {}

    @classmethod
    def of(cls, decisions: Collection[Decision], **others: Any) -> Self:
        others.update(Counter(decision.status for decision in decisions).items())
        tally = cls(len(decisions), **others)
        for decision in decisions:
            if decision.status != "kept":
                first = Reason(decision.status, decision.key, decision.reason)
                tally.reasons.setdefault(reason_code(decision.reason), first).count += 1
        return tally

    def counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("samples", *get_args(Status))}

    def by_outcome(self) -> dict[str, int]:
        return self.counts() | {f"{r.status}: {code}": r.count for code, r in self.reasons.items()}

    def add(self, other: "Tally") -> None:
        for name in (*self.counts(), "usable"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for code, reason in other.reasons.items():
            self.reasons.setdefault(code, replace(reason, count=0)).count += reason.count


class SelectionFacts(Tally):
    """The summary in a selection's header: its counts, and what it was made from."""

    manifest: str = ""
    """The version of the manifest that the selection was made from."""
    dataset_filters: bool = False
    late_columns: list[str] = []
    """The stored columns with `only: kept`. Readers must add their failures to the decisions."""
    erased: list[str] = []
    """The marks of the samples that the selection skipped, because their arrays are erased."""
    texts: dict[str, str] = {}
    """For each column of generated texts, the version of the receipt that the selection read."""


def decisions_table(decisions: Sequence[Decision]) -> pa.Table:
    columns = {
        name: pa.array([getattr(decision, name) for decision in decisions], pa.string())
        for name in ("key", "status", "reason")
    }
    for part, kind in (("captions", pa.int32()), ("scores", pa.float64())):
        values = [getattr(decision, part) for decision in decisions]
        for name in dict.fromkeys(name for value in values for name in value):
            columns[f"{part}:{name}"] = pa.array([v.get(name) for v in values], pa.list_(kind))
    return pa.table(columns)


def decisions_of(table: pa.Table) -> dict[str, Decision]:
    basics = (table[name].to_pylist() for name in ("key", "status", "reason"))
    decisions = [Decision(key, {}, *rest) for key, *rest in zip(*basics, strict=True)]
    for column in table.column_names[3:]:
        part, _, name = column.partition(":")
        for decision, value in zip(decisions, table[column].to_pylist(), strict=True):
            if value is not None:
                getattr(decision, part)[name] = value
    return {decision.key: decision for decision in decisions}
