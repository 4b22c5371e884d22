"""The scan: list the source, give each key a shard, and store a listing for each shard."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property, partial
from itertools import chain, islice, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from embedding_assets.core.digests import digest_bytes, digest_of
from embedding_assets.core.errors import (
    PipelineError,
)
from embedding_assets.core.hashes import among, hashes_of, repeated
from embedding_assets.core.memory import rare_collections
from embedding_assets.core.options import HUB
from embedding_assets.core.sample import Array, Sample
from embedding_assets.core.threads import POLL_SECONDS, in_background, in_order
from embedding_assets.download.content import check_hashes
from embedding_assets.pipeline.named_columns import check_named_columns
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.scan import sharding, signature
from embedding_assets.scan.conflicts import Conflicts
from embedding_assets.scan.erased import ErasedSamples, erase_from_parts
from embedding_assets.scan.head_start import HeadStart
from embedding_assets.scan.listings import listing_header, listing_version
from embedding_assets.scan.losses import describe_failures, refuse_large_loss
from embedding_assets.scan.parts import TROUBLED, UNREADABLE, UNSETTLED, outline_rows
from embedding_assets.scan.rows import OnPart, SourceRows
from embedding_assets.scan.source_facts import tar_extension, video_extension
from embedding_assets.scan.spool import Spool
from embedding_assets.sources.base import blocks
from embedding_assets.sources.listing import root_of
from embedding_assets.store import tables
from embedding_assets.store.locations import Location
from embedding_assets.store.order import order_table, page_file
from embedding_assets.store.samples import ScanFacts, SourceFacts, samples_table
from embedding_assets.store.store import Store, shard_name
from embedding_assets.store.tables import Header


class ScanCancelledError(Exception):
    """The scan was told to stop, and has changed nothing."""


def is_new(store: Store) -> bool:
    """Return whether nothing depends on the store's listings yet, so keys may go to any shard."""
    return not store.order.exists() and not store.selections.names()


