"""What became of each sample, as `selection` stores it."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, get_args

import msgspec
import pyarrow as pa

from embedding_assets.core.errors import reason_code
from embedding_assets.core.sample import Sample, Status
from embedding_assets.store import tables
from embedding_assets.store.locations import Location


class Decision(msgspec.Struct, gc=False):
    key: str
    captions: dict[str, list[int]]
    """Per text field, the numbers of the candidates that survive."""
    status: Status = "kept"
    reason: str = ""
    scores: dict[str, list[float | None]] = {}
    """Under `filter/field`, for each filter that reached the sample: a score for each item,
    or None for a candidate that was dropped earlier."""

    @classmethod
    def of(cls, sample: Sample) -> "Decision":
        """What the scan alone has decided."""
        captions = {field: list(range(len(texts))) for field, texts in sample.texts.items()}
        return cls(sample.key, captions, sample.status, sample.reason)

    def reject(self, status: Status, reason: str) -> None:
        """The first reason given is kept."""
        if self.status == "kept":
            self.status, self.reason = status, reason

    def best_scores(self) -> dict[str, float]:
        """Per filter, the sample's score: that of its best item."""
        return {
            name.partition("/")[0]: max(s for s in scores if s is not None)
            for name, scores in self.scores.items()
        }


def tally(decisions: Collection[Decision]) -> dict[str, Any]:
    """Counts by status, and by reason with the first example of each."""
    reasons: dict[str, dict[str, Any]] = {}
    for decision in decisions:
        if decision.reason:
            first = {"status": decision.status, "key": decision.key, "reason": decision.reason}
            reasons.setdefault(reason_code(decision.reason), first | {"count": 0})["count"] += 1
    statuses = Counter(decision.status for decision in decisions)
    counts = {status: statuses[status] for status in get_args(Status)}
    return {"samples": len(decisions), **counts, "reasons": reasons}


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


def read_decisions(path: Location) -> tuple[list[Decision], tables.Header]:
    table, header = tables.read_table(path)
    basics = (table[name].to_pylist() for name in ("key", "status", "reason"))
    decisions = [Decision(key, {}, *rest) for key, *rest in zip(*basics, strict=True)]
    for column in table.column_names[3:]:
        part, _, name = column.partition(":")
        for decision, value in zip(decisions, table[column].to_pylist(), strict=True):
            if value is not None:
                getattr(decision, part)[name] = value
    return decisions, header
