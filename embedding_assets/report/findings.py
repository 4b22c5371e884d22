"""Collects the report's counts, scores and example samples in one pass over the decisions."""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from embedding_assets.core.errors import reason_code
from embedding_assets.filters.base import Filter, Gate
from embedding_assets.filters.diverse import Diverse
from embedding_assets.filters.duplicates import Duplicates
from embedding_assets.filters.exclude import Exclude
from embedding_assets.filters.text_length import TextLength
from embedding_assets.store.decisions import Decision

_EXAMPLES = 5


class SampleRef(NamedTuple):
    """Identifies a sample by its shard and its key."""

    shard: str
    key: str


class SampleList:
    """A compact list of many samples, with keys in Arrow arrays. Append them shard by shard."""

    def __init__(self) -> None:
        self._shards: list[str] = []
        self._starts: list[int] = []
        self._stored: list[pa.Array] = []
        self._recent: list[str] = []
        self._count = 0

    def append(self, shard: str, key: str) -> None:
        if not self._shards or self._shards[-1] != shard:
            self._store()
            self._shards.append(shard)
            self._starts.append(self._count)
        self._recent.append(key)
        self._count += 1

    def _store(self) -> None:
        if self._recent:
            self._stored.append(pa.array(self._recent, pa.large_string()))
            self._recent = []

    def keys(self) -> pa.ChunkedArray:
        self._store()
        return pa.chunked_array(self._stored, pa.large_string())

    def __getitem__(self, number: int) -> SampleRef:
        shard = self._shards[bisect_right(self._starts, number) - 1]
        return SampleRef(shard, self.keys()[number].as_py())


class Loss(NamedTuple):
    """A reason for which samples leave the funnel."""

    step: int
    """The filter's position; -1 before all filters, and one past the last after them."""
    status: str
    code: str


@dataclass
class Scores:
    """One filter's scores and their samples, which its slider divides into kept and dropped."""

    values: "array[float]" = field(default_factory=lambda: array("d"))
    samples: SampleList = field(default_factory=SampleList)
    dropped: int = 0
    others: list[SampleRef] = field(default_factory=list)
    """Examples of the samples that the filter dropped for another limit, or with no score. For an
    `exclude` filter, examples of all that it dropped."""


def deciding_item(entry: Filter, decision: Decision) -> tuple[float, str, int] | None:
    """Return the score, field and number of the item that the filter would drop last."""
    found = [
        (score, name.partition("/")[2], number)
        for name, scores in decision.scores.items()
        if name.partition("/")[0] == entry.label
        for number, score in enumerate(scores)
        if score is not None
    ]
    if isinstance(entry, TextLength) and entry.max is not None:
        found = [item for item in found if item[0] <= entry.max] or found
    return (max if entry.keeps_above else min)(found) if found else None


def _fails_another_limit(entry: Filter, score: float) -> bool:
    """Whether a gate dropped a sample with this score for a limit other than its `cut`."""
    return isinstance(entry, Gate) and (
        entry.cut is None or (score > entry.cut) == entry.keeps_above
    )


class Findings:
    """Accumulates the counts, scores and examples that the report shows, one decision at a time."""

    def __init__(self, filters: Sequence[Filter]) -> None:
        self.filters = filters
        self.samples = 0
        self.losses: Counter[Loss] = Counter()
        self.examples: defaultdict[Loss, list[SampleRef]] = defaultdict(list)
        self.scores = [Scores() for _ in filters]
        self.copies = [(SampleList(), SampleList()) for _ in filters]
        """For `duplicates` and `diverse`: the dropped samples, and the key that stands for each."""
        self._steps = {entry.label: step for step, entry in enumerate(filters)}

    def add(self, shard: str, decision: Decision, *, passed: bool) -> None:
        """Count one sample's decision.

        `passed` means that no filter dropped the sample, though an encoder may have failed it
        since.
        """
        self.samples += 1
        sample, code = SampleRef(shard, decision.key), reason_code(decision.reason)
        items = [deciding_item(entry, decision) for entry in self.filters]
        if passed:
            last = len(self.filters)
        elif decision.status == "filtered" and code in self._steps:
            last = self._steps[code]
            if isinstance(entry := self.filters[last], Duplicates | Diverse):
                self.copies[last][0].append(*sample)
                self.copies[last][1].append(shard, entry.original_of(decision))
        else:
            last = max((step for step, item in enumerate(items) if item), default=-1)
        if decision.status != "kept":
            loss = Loss(last, decision.status, code)
            self.losses[loss] += 1
            if len(self.examples[loss]) < _EXAMPLES:
                self.examples[loss].append(sample)
        for step, entry in enumerate(self.filters):
            item, scores = items[step], self.scores[step]
            dropped = (last, code) == (step, entry.label)
            sorted_by_score = item and not (dropped and _fails_another_limit(entry, item[0]))
            if item and sorted_by_score:
                scores.values.append(item[0])
                scores.samples.append(*sample)
                scores.dropped += dropped
            is_example = dropped and (isinstance(entry, Exclude) or not sorted_by_score)
            if is_example and len(scores.others) < _EXAMPLES:
                scores.others.append(sample)