class Scan:
    """The source's present samples, each assigned to a shard. No listing is stored until `commit`.

    A scan holds about 30 bytes for each row. A row becomes a Python object only if it may conflict
    with another, and is decoded only if its shard has changed.
    """

    def __init__(self, pipeline: Pipeline, store: Store, rows: SourceRows, spool: Spool) -> None:
        self._pipeline, self._store, self._spec = pipeline, store, pipeline.spec
        self._rows, self._spool, self.warnings = rows, spool, rows.context.warnings
        self._shard_of = np.full(len(rows.keys), sharding.UNASSIGNED, np.int32)
        self._settle_conflicts()
        self._count = int((self._shard_of != sharding.NO_SAMPLE).sum())
        spec = self._spec
        if spec.download and spec.download.hash_column:
            check_hashes(spec.download.hash_column, self._all_samples())
        if spec.generated_texts:
            self._warn_of_unused_captioners()
        check_named_columns(spec, self._all_samples(), rows.context.warn)
        self._assign_shards()

    def _settle_conflicts(self) -> None:
        """Take the rows that repeat a key, claim a path or are erased through `Conflicts`."""
        rows, source = self._rows, self._spec.source
        self.erased = ErasedSamples(self._store, self._pipeline.images())
        doubtful = np.concatenate([repeated(rows.keys), hashes_of(self.erased.keys)])
        is_open = among(rows.keys, doubtful) | (rows.flags & UNSETTLED > 0)
        while True:
            self._spool.clear()
            conflicts, positions = Conflicts(self._spec, self._spool), np.flatnonzero(is_open)
            settled = source.with_final_keys(rows.found(positions), rows.context)
            for found, position in zip(settled, positions.tolist(), strict=True):
                conflicts.take(position, self.erased.applied(found))
            self._opened, self._spooled = positions, np.array(conflicts.positions, np.int64)
            slots = blocks(map(self._spool.sample, range(len(self._spooled))))
            outline = np.concatenate([outline_rows([]), *map(outline_rows, slots)])
            # A key that was changed may now be that of a row which seemed to need no settling.
            changed = outline["key"][outline["key"] != rows.keys[self._spooled]]
            if not (rivals := among(rows.keys, changed) & ~is_open).any():
                break
            is_open |= rivals
        for warning in conflicts.warnings():
            rows.context.warn(warning)
        self._shard_of[positions], rows.flags[positions], rows.blank[positions] = (
            sharding.NO_SAMPLE,
            0,
            0,
        )
        self._shard_of[at := self._spooled] = sharding.UNASSIGNED
        rows.keys[at], rows.digests[at] = outline["key"], outline["digest"]
        rows.flags[at], rows.blank[at] = outline["flags"] | UNSETTLED, outline["blank"]

    def _slots(self, positions: Array) -> list[int]:
        """Return the places in the spool of those rows whose conflicts have been settled."""
        own = positions[self._rows.flags[positions] & UNSETTLED > 0]
        return list(self._spooled.searchsorted(own).tolist())

    def _samples_at(self, positions: Array) -> Iterator[Sample]:
        """Return the samples at `positions`, which must be sorted."""
        is_spooled = self._rows.flags[positions] & UNSETTLED > 0
        plain = (found.sample for found in self._rows.found(positions[~is_spooled]))
        spooled = map(self._spool.sample, self._slots(positions))
        return (next(spooled if flag else plain) for flag in is_spooled)

    def _in_chunks(self) -> Iterator[Array]:
        """Yield the positions of each chunk's samples."""
        for start, stop in pairwise(self._rows.chunk_starts.tolist()):
            yield start + np.flatnonzero(self._shard_of[start:stop] != sharding.NO_SAMPLE)

    def _all_samples(self) -> Iterator[Sample]:
        return chain.from_iterable(map(self._samples_at, self._in_chunks()))

    def _table_at(self, positions: Array) -> pa.Table:
        """Return the samples at sorted positions, in any order."""
        plain = self._rows.tables(positions[self._rows.flags[positions] & UNSETTLED == 0])
        found = [table.drop_columns("origin") for table in plain]
        if (slots := self._slots(positions)) or not found:
            found.append(samples_table(list(map(self._spool.sample, slots))))
        table = pa.concat_tables(found, promote_options="permissive")
        return table.select(
            [n for n, c in enumerate(table.columns) if c.null_count < max(len(c), 1)]
        )

    def _warn_of_unused_captioners(self) -> None:
        spec = self._spec
        needed = [name for name in spec.needed_texts if name in spec.source.text_columns]
        blank = self._samples_at(np.flatnonzero(self._rows.blank)) if needed else ()
        lacking = ((s.key, n) for s in blank for n in needed if not (s.reason or s.texts[n]))
        for key, name in islice(lacking, 1):
            self._rows.context.warn(
                f"Samples with no {name!r}, such as {key!r}, are filtered as no_text, because that "
                f"field is encoded. To keep them, use {next(iter(spec.generated_texts))!r} in its "
                f"place, with `fallback_for: {name}`."
            )

    def _assign_shards(self) -> None:
        store, rows, shards, spec = self._store, self._rows, self._shard_of, self._spec
        self._pages = {
            digest_bytes(rows.keys[positions].tobytes()): slice(positions[0], positions[-1] + 1)
            for positions in filter(len, self._in_chunks())
        }
        existing, gone = 0, sharding.RemovedKeys(rows.keys[:0], shards[:0])
        if not is_new(store):
            existing = len(store.shards())
            gone = sharding.keep_earlier_shards(store, rows.keys, self._pages, shards)
        with closing(self._pipeline.images().reader) as images:
            sharding.follow_renames(store, images, self._samples_at, shards, gone)
        troubled = rows.flags & TROUBLED > 0
        suspects = {*gone.shards, *np.unique(shards[troubled | (rows.blank > 0)]).tolist()}
        suspects.discard(sharding.UNASSIGNED)
        if not self._count and not existing:
            source = self._pipeline.locate(spec.source.path)
            problem = f"The source {source} holds no samples. Check `source:`."
            raise PipelineError(" ".join([problem, *self.warnings]))
        before = tables.read_header(store.order, ScanFacts)
        self._default_size = (
            before.facts.shard_size if before else sharding.shard_size_for(spec, self._count)
        )
        if spec.source.parts_are_shards and spec.shard_size is None:
            sharding.fill_by_part(shards, existing, rows.part_starts)
        else:
            sharding.fill_in_order(shards, existing, spec.shard_size or self._default_size)
        order = np.argsort(shards, kind="stable")
        count = max(len(store.shards()), shards.max(initial=-1) + 1)
        ends = shards.searchsorted(np.arange(count + 1, dtype=np.int32), sorter=order)
        self._members = {shard_name(n): order[a:b] for n, (a, b) in enumerate(pairwise(ends))}
        self.shards = list(self._members)
        counts = len(gone) + int(troubled.sum()), int(rows.blank.sum())
        refuse_large_loss(store, spec.limits, *counts, suspects, gone.__contains__, self._samples)

    def _samples(self, shard: str) -> Iterator[Sample]:
        return self._samples_at(self._members[shard])

    def failure_lines(self) -> list[str]:
        return describe_failures(self._samples_at(np.flatnonzero(self._rows.flags & TROUBLED)))

    @property
    def lacked_permission(self) -> bool:
        """Whether a text was unreadable. A new permission can fix that, and changes no stamp."""
        return bool((self._rows.flags & UNREADABLE).any())

    def __len__(self) -> int:
        return self._count

    def version(self, shard: str) -> str:
        return listing_version(self._spec, self._rows.digests[self._members[shard]])

    def table(self, shard: str) -> pa.Table:
        """Return a shard's listing, in the order of its keys."""
        return self._table_at(self._members[shard]).sort_by("key")

    @cached_property
    def _order(self) -> pa.Table:
        pages = ((page, self._shard_of[rows]) for page, rows in self._pages.items())
        return order_table((page, shards[shards >= 0]) for page, shards in pages)

    def order_version(self) -> str:
        runs = (column.combine_chunks().flatten().to_numpy() for column in self._order.columns[1:])
        return digest_of(list(self._pages), [digest_bytes(values.tobytes()) for values in runs])

    def _changed_tables(self) -> Iterator[tuple[Location, pa.Table, Header[Any]]]:
        """Yield the changed listings in order, and the new pages of keys while their chunks are at
        hand."""
        store, rows = self._store, self._rows
        pages = deque(p for p in self._pages if not tables.version_of(page_file(store, p)))

        def pages_before(position: float) -> Iterator[tuple[Location, pa.Table, Header[Any]]]:
            while pages and (own := self._pages[pages[0]]).start <= position:
                positions = own.start + np.flatnonzero(self._shard_of[own] >= 0)
                keys = self._table_at(positions)["key"]
                is_spooled = rows.flags[positions] & UNSETTLED > 0
                keys = keys.take(np.argsort(np.argsort(is_spooled, kind="stable")))
                header = Header("", page := pages.popleft(), tables.NoFacts())
                yield page_file(store, page), pa.table({"key": keys}), header

        for shard, members in self._members.items():
            if tables.version_of(store.listing(shard)) != self.version(shard):
                outline = rows.digests[members], rows.flags[members], rows.blank[members]
                table = self.table(shard)
                yield store.listing(shard), table, listing_header(self._spec, table, *outline)
                yield from pages_before(members.max(initial=-1))
        yield from pages_before(math.inf)

    def source_facts(self) -> SourceFacts:
        """Return the facts about the whole source that exports need.

        A field keeps its earlier extension, so that new samples cause no tar to be rewritten.
        """
        header, extensions = tables.read_header(self._store.order, ScanFacts), {}
        before = header.facts.source if header else SourceFacts()
        source = self._spec.source
        by_name = source.parts_are_shards and not self._pipeline.locate(source.path).is_local
        with closing(self._pipeline.images()) as images:
            for field in self._spec.source.media_fields:
                refs = (sample.images[field] for sample in self._all_samples())
                known = before.extensions.get(field)
                if field in source.video_fields:
                    extensions[field] = known or video_extension(refs)
                else:
                    limits = self._spec.limits
                    extensions[field] = known or tar_extension(
                        refs, images, limits, by_name=by_name
                    )
        return SourceFacts(self._rows.context.features, extensions, self._rows.lists)

    def commit(self) -> None:
        """Store the changed listings, and then the source's order.

        Listings are replaced one by one, in order. No key changes its shard, so the store is
        consistent wherever this is interrupted.
        """
        store, rows = self._store, self._rows

        def encoded(table: tuple[Location, pa.Table, Header[Any]]) -> tuple[Location, bytes]:
            return table[0], tables.encode_table(*table[1:])

        with closing(in_order(encoded, self._changed_tables(), 1, 1)) as changed:
            for path, data in changed:
                store.write(path, data)
        version, source = self.order_version(), self.source_facts()
        are_rows = not self._spec.source.parts_are_shards
        chunks = rows.stored_chunks(self._opened)
        erase_from_parts(store, chunks, self.erased.replaced, are_rows=are_rows)
        facts = ScanFacts(len(self), self.warnings, rows.stored_files(), self._default_size, source)
        before = tables.read_header(store.order, ScanFacts)
        if before is None or (before.version, before.facts) != (version, facts):
            store.upgrade()
            store.supersede(store.order, self._order, Header(version, version, facts))


