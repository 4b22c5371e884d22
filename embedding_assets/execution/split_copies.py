"""Finds samples that have a copy in another split, which makes a model look better than it is."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from embedding_assets.core.digests import digest_of
from embedding_assets.core.hashes import among, hashes_of, places_in, repeated
from embedding_assets.core.references import ArrayRef, ColumnName
from embedding_assets.execution.graph import Graph
from embedding_assets.filters.duplicates import Duplicates
from embedding_assets.filters.near_copies import find_across
from embedding_assets.filters.stored_vectors import StoredVectors
from embedding_assets.pipeline.spec import Spec
from embedding_assets.store import tables
from embedding_assets.store.census import Census, Counted, digest_halves

NEAR_UP_TO, NEAR_IN_A_REPORT = 100_000, 1_000_000
"""The most kept samples among which a run, and a report, search for near copies by default."""

_EXAMPLES = 24
_COPIES = Duplicates(kind="duplicates")
"""The `duplicates` filter whose defaults define what counts as a copy."""


class Member(NamedTuple):
    """Identifies one sample of a `Pair`."""

    key: str
    shard: str
    split: str


class Pair(NamedTuple):
    """A sample and its copy in another split."""

    sample: Member
    other: Member
    """The copy, which is in a larger split."""
    cosine: float | None
    """The cosine similarity of a near copy, or None for an exact copy."""


class SplitCopies(msgspec.Struct):
    """Counts the kept samples that have a copy in a larger split, and gives examples."""

    exact: int
    near: int
    examples: list[Pair]
    column: str | None
    """The stored column that was searched for near copies, if any."""
    remark: str
    """Why there was no search for near copies, if there was none."""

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


def split_copies(
    graph: Graph, shards: Sequence[str], *, near_up_to: float | None = None, remember: bool = False
) -> SplitCopies:
    """Find the copies across splits among `shards`, which must be up to date.

    A cached result for the same inputs is reused. With `remember`, a new result is cached.
    """
    store, spec = graph.store, graph.spec
    assert spec.splits is not None
    column, remark = _near_column(spec)
    most = near_up_to or NEAR_UP_TO
    if column and sum(graph.last_filter.tally(s).kept for s in shards) > most:
        column = None
        remark = f"With over {most:,} samples, only `report --thorough` looks for near copies."
    decisions = store.dataset_selection if spec.dataset_filters else store.selection
    columns = {*spec.late_columns, *filter(None, [column])}
    receipts = [graph.encoders[name.encoder].column(name).receipt for name in sorted(columns)]
    settings = spec.splits.settings(), column
    inputs = {
        shard: digest_of(
            settings, [tables.version_of(t(shard)) for t in (store.manifest, decisions, *receipts)]
        )
        for shard in shards
    }
    if known := (tables.read_json(store.split_copies) or {}).get(
        state := digest_of(remark, inputs)
    ):
        return msgspec.convert(known, SplitCopies)
    found = SplitCopies(0, 0, [], str(column) if column else None, remark)
    if column or not spec.keeps_copies_in_one_split:
        census = Census(store, "splits", inputs, partial(_count, graph, column))
        found.exact, found.near, found.examples = _compare(graph, census, column)
    if remember:
        store.open()
        store.write_json(store.split_copies, {state: found})
    return found


def _near_column(spec: Spec) -> tuple[ColumnName | None, str]:
    """Return the stored column to search for near copies, or None and the reason.

    It is the first column with a vector for each image or, without images, for each text.
    """
    for entry in spec.filters:
        if isinstance(entry, Duplicates) and entry.column:
            return None, f"Near copies are dropped by the filter {entry.label}."
    modality = next((field.modality for field in spec.fields if field.is_media), "text")
    for name, encoder in spec.columns.items():
        has_one_each = name.field not in (*spec.span_fields, *spec.optional_fields)
        if encoder.modality == modality and "embedding" in encoder.array_names and has_one_each:
            return name, ""
    return None, f"To find near copies, add an encoder of {modality}s with `output: pooled`."


def _count(graph: Graph, column: ColumnName | None, name: str) -> Counted:
    """Return a row for each kept sample of a shard that is in a split."""
    assert graph.spec.splits is not None
    with graph.dataset.open(name) as shard:
        found = [
            (kept, graph.spec.splits.of_sample(kept.sample, kept.decision.scores))
            for kept in shard.kept()
        ]
        samples, splits = [kept for kept, split in found if split], [s for _, s in found if s]
        content, rest = digest_halves(list(map(_COPIES.content, samples)))
        items = [kept.numbers(ArrayRef(column))[0] if column else 0 for kept in samples]
    columns = {
        "key": pa.array([kept.key for kept in samples], pa.string()),
        "split": hashes_of(splits),
    }
    columns |= {"content": content, "rest": rest, "item": np.array(items, np.int32)}
    return pa.table(columns), {"splits": Counter(splits)}


def _compare(
    graph: Graph, census: Census, column: ColumnName | None
) -> tuple[int, int, list[Pair]]:
    """Return the number of exact copies in a larger split, that of near ones, and examples."""
    sizes = sum((Counter(facts["splits"]) for facts in census.facts), Counter[str]())
    names = sorted(sizes, key=lambda name: (-sizes[name], name))
    splits, content, rest = census.columns(split=np.uint64, content=np.uint64, rest=np.uint64)
    ranks = places_in(splits, hashes_of(names))
    copies = np.flatnonzero(among(content, repeated(content)))
    firsts, leaders = dict[tuple[int, int], int](), dict[tuple[int, int, int], int]()
    followers: defaultdict[int, list[int]] = defaultdict(list)
    """Maps the first sample with some content in a split to its exact copies in that split."""
    found: dict[int, tuple[int, float | None]] = {}
    for row in copies[np.argsort(ranks[copies], kind="stable")].tolist():
        digest = content.item(row), rest.item(row)
        if (leader := leaders.setdefault((*digest, ranks.item(row)), row)) != row:
            followers[leader].append(row)
        elif (first := firsts.setdefault(digest, row)) != row:
            found[row] = first, None
    del splits, content, rest
    if column and len(names) > 1:
        rows = np.delete(np.arange(len(census)), np.array([*chain(*followers.values())], int))
        rows = rows[np.argsort(ranks[rows], kind="stable")]
        about = census, ArrayRef(column, "embedding"), rows, census.columns(item=np.int32)[0][rows]
        with closing(StoredVectors(graph.dataset, *about)) as vectors:
            vectors.fetch(np.arange(len(rows)))
            near = find_across(vectors, np.bincount(ranks[rows]).tolist(), _COPIES.threshold)
        found = {rows.item(n): (rows.item(o), cosine) for n, (o, cosine) in near.items()} | found

    def pairs_of(rows: Iterable[int]) -> Iterator[tuple[int, int, float | None]]:
        return ((own, *found[row]) for row in rows for own in (row, *followers.get(row, ())))

    exact = sum(cosine is None for *_, cosine in pairs_of(found))
    near_count = sum(1 for _ in pairs_of(found)) - exact
    # Half of each kind, where there are both.
    first_kind = (pair for pair in pairs_of(found) if pair[2] is None)
    pairs = list(islice(first_kind, max(_EXAMPLES // 2, _EXAMPLES - near_count)))
    second_kind = (pair for pair in pairs_of(found) if pair[2] is not None)
    pairs += heapq.nlargest(_EXAMPLES - len(pairs), second_kind, lambda pair: pair[2] or 0)
    wanted = sorted({row for pair in pairs for row in pair[:2]})
    keys = census.take(np.array(wanted), "key")["key"].to_pylist() if wanted else []
    members = {
        row: Member(key, census.shard_at(row), names[ranks[row]])
        for row, key in zip(wanted, keys, strict=True)
    }
    examples = [Pair(members[row], members[other], cosine) for row, other, cosine in pairs]
    return exact, near_count, sorted(examples, key=lambda pair: (-(pair.cosine or 2), pair.sample))
