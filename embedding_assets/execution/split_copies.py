"""Copies that straddle splits, which make a model look better than it is."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from embedding_assets.core.digests import digest_of
from embedding_assets.core.references import ArrayRef, ColumnName
from embedding_assets.execution.graph import Graph
from embedding_assets.filters.base import unit_length
from embedding_assets.filters.duplicates import Duplicates
from embedding_assets.filters.near_copies import find_across
from embedding_assets.pipeline.spec import Spec
from embedding_assets.store import tables

NEAR_UP_TO = 100_000
"""Kept samples. With more, only the report looks for near copies, as each run would pay for it."""

_EXAMPLES = 24
_COPIES = Duplicates(kind="duplicates")
"""A copy is what this filter takes for one."""


class Member(NamedTuple):
    key: str
    shard: str
    split: str


class Pair(NamedTuple):
    sample: Member
    other: Member
    """In a larger split."""
    cosine: float | None
    """None for an exact copy."""


class SplitCopies(msgspec.Struct):
    """The kept samples that have a copy in a larger split."""

    exact: int
    near: int
    examples: list[Pair]
    column: str | None
    """In which near copies were looked for."""
    remark: str
    """Why they were not."""

    @property
    def count(self) -> int:
        return self.exact + self.near

    def __str__(self) -> str:
        by = f"a cosine over {_COPIES.threshold:g} in {self.column}"
        if not self.examples:
            what = f"exact or near copies ({by})" if self.column else "exact copies"
            return f"No {what} straddle splits. {self.remark}".rstrip()
        sample, other, _ = self.examples[0]
        kinds = [f"{self.exact:,} exact", *[f"{self.near:,} near ({by})"] * bool(self.column)]
        options = f", column: {self.column}" * bool(self.near)
        return (
            f"{self.count:,} kept sample(s) have a copy in another split: {' and '.join(kinds)}, "
            f"such as {sample.key!r} in {sample.split} and {other.key!r} in {other.split}. Add the "
            f"filter `{{kind: duplicates{options}}}`, or keep groups together with `splits.by`. "
            f"{self.remark}"
        ).rstrip()


@dataclass
class _Split:
    contents: dict[str, list[Member]] = field(default_factory=dict)
    vectors: bytearray = field(default_factory=bytearray)
    """Of each content."""

    def __len__(self) -> int:
        return sum(map(len, self.contents.values()))


def split_copies(
    graph: Graph, shards: Sequence[str], *, thorough: bool = False, remember: bool = False
) -> SplitCopies:
    """Among shards that are up to date. What the store remembers of that state is used."""
    store, spec = graph.store, graph.spec
    assert spec.splits is not None
    column, remark = _near_column(spec)
    if (
        column
        and not thorough
        and sum(graph.last_filter.tally(s).kept for s in shards) > NEAR_UP_TO
    ):
        column = None
        remark = f"With over {NEAR_UP_TO:,} samples, only the report looks for near copies."
    decisions = store.dataset_selection if spec.dataset_filters else store.selection
    columns = {*spec.late_columns, *filter(None, [column])}
    receipts = (graph.encoders[name.encoder].column(name).receipt for name in sorted(columns))
    read = (table(shard) for table in (store.manifest, decisions, *receipts) for shard in shards)
    state = digest_of(spec.splits.settings(), column, remark, list(map(tables.version_of, read)))
    if known := (tables.read_json(store.split_copies) or {}).get(state):
        return msgspec.convert(known, SplitCopies)
    pairs = list(_pairs(_read(graph, shards, column)))
    exact = sum(pair.cosine is None for pair in pairs)
    nearest = sorted(pairs, key=lambda pair: (-(pair.cosine or 2), pair.sample))
    # Half of each kind, where there are both.
    first = min(exact, max(_EXAMPLES // 2, _EXAMPLES - (len(pairs) - exact)))
    examples = [*nearest[:first], *nearest[exact:]][:_EXAMPLES]
    found = SplitCopies(
        exact, len(pairs) - exact, examples, str(column) if column else None, remark
    )
    if remember:
        store.open()
        store.write_json(store.split_copies, {state: found})
    return found


def _near_column(spec: Spec) -> tuple[ColumnName | None, str]:
    """The first with a vector for each image; without images, for each text."""
    for entry in spec.filters:
        if isinstance(entry, Duplicates) and entry.column:
            return None, f"Near copies are dropped by the filter {entry.label}."
    modality = next((field.modality for field in spec.fields if field.is_media), "text")
    for name, encoder in spec.columns.items():
        if encoder.modality == modality and "embedding" in encoder.array_names:
            return name, ""
    return None, f"To find near copies, add an encoder of {modality}s with `output: pooled`."


def _read(graph: Graph, shards: Sequence[str], column: ColumnName | None) -> list[_Split]:
    """The largest first."""
    splits, found = graph.spec.splits, defaultdict[str, _Split](_Split)
    assert splits is not None
    for name in shards:
        with graph.dataset.open(name) as shard:
            for kept in shard.kept():
                if not (split := splits.of_sample(kept.sample)):
                    continue
                members = found[split].contents.setdefault(_COPIES.content(kept), [])
                members.append(Member(kept.key, name, split))
                if column and len(members) == 1:
                    vector = unit_length(kept.array(ArrayRef(column, "embedding")))
                    found[split].vectors += vector.astype(np.float32).tobytes()
    return [found[name] for name in sorted(found, key=lambda name: (-len(found[name]), name))]


def _pairs(splits: list[_Split]) -> Iterator[Pair]:
    groups = [entry for split in splits for entry in split.contents.items()]
    near: dict[int, tuple[int, float]] = {}
    if len(splits) > 1 and splits[0].vectors:
        values = np.frombuffer(b"".join(split.vectors for split in splits), np.float32)
        sizes = [len(split.contents) for split in splits]
        near = find_across(values.reshape(len(groups), -1), sizes, _COPIES.threshold)
    firsts: dict[str, Member] = {}
    for row, (content, members) in enumerate(groups):
        if (first := firsts.setdefault(content, members[0])) != members[0]:
            yield from (Pair(member, first, None) for member in members)
        elif row in near:
            other, cosine = near[row]
            yield from (Pair(member, groups[other][1][0], cosine) for member in members)