@contextmanager
def look_at_source(
    pipeline: Pipeline,
    store: Store,
    stop: threading.Event | None = None,
    threads: int | None = None,
    on_part: OnPart | None = None,
) -> Iterator[Scan]:
    """Scan the source, and yield the `Scan` without committing it."""
    store.check()
    _refuse_exports_into_the_source(pipeline)

    def check() -> None:
        if stop is not None and stop.is_set():
            raise ScanCancelledError

    with (
        TemporaryDirectory(dir=store.scratch if store.writable else None) as folder,
        closing(Spool(Path(folder))) as spool,
    ):
        threads = threads or pipeline.spec.compute.threads
        rows = SourceRows(pipeline, store, Path(folder), threads, check, on_part)
        yield Scan(pipeline, store, rows, spool)


@contextmanager
def _look_with_a_head_start(
    pipeline: Pipeline, store: Store, threads: int, build: Callable[[list[str], int], None]
) -> Iterator[Scan]:
    """Scan on another thread, while this thread builds the first shards."""
    stop, early = threading.Event(), HeadStart(pipeline.spec, store, threads)
    with ExitStack() as stack:
        looking = look_at_source(pipeline, store, stop, threads, early.offer)
        scan = in_background(partial(stack.enter_context, looking))
        try:
            while not wait([scan], POLL_SECONDS).done:
                if shards := early.take():
                    build(shards, early.expected_samples)
        finally:
            stop.set()
            wait([scan])
        yield scan.result()


