"""Erases the excluded samples' arrays and pixels, from the present tables and from kept versions.

A receipt keeps its id, so versions still find it and nothing goes stale. The store reads correctly
after each step: the record of erased marks is written first, then the versions, and then the
receipts.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from embedding_assets.core.sample import Sample
from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph
from embedding_assets.exports.lance_table import LanceTable
from embedding_assets.maintenance.compaction import Copies
from embedding_assets.maintenance.erase_lance import erase_from_table
from embedding_assets.maintenance.erase_tables import erase_tables
from embedding_assets.stages.base import WHOLE
from embedding_assets.stages.exclusion_lists import folder_digests_file
from embedding_assets.stages.exclusion_match import Exclusion, first_match
from embedding_assets.stages.reference_vectors import SHARD
from embedding_assets.store import tables
from embedding_assets.store.columns import Column, ColumnReader, Item
from embedding_assets.store.erasure import NOTHING_ERASED, Erased, content_marks
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import DatasetReader
from embedding_assets.store.samples import samples_if_any
from embedding_assets.versions.history import History, Version
from embedding_assets.versions.snapshot import Snapshot

_Users = dict[Location, list[dict[str, str]]]
"""For each receipt, a dict for each dataset state that reads it, from excluded key to mark."""


@dataclass
class Erasure:
    """The result of `erase`."""

    erased: Erased = NOTHING_ERASED
    """All marks that are erased once this erasure is done."""
    samples: set[str] = field(default_factory=set)
    """The keys that lost arrays this time."""
    versions: dict[int, int] = field(default_factory=dict)
    """For each version number, how many kept samples the version lost this time."""
    replaced: set[Location] = field(default_factory=set)
    """The segments that no receipt points into any more."""
    written_bytes: int = 0
    spare: set[Location] = field(default_factory=set)
    """The files that record exclusions which the pipeline file no longer has."""
    warnings: list[str] = field(default_factory=list)


def are_filters_fresh(graph: Graph) -> bool:
    state, last = Freshness(graph.store), graph.last_filter
    is_whole = not graph.spec.exclusions or bool(state.version(last, WHOLE))
    return is_whole and all(state.shard_version(last, shard) for shard in graph.store.shards())


def erase(
    graph: Graph, history: History, versions: list[Version], columns: set[Column], *, dry_run: bool
) -> Erasure:
    """Erase the excluded samples from the store, if the filters are up to date.

    `versions` and `columns` are the ones that `gc` keeps. The caller removes the replaced segments.
    """
    store, exclusions, eraser = graph.store, graph.exclusions, _Eraser(graph, dry_run)
    if not exclusions.entries and not store.exclusions.files_below():
        return eraser.result
    if not are_filters_fresh(graph):
        if exclusions.entries:
            eraser.result.warnings.append(
                "The filters are not up to date, so nothing of an excluded sample is erased. Run "
                "the pipeline, and then `gc` again."
            )
            if not dry_run:  # What tells a listed key's image may be about to go.
                exclusions.remember_references(None)
        return eraser.result
    if exclusions.entries:
        eraser.erase(history, [Snapshot(store, version) for version in versions], columns)
    if not any(history.other_file(version.file) for version in versions):
        eraser.forget_lifted_exclusions()
    return eraser.result


class _Eraser:
    def __init__(self, graph: Graph, dry_run: bool) -> None:
        self._graph, self._store, self._dry_run = graph, graph.store, dry_run
        self.result = Erasure()

    def erase(self, history: History, snapshots: list[Snapshot], columns: set[Column]) -> None:
        store, memory = self._store, self._graph.exclusions
        exclusions = self._with_near_copies(snapshots)
        marks = memory.marks_of(exclusions)
        if not self._dry_run:
            store.write_json(memory.erased_file, marks)
            store.erased.forget()
        erased = self.result.erased = Erased(lambda: marks)
        if not erased:
            return
        found = [self._leave_out(history, s, erased, exclusions) for s in snapshots]
        for shard in store.shards():
            users: defaultdict[Column, _Users] = defaultdict(lambda: defaultdict(list))
            present = erased.among(samples_if_any(store.manifest(shard)))
            for column in (column for column in columns if column.receipt(shard).exists()):
                users[column][column.receipt(shard)].append(present)
            for snapshot, by_shard in zip(snapshots, found, strict=True):
                for column, receipt in snapshot.receipts(shard):
                    users[column][receipt].append(by_shard[shard])
            for column, receipts in users.items():
                self._erase_rows(column, shard, receipts, erased)
        if not self._dry_run:
            erase_tables(self._graph, snapshots, erased)
            keys = {*memory.keys, *(tables.read_json(store.erased_samples) or ())}
            for table in (stage.destination for stage in self._graph.exports):
                if isinstance(table, LanceTable):
                    has_erased = bool(self.result.samples)
                    erase_from_table(
                        table, keys, self.result.warnings.append, has_erased=has_erased
                    )

    def _with_near_copies(self, snapshots: list[Snapshot]) -> list[Exclusion]:
        """Return the exclusions with their near copies, even copies that only a version has."""
        graph = self._graph
        exclusions = graph.exclusions.known()
        for exclusion in exclusions:
            ref, references = exclusion.entry.column, graph.exclusions.references(exclusion)
            if ref is None or references is None:
                continue
            own = graph.encoders[ref.column.encoder].column(ref.column)
            for shard in self._store.shards():
                earlier = (entry for snapshot in snapshots for entry in snapshot.receipts(shard))
                for column, receipt in dict.fromkeys([(own, own.receipt(shard)), *earlier]):
                    if column.fingerprint == own.fingerprint:
                        with closing(ColumnReader(column, receipt)) as reader:
                            held = (item for item in reader.all_items() if item.segment)
                            exclusion.near |= exclusion.near_among(references, reader, held)
        if any(exclusion.near for exclusion in exclusions):
            # Another field may hold such an image, and the filter looks at only one.
            for mark in (mark for sample in self._kept() for mark in content_marks(sample)):
                for exclusion in exclusions:
                    exclusion.near.pop(mark, None)
        return exclusions

    def _kept(self) -> Iterator[Sample]:
        for name in self._store.shards():
            with self._graph.dataset.open(name) as shard:
                kept = (key for key, d in shard.filtered.items() if d.status == "kept")
                yield from (shard.samples[key] for key in kept)

    def _leave_out(
        self, history: History, snapshot: Snapshot, erased: Erased, exclusions: list[Exclusion]
    ) -> dict[str, dict[str, str]]:
        """Record in a version which kept samples it loses. Returns each shard's marks, by key."""
        dataset = DatasetReader(snapshot, snapshot.fields, self._graph.dataset.read_image)
        version, marks, lost = snapshot.version, {}, {}
        for name in snapshot.shards():
            with dataset.open(name) as shard:
                marks[name] = erased.among(shard.samples.values())
                for key in (key for key in marks[name] if shard.decisions[key].status == "kept"):
                    match = first_match(exclusions, shard.samples[key])
                    assert match is not None
                    lost[key] = match.reason
        if lost:
            self.result.versions[version.number] = len(lost)
            if not self._dry_run:
                version.erased |= lost
                history.write(version)
        return marks

    def _erase_rows(self, column: Column, shard: str, users: _Users, erased: Erased) -> None:
        """Erase the excluded samples' rows from one shard of a column.

        A caption's row stays while a sample that is not excluded has the same caption.
        """
        with ExitStack() as stack:
            readers = {p: stack.enter_context(closing(ColumnReader(column, p))) for p in users}
            items, marks = {}, {}
            for path, reader in readers.items():
                marks[path] = {
                    item.key: mark
                    for item in reader.all_items()
                    if item.segment and (mark := _mark(item, users[path], erased))
                }
                items[path] = [
                    Item(*item[:3], "skipped") if item.key in marks[path] else item
                    for item in reader.all_items()
                ]
                self.result.samples.update(marks[path])
            self._rewrite(shard, readers, items, {p: found.values() for p, found in marks.items()})

    def _rewrite(
        self,
        shard: str,
        readers: dict[Location, ColumnReader],
        items: dict[Location, list[Item]],
        marks: dict[Location, Iterable[str]],
    ) -> None:
        """Replace every segment that has a row which none of these items needs.

        Such a row may be an excluded sample's, also if no receipt says so any more.
        """
        column = next(iter(readers.values())).column
        live = {(i.segment, i.row): (readers[p], i) for p in items for i in items[p] if i.segment}
        counts = Counter(name for name, _ in live)
        facts = (reader.header.facts for reader in readers.values())
        whole = {n: s for found in facts for n, s in column.whole_segments(found).items()}
        replaced = {name: s for name, s in whole.items() if counts[name] < s.rows}
        self.result.replaced |= {column.folder / name for name in replaced}
        if self._dry_run:
            shares = (s.bytes * counts[name] // s.rows for name, s in replaced.items())
            self.result.written_bytes += sum(shares)
            return
        copies = Copies(self._store, shard, (row for at, row in live.items() if at[0] in replaced))
        self.result.written_bytes += sum(segment.bytes for segment in copies.segments.values())
        for path, reader in readers.items():
            if (now := copies.followed(items[path])) != reader.all_items():
                reader.rewrite(self._store, path, now, copies.segments, marks.get(path, ()))

    def forget_lifted_exclusions(self) -> None:
        store, memory, examples = self._store, self._graph.exclusions, self._graph.examples
        needed = (
            {memory.keys_file, memory.erased_file, memory.near_file, store.erased_samples}
            if memory.entries
            else set()
        )
        needed |= {folder_digests_file(entry, store) for entry in memory.entries}
        needed |= {folder_digests_file(entry, store) for entry in examples.entries}
        wanted: defaultdict[Column, set[str]] = defaultdict(set)
        for exclusion in memory.known():
            if ref := exclusion.entry.column:
                wanted[memory.vectors.column(ref.column)].update(exclusion.names)
        for entry in (entry for entry in examples.entries if entry.images):
            images = examples.lists()[entry.label].images
            wanted[memory.vectors.column(entry.column.column)].update(images)
        for column, digests in wanted.items():
            if (path := column.receipt(SHARD)).exists():
                with closing(ColumnReader(column, path)) as reader:
                    items = [item for item in reader.all_items() if item.digest in digests]
                    self._rewrite(SHARD, {path: reader}, {path: items}, {})
                needed |= {path, *(column.folder / name for name in column.facts(SHARD).segments)}
        listed, before = memory.keys, memory.remembered() if memory.entries else {}
        if not self._dry_run and before.keys() - listed:
            store.write_json(memory.keys_file, {k: v for k, v in before.items() if k in listed})
        self.result.spare = set(store.exclusions.files_below()) - (needed - self.result.replaced)


def _mark(item: Item, users: list[dict[str, str]], erased: Erased) -> str | None:
    if item.digest in erased:
        return item.digest
    return users[0][item.key] if all(item.key in marks for marks in users) else None
