"""Removes what no current option or kept version uses, and compacts fragmented segments."""

import errno
import os
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.execution.graph import Graph
from embedding_assets.filters.base import DatasetFilter
from embedding_assets.maintenance.compaction import Copies
from embedding_assets.maintenance.erase import Erasure, are_filters_fresh, erase
from embedding_assets.maintenance.packs import collect_packs
from embedding_assets.stages.base import WHOLE
from embedding_assets.store import tables
from embedding_assets.store.columns import Column, ColumnReader, ReceiptFacts
from embedding_assets.store.ledger import pages_of, read_ledger
from embedding_assets.store.locations import Location, sync_folders
from embedding_assets.store.order import page_files
from embedding_assets.store.samples import ScanFacts
from embedding_assets.store.segments import SegmentFacts
from embedding_assets.store.store import Store, is_earlier_copy, shards_in
from embedding_assets.versions.history import History, Version
from embedding_assets.versions.snapshot import LostVersionError, Snapshot


@dataclass
class GcResult:
    """The result of `gc`: what it removed, compacted and erased, or would in a dry run."""

    removed: list[Location] = field(default_factory=list)
    compacted: list[Location] = field(default_factory=list)
    """The receipts whose segments were joined."""
    cleared: list[Location] = field(default_factory=list)
    """The packs that lost some of their images."""
    freed_bytes: int = 0
    ended: list[int] = field(default_factory=list)
    """The numbers of the versions that were removed."""
    erasure: Erasure = field(default_factory=Erasure)


def require_store(store: Store) -> None:
    if not store.check() and not store.shards():
        raise EmbeddingAssetsError(
            f"There is no store at {store.root} yet. Run the pipeline first."
        )


def collect(graph: Graph, *, dry_run: bool) -> GcResult:
    """Run `gc`: remove unused files, erase excluded samples and compact segments."""
    store, result = graph.store, GcResult()
    require_store(store)
    with nullcontext() if dry_run else store.alone():
        history = History(graph.pipeline, store)
        kept = _kept_versions(history)
        result.ended = sorted(set(history.numbers()) - {version.number for version in kept})
        pinned, columns = _files_of(store, kept), columns_in_use(graph)
        receipts = {c.receipt(shard): (c, shard) for c in columns for shard in shards_in(c.folder)}
        order = tables.read_header(store.order, ScanFacts)
        others = {*receipts, *(history.path(version.number) for version in kept)}
        others |= {column.home / "current.json" for column in columns}
        others |= {store.parts / name for name in (order.facts.parts if order else ())}
        others |= set(page_files(store) if order else ())
        others |= _state_of_dataset_wide_steps(graph)

        def in_use() -> set[Location]:
            """Return the files that the versions and the present receipts need."""
            pinned = _files_of(store, kept)
            headers = ((c, tables.read_header(p, ReceiptFacts)) for p, (c, _) in receipts.items())
            present = (c.folder / name for c, h in headers if h for name in h.facts.segments)
            return {*others, *pinned, *chain.from_iterable(pinned.values()), *present}

        # Whatever can go without a write goes first, so that `gc` works on a full disk. Until the
        # filters have run, earlier manifests and vectors may be all that tells an excluded image.
        if not dry_run and (not graph.spec.exclusions or are_filters_fresh(graph)):
            _remove(store, _unneeded(store, in_use(), set()), result, dry_run)
        erasure = result.erasure = erase(graph, history, kept, columns, dry_run=dry_run)
        result.freed_bytes -= erasure.written_bytes
        pinned = _files_of(store, kept) if erasure.replaced else pinned
        # A receipt keeps its id when it is compacted, so a version follows it. But a reader that
        # has a tagged version open would lose the segments under it.
        tagged = _files_of(store, [version for version in kept if version.tags])
        held = {
            p for table in pinned if table in tagged or table not in receipts for p in pinned[table]
        }
        needed = {*others, *pinned, *held}
        for column, shard in receipts.values():
            with graph.dataset.open(shard) as reader:
                segments = _tidy(store, shard, reader.reader(column), held, result, dry_run)
            needed |= {column.folder / name for name in segments}
        snapshots = (Snapshot(store, version) for version in kept)
        packs = collect_packs(store, snapshots, erasure.erased, dry_run=dry_run)
        result.cleared = packs.cleared
        result.freed_bytes += packs.freed_bytes
        spare = _unneeded(store, needed - erasure.replaced, erasure.spare | packs.spare)
        _remove(store, spare, result, dry_run)
    return result


