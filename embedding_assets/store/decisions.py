"""What became of each sample, as `selection` stores it."""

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
    key: str
    captions: dict[str, list[int]]
    """For each text field and each field of clips, the numbers of the items that survive."""
    status: Status = "kept"
    reason: str = ""
    """Why it is not kept. A kept sample has one only if `overrides` overruled a filter."""
    scores: dict[str, list[float | None]] = {}
    """Under `filter/field`, for each filter that reached the sample: a score for each item,
    or None for a candidate that was dropped earlier."""

    @classmethod
    def of(cls, sample: Sample) -> "Decision":
        """What the scan alone has decided."""
        captions = {field: list(range(len(texts))) for field, texts in sample.texts.items()}
        if clips := sample.clips:
            captions = {f: [n for n in own if sample.texts[f][n]] for f, own in captions.items()}
            captions |= {field: list(range(len(spans))) for field, spans in clips.items()}
        return cls(sample.key, captions, sample.status, sample.reason)

    def reject(self, status: Status, reason: str) -> None:
        """The first reason given is kept."""
        if self.status == "kept":
            self.status, self.reason = status, reason

    def share_survivors(self, linked: Mapping[str, Sequence[str]], sample: Sample) -> None:
        """Drop from each of the `linked_fields` the items that a filter dropped from one."""
        for own, others in linked.items():
            if sample.count(own):
                alike = [own, *(name for name in others if sample.texts.get(name))]
                left = sorted(set.intersection(*(set(self.captions[name]) for name in alike)))
                self.captions.update((name, left.copy()) for name in alike)

    def keeps(self, field: str, number: int) -> bool:
        """Whether the sample is kept so far, and this item of the field with it."""
        survivors = self.captions.get(field) or [number]  # They are sorted.
        return self.status == "kept" and survivors[bisect_right(survivors, number) - 1] == number

    def best_scores(self) -> dict[str, float]:
        """Per filter, the sample's score: that of its best item."""
        return {
            name.partition("/")[0]: max(s for s in scores if s is not None)
            for name, scores in self.scores.items()
        }


class Reason(msgspec.Struct):
    """The samples with one reason code, and the first of them."""

    status: Status
    key: str
    reason: str
    count: int = 0


class Tally(msgspec.Struct):
    samples: int = 0
    kept: int = 0
    filtered: int = 0
    failed: int = 0
    usable: int = 0
    """The samples that reached the filters."""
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
    manifest: str = ""
    """The version of the manifest that it was made from."""
    dataset_filters: bool = False
    late_columns: list[str] = []
    """Those with `only: kept`, whose failures readers must add."""
    erased: list[str] = []
    """The marks of the samples that it passed over, as their arrays are erased."""
    texts: dict[str, str] = {}
    """By column, the version of each receipt of generated texts that it was made from."""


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
