"""Removing what no current option uses, and compacting segments that edits have fragmented."""

from collections import Counter
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.execution.graph import Graph
from embedding_assets.store import tables
from embedding_assets.store.columns import (
    Column,
    ColumnReader,
    Item,
    describe_segment,
    segment_name,
    write_receipt,
)
from embedding_assets.store.locations import Location
from embedding_assets.store.segments import SegmentWriter
from embedding_assets.store.store import Store, shards_in


@dataclass
class Collection:
    removed: list[Location] = field(default_factory=list)
    compacted: list[Location] = field(default_factory=list)
    """The receipts whose segments were joined."""
    freed_bytes: int = 0


def require_store(store: Store) -> None:
    if not store.check() and not store.shards():
        raise EmbeddingAssetsError(
            f"There is no store at {store.root} yet. Run the pipeline first."
        )


def collect(graph: Graph, *, dry_run: bool) -> Collection:
    store, result = graph.store, Collection()
    require_store(store)
    with nullcontext() if dry_run else store.alone():
        columns = columns_in_use(graph)
        needed = set()
        for column in columns:
            needed.add(column.home / "current.json")
            for shard in shards_in(column.folder):
                needed |= {column.receipt(shard), *_tidy(store, column, shard, result, dry_run)}
        order = tables.read_header(store.order)
        needed |= {store.parts / name for name in (order.facts["parts"] if order else ())}
        homes = store.embeddings, store.preprocessed, store.parts
        for path in store.own_files():
            if path not in needed and any(path.is_inside(home) for home in homes):
                result.removed.append(path)
                result.freed_bytes += path.stat().size
                if not dry_run:
                    path.unlink()
                    path.prune(store.root)
    return result


def columns_in_use(graph: Graph) -> set[Column]:
    """Those of the pipeline file's options, and those that readers follow until the next run."""
    columns = {stage.column(name) for stage in graph.encoders.values() for name in stage.fields}
    layout = graph.preprocess.full_layout().values()
    columns |= {entry.main for entry in layout}
    followed = {Column.current(column.home) for column in columns}
    return columns | {c for c in followed if c} | {c for entry in layout for c in entry.pixels}


def _tidy(
    store: Store, column: Column, shard: str, result: Collection, dry_run: bool
) -> set[Location]:
    """Compact one shard of a column if that would gain anything. Returns the segments it needs."""
    items, header = column.items(shard)
    segments = header.facts["segments"]
    rows = {(item.segment, item.row): item for item in items if item.segment}
    alike = {digest_of(facts["info"]) for facts in segments.values()}
    fragmented = len(segments) > len(alike) or len(rows) < sum(f["rows"] for f in segments.values())
    if fragmented and column.whole_segments(header) == segments:
        result.compacted.append(column.receipt(shard))
        if dry_run:
            live = Counter(name for name, _ in rows)
            copied = (f["bytes"] * live[name] / f["rows"] for name, f in segments.items())
            result.freed_bytes -= int(sum(copied))
            return set()
        segments = _compact(store, column, shard, items, list(rows.values()))
        result.freed_bytes -= sum(facts["bytes"] for facts in segments.values())
    return {column.folder / name for name in segments}


def _compact(
    store: Store, column: Column, shard: str, items: list[Item], distinct: list[Item]
) -> dict[str, dict[str, Any]]:
    """Copy the live rows into one segment for each device and precision that made them."""
    segments, moved = {}, {}
    with closing(ColumnReader(column, shard)) as reader:

        def maker(item: Item) -> str:
            return digest_of(reader.info(item))

        for _, run in groupby(sorted(distinct, key=maker), maker):
            group, name = list(run), segment_name(shard)
            info = reader.info(group[0])
            with SegmentWriter.create(store.scratch / name, info) as writer:
                for item in group:
                    moved[item.segment, item.row] = name, writer.add(reader.read(item))
            segments[name] = describe_segment(store.scratch / name, len(group), info)
            (column.folder / name).publish(store.scratch / name)
    places = [moved.get((item.segment, item.row), ("", -1)) for item in items]
    items = [
        i._replace(segment=name, row=row) for i, (name, row) in zip(items, places, strict=True)
    ]
    write_receipt(store, column, shard, items, reader.header.inputs, segments)
    return segments