def _remove(store: Store, paths: list[Location], result: GcResult, dry_run: bool) -> None:
    """Delete files, once what has replaced them would outlast a power cut."""
    if paths and not dry_run and store.root.is_local:
        sync_folders(store.root / top for top, _, _ in os.walk(store.root))
    for path in paths:
        result.removed.append(path)
        result.freed_bytes += path.stat().size
        if not dry_run:
            path.unlink()
            path.prune(store.root)


def _state_of_dataset_wide_steps(graph: Graph) -> set[Location]:
    """Return the censuses that the pipeline file uses, and the pages that any ledger names."""
    store, spec = graph.store, graph.spec
    names = [export.ledger_name for export in spec.exports.values() if export.has_a_census]
    judges = [entry.label for entry in spec.dataset_filters if isinstance(entry, DatasetFilter)]
    names += ["filters"] * bool(judges) + [f"near-{label}" for label in judges]
    names += ["marks"] * bool(spec.exclusions) + ["splits"] * bool(spec.splits)
    ledgers = (
        read_ledger(store.ledgers / name / f"{WHOLE}.parquet") for name in store.ledgers.names()
    )
    pages = {store.page(page) for ledger in ledgers for page in pages_of(ledger)}
    return pages | {path for name in names for path in (store.censuses / name).files_below()}


def _kept_versions(history: History) -> list[Version]:
    """Return the tagged versions, the latest, and the latest of each pipeline file still in use."""
    kept: list[Version] = []
    files: set[Path | None] = set()
    for number in history.numbers():
        if (version := history.read(number)) is None:
            raise EmbeddingAssetsError(
                f"{history.path(number)} is damaged, and may be a tagged version, so nothing was "
                "removed. Restore it from a backup, or run `verify`, which removes it."
            )
        other = history.other_file(version.file)
        is_wanted = not files or other is None or history.is_used_by(other)
        if version.tags or (is_wanted and other not in files):
            kept.append(version)
        files.add(other)
    return kept


def _files_of(store: Store, versions: list[Version]) -> dict[Location, list[Location]]:
    try:
        return {path: rest for v in versions for path, rest in Snapshot(store, v).files()}
    except LostVersionError as error:
        raise EmbeddingAssetsError(
            f"Nothing was removed. {error} To let it go, remove its tags and run the pipeline."
        ) from None


def _unneeded(store: Store, needed: set[Location], others: set[Location]) -> list[Location]:
    """Return the files to remove. Version records come first, so a crash breaks no version."""
    homes = [store.root / "embeddings", store.preprocessed, store.versions]
    homes += store.parts, store.key_pages, store.censuses
    spare = [path for path in store.own_files() if path not in needed]
    found = [p for p in spare if p in others or is_earlier_copy(p) or any(map(p.is_inside, homes))]
    if any(path.is_inside(homes[0]) for path in found):
        found += [path for path in spare if path.is_inside(store.root / "index")]
    return sorted(found, key=lambda path: path.parent != store.versions)


def columns_in_use(graph: Graph) -> set[Column]:
    """Return the columns that the pipeline file asks for, and those that readers still follow."""
    columns = {stage.column(name) for stage in graph.encoders.values() for name in stage.columns}
    layout = graph.preprocess.layout().values()
    columns |= {entry.main for entry in layout}
    followed = {Column.current(column.home) for column in columns}
    return columns | {c for c in followed if c} | {c for entry in layout for c in entry.pixels}


def _tidy(
    store: Store,
    shard: str,
    reader: ColumnReader,
    held: set[Location],
    result: GcResult,
    dry_run: bool,
) -> dict[str, SegmentFacts]:
    """Compact one shard of a column if that would gain anything. Returns the segments it needs."""
    column, segments = reader.column, reader.header.facts.segments
    rows = {(item.segment, item.row): item for item in reader.all_items() if item.segment}
    alike = {digest_of(segment.info) for segment in segments.values()}
    fragmented = len(segments) > len(alike) or len(rows) < sum(s.rows for s in segments.values())
    free = held.isdisjoint(column.folder / name for name in segments)
    if fragmented and free and column.whole_segments(reader.header.facts) == segments:
        result.compacted.append(column.receipt(shard))
        if dry_run:
            live = Counter(name for name, _ in rows)
            result.freed_bytes -= int(sum(s.bytes * live[n] / s.rows for n, s in segments.items()))
            return {}
        try:
            copies = Copies(store, shard, ((reader, item) for item in rows.values()))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            result.compacted.pop()  # It can wait until the disk has room.
            return segments
        segments, items = copies.segments, copies.followed(reader.all_items())
        reader.rewrite(store, column.receipt(shard), items, segments)
        result.freed_bytes -= sum(segment.bytes for segment in segments.values())
    return segments