@rare_collections()
def scan_source(
    pipeline: Pipeline,
    store: Store,
    stop: threading.Event | None = None,
    *,
    shared: bool = False,
    threads: int | None = None,
    build_early: Callable[[list[str], int], None] | None = None,
) -> ScanFacts:
    """Scan the source, and store the result.

    With `shared`, if another job finishes a scan while this job waits, that scan is used. During a
    new store's long scan, `build_early` is called with shards and the expected number of samples.
    """
    before = signature.LastScan.of(store) if shared else signature.LastScan()
    store.open()
    with store.lock("scan"), store.cached_listings():
        if pipeline.spec.source.path.startswith(HUB):
            pipeline.hub.pin(pipeline.spec.source.path, store)
        last = signature.LastScan.of(store) if shared else before
        if last.id == before.id or last.pipeline != pipeline.digest:
            seen = signature.source_signature(pipeline)
            if not signature.is_unchanged(pipeline, store, seen):
                threads = threads or pipeline.spec.compute.threads
                with (
                    _look_with_a_head_start(pipeline, store, threads, build_early)
                    if build_early and store.root.is_local and is_new(store)
                    else look_at_source(pipeline, store, stop, threads)
                ) as scan:
                    scan.commit()
                    seen = None if scan.lacked_permission else seen
                signature.remember(pipeline, store, seen, scan.erased.marks)
        return tables.facts_of(store.order, ScanFacts)


def source_has_changed(pipeline: Pipeline, store: Store) -> bool:
    """Return whether the source has changed since the last scan, without storing anything."""
    if signature.is_unchanged(pipeline, store, signature.source_signature(pipeline)):
        return False
    with look_at_source(pipeline, store) as scan:
        return any(scan.version(s) != tables.version_of(store.listing(s)) for s in scan.shards)


def _refuse_exports_into_the_source(pipeline: Pipeline) -> None:
    """Raise if an export writes directly into the source's folder.

    A scan can skip an export's subfolder, but not exported files that lie beside the source's.
    """
    source = pipeline.spec.source
    location = pipeline.locate(source.path)
    if source.kind == "folder" or location.is_file():
        return
    for name, export in pipeline.spec.exports.items():
        if export.folder is not None and pipeline.folder_of(export) == root_of(location):
            raise PipelineError(
                f"The export {name!r} writes into the source's own folder, where the next scan "
                "could take its files for input. Give it a folder of its own."
            )
