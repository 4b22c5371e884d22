"""The scan: list the source, give each key a shard, and store a listing for each shard."""

import posixpath
import threading
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import accumulate, count, groupby, islice, repeat
from operator import attrgetter

import numpy as np
import pyarrow as pa

from embedding_assets.core.digests import digest_bytes, digest_of
from embedding_assets.core.errors import (
    PipelineError,
    SampleError,
    reason_code,
)
from embedding_assets.core.memory import rare_collections
from embedding_assets.core.options import HUB
from embedding_assets.core.sample import Sample
from embedding_assets.core.threads import in_order
from embedding_assets.download.content import check_hashes
from embedding_assets.exports.base import Export
from embedding_assets.exports.per_sample import PerSampleExport
from embedding_assets.pipeline.named_columns import check_named_columns
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.scan import sharding, signature
from embedding_assets.scan.erased import ErasedSamples, erase_from_parts
from embedding_assets.scan.losses import refuse_a_great_loss, trouble_lines, trouble_of
from embedding_assets.scan.source_facts import tar_extension
from embedding_assets.scan.spool import Spool
from embedding_assets.sources.base import Found, ScanContext, blocks, printable
from embedding_assets.sources.listing import root_of
from embedding_assets.store import tables
from embedding_assets.store.erasure import erased_mark
from embedding_assets.store.samples import ScanFacts, ShardFacts, SourceFacts, samples_table
from embedding_assets.store.store import Store, shard_name
from embedding_assets.store.tables import Header


class ScanCancelledError(Exception):
    """The scan was told to stop, and has changed nothing."""


class Scan:
    """The source as it is now. Nothing is stored until `commit`."""

    def __init__(
        self,
        pipeline: Pipeline,
        store: Store,
        spool: Spool,
        stop: threading.Event | None,
        threads: int,
    ) -> None:
        self._pipeline, self._store, self._spool = pipeline, store, spool
        spec = self._spec = pipeline.spec
        self._context = ScanContext(
            pipeline.locate,
            spec.limits,
            pipeline.own_folders(),
            self._store,
            spec.path_columns,
            threads,
            spec.download is not None,
            wants_split=spec.splits is not None and spec.splits.column == "split",
        )
        self.warnings = self._context.warnings
        self._positions: dict[str, int] = {}
        self._troubled: dict[int, str] = {}
        """The reason's code for each sample that cannot be used."""
        self._blank = array("i")
        """A sample's position, once for each of its text fields that is empty."""
        self._claims: dict[str, dict[str, str]] = {name: {} for name in spec.exports}
        self._claiming = {
            n: e for n, e in spec.exports.items() if type(e).claim is not Export.claim
        }
        self._repeats, self._image_fields = 0, spec.source.image_fields

        earlier = sharding.earlier_shards(self._store)
        assigned, part_starts, part = array("i"), [], ""
        self._lists: set[str] = set()
        self._folders: dict[str, set[str]] = {name: set() for name in self._claiming}
        """For each export, the folders that the claimed paths lead through."""
        self.erased = ErasedSamples(store, pipeline.images())
        found = spec.source.samples(self._context)
        for block in blocks(map(self.erased.applied, found) if self.erased.marks else found):
            if stop is not None and stop.is_set():
                raise ScanCancelledError
            for name, same_part in groupby(block, attrgetter("part")):
                if keys := self._take_all(list(same_part)):
                    part_starts += [len(assigned)] * (name != part)
                    part = name
                    assigned.extend(map(earlier.pop, keys, repeat(sharding.UNASSIGNED)))
        self._finish_reading()
        self._assign_shards(np.array(assigned, np.int32), earlier, part_starts)

    def _take_all(self, block: list[Found]) -> list[str]:
        """Returns the keys of those that are samples of their own."""
        samples, start = [found.sample for found in block], len(self._spool)
        positions = dict(zip([sample.key for sample in samples], count(start), strict=False))
        if len(positions) < len(block) or not self._positions.keys().isdisjoint(positions):
            return [next(reversed(self._positions)) for found in block if self._take(found)]
        self._positions |= positions
        for position, sample in enumerate(samples, start):
            plain = sample.status == "kept" and not sample.images and all(sample.texts.values())
            if self._claiming or not plain:
                self._admit(sample, position)
        self._spool.extend(samples, [found.origin for found in block])
        return list(positions)

    def _take(self, found: Found) -> bool:
        """Returns whether it is a sample of its own, and not a repeat of an earlier key."""
        position = len(self._spool)
        if found.sample.key in self._positions:
            found = self._without_a_failed_rival(found)
        if found.sample.key in self._positions and self._spec.source.on_duplicate == "merge":
            self._part_from_another_image(found.sample)
        sample = found.sample
        if (first := self._positions.setdefault(sample.key, position)) != position:
            self._take_repeat(found, first)
            return False
        self._admit(sample, position)
        self._spool.extend([sample], [found.origin])
        return True

    def _admit(self, sample: Sample, position: int) -> None:
        if sample.status == "kept":
            self._claim_paths(sample)
        if len(sample.images) > len(self._image_fields):
            self._lists.update(name.partition("#")[0] for name in sample.images if "#" in name)
        if trouble := trouble_of(sample):
            self._troubled[position] = reason_code(trouble)
        for texts in sample.texts.values():
            if not texts:
                self._blank.append(position)

    def _without_a_failed_rival(self, found: Found) -> Found:
        """Of two rows with one key, a failed row gives way, and is known by its origin instead."""
        first = self._positions[found.sample.key]
        if found.sample.status != "failed":
            if first not in self._troubled or self._spool.sample(first).status != "failed":
                return found
            rival = Found(self._spool.sample(first), self._spool.origin(first), found.part)
            del self._troubled[first]
            self._admit(found.sample, first)
            self._spool.replace(first, found.sample, found.origin)
            found = rival
        found.sample.key = printable(found.origin)
        return found

    def _part_from_another_image(self, sample: Sample) -> None:
        """Only rows with one image are merged. Another image gets a key of its own."""
        first = self._spool.sample(self._positions[sample.key])
        for name, ref in sample.images.items():
            ours, other = ref.digest or ref.path, first.images.get(name)
            theirs = other and (other.digest or other.path)
            if ours and theirs and ours != theirs:
                sample.key = f"{sample.key}/{ours}"
                return
            if ours and not theirs and not erased_mark(first):
                first.images[name] = ref
                self._spool.replace(
                    position := self._positions[sample.key], first, self._spool.origin(position)
                )
                self._troubled.pop(position, None)

    def _take_repeat(self, found: Found, first: int) -> None:
        policy = self._spec.source.on_duplicate
        if policy == "refuse":
            raise PipelineError(
                f"The key {found.sample.key!r} is a duplicate, at {self._spool.origin(first)} "
                f"and at {found.origin}. Choose a `source.key` that is unique, or set "
                "`source.on_duplicate: first` to keep the first, or `merge` to make the texts "
                "candidates of one sample."
            )
        self._repeats += 1
        if policy == "merge":
            sample = self._spool.sample(first)
            for field, texts in found.sample.texts.items():
                known = set(sample.texts[field])
                sample.texts[field] += [text for text in texts if text not in known]
            if sample.status == "kept":
                self._claim_paths(sample)
            self._spool.replace(first, sample, self._spool.origin(first))

    def _claim_paths(self, sample: Sample) -> None:
        for name, export in self._claiming.items():
            try:
                if claim := export.claim(sample):
                    self._claim_folders(name, claim)
            except SampleError as error:
                sample.reject("failed", str(error))
                return
            if claim and (other := self._claims[name].setdefault(claim, sample.key)) != sample.key:
                raise PipelineError(
                    f"The samples {other!r} and {sample.key!r} would share the files named "
                    f"{claim!r} in the export {name!r}. Rename or remove one of them, or change "
                    "the export's path."
                )

    def _claim_folders(self, export: str, path: str) -> None:
        """Fail a sample whose file would be another's folder, or the other way round."""
        if not isinstance(self._claiming[export], PerSampleExport):
            return
        folders = list(accumulate(path.split("/")[:-1], posixpath.join))
        if path in self._folders[export] or any(f in self._claims[export] for f in folders):
            raise SampleError("bad_path", f"{path!r} would make one name both a file and a folder")
        self._folders[export].update(folders)

    def _finish_reading(self) -> None:
        spec = self._spec
        if self._repeats and spec.source.on_duplicate == "first":
            self._context.warn(f"{self._repeats} row(s) repeat an earlier key and were left out.")
        for name, export in spec.exports.items():
            for warning in export.review(self._claims.pop(name)):
                self._context.warn(warning)
        if spec.download and spec.download.hash_column:
            check_hashes(spec.download.hash_column, map(self._spool.sample, range(len(self))))
        if spec.generated_texts:
            self._warn_of_unused_captioners()
        check_named_columns(spec, map(self._spool.sample, range(len(self))), self._context.warn)

    def _warn_of_unused_captioners(self) -> None:
        spec = self._spec
        needed = [name for name in spec.needed_texts if name in spec.source.text_columns]
        blank = map(self._spool.sample, self._blank if needed else ())
        lacking = ((s.key, n) for s in blank for n in needed if not (s.reason or s.texts[n]))
        for key, name in islice(lacking, 1):
            self._context.warn(
                f"Samples with no {name!r}, such as {key!r}, are filtered as no_text, because that "
                f"field is encoded. To keep them, use {next(iter(spec.generated_texts))!r} in its "
                f"place, with `fallback_for: {name}`."
            )

    def _assign_shards(
        self, shards: np.ndarray, gone: dict[str, int], part_starts: list[int]
    ) -> None:
        existing = len(self._store.shards())
        with closing(self._pipeline.images().reader) as images:
            for key in sharding.follow_renames(self._store, images, self._spool, shards, gone):
                del gone[key]
        self._refuse_a_great_loss(shards, gone)
        if not len(shards) and not existing:
            source = self._pipeline.locate(self._spec.source.path)
            problem = f"The source {source} holds no samples. Check `source:`."
            raise PipelineError(" ".join([problem, *self.warnings]))
        before = tables.read_header(self._store.order, ScanFacts)
        self._default_size = (
            before.facts.shard_size if before else sharding.shard_size_for(self._spec, len(shards))
        )
        if part_starts and self._spec.shard_size is None:
            sharding.fill_by_part(shards, existing, part_starts)
        else:
            sharding.fill_in_order(shards, existing, self._spec.shard_size or self._default_size)
        self._shard_of = shards
        counts = np.bincount(shards, minlength=existing)
        members = np.split(np.argsort(shards, kind="stable"), counts.cumsum()[:-1])
        self._members = {shard_name(number): found for number, found in enumerate(members)}
        self.shards = list(self._members)

    def _refuse_a_great_loss(self, shards: np.ndarray, gone: dict[str, int]) -> None:
        def now(key: str) -> Sample | None:
            return self._spool.sample(self._positions[key]) if key in self._positions else None

        suspects = {*gone.values(), *shards[[*self._troubled, *self._blank]].tolist()}
        counts = len(gone) + len(self._troubled), len(self._blank)
        suspects.discard(sharding.UNASSIGNED)
        refuse_a_great_loss(self._store, self._spec.limits, *counts, suspects, gone, now)

    def troubles(self) -> list[str]:
        return trouble_lines(map(self._spool.sample, self._troubled))

    @property
    def lacked_permission(self) -> bool:
        """That can change while every stamp stays the same."""
        return "text_unreadable" in self._troubled.values()

    def __len__(self) -> int:
        return len(self._spool)

    def version(self, shard: str) -> str:
        """Follows a shard's samples with their stamps and locations, but not their order."""
        digests = np.frombuffer(self._spool.digests, np.uint64)[self._members[shard]]
        return digest_of(self._spec.source.code_version, digest_bytes(np.sort(digests).tobytes()))

    def samples(self, shard: str) -> list[Sample]:
        """In the order of their keys."""
        return sorted(self._spool.samples(self._members[shard].tolist()), key=attrgetter("key"))

    def table(self, shard: str) -> pa.Table:
        return samples_table(self.samples(shard))

    def order_version(self) -> str:
        keys = iter(self._positions)
        digests = [digest_of(block) for block in iter(lambda: list(islice(keys, 1 << 16)), [])]
        return digest_of(digests, digest_bytes(self._shard_of.tobytes()))

    def _changed_listings(self) -> Iterator[tuple[str, pa.Table, Header[ShardFacts]]]:
        troubled = Counter(self._shard_of[list(self._troubled)].tolist())
        for shard in self.shards:
            if tables.version_of(self._store.listing(shard)) != (version := self.version(shard)):
                samples = self.samples(shard)
                size = sum([ref.size for s in samples if s.images for ref in s.images.values()])
                blank = [texts for sample in samples for texts in sample.texts.values()].count([])
                facts = ShardFacts(len(samples), len(samples) - troubled[int(shard)], size, blank)
                yield shard, samples_table(samples), Header(version, version, facts)

    def source_facts(self) -> SourceFacts:
        """A field keeps its extension, so that new samples make no tar be written again."""
        header, extensions = tables.read_header(self._store.order, ScanFacts), {}
        before = header.facts.source if header else SourceFacts()
        with closing(self._pipeline.images()) as images:
            for field in self._image_fields:
                refs = (self._spool.sample(n).images[field] for n in range(len(self)))
                known = before.extensions.get(field)
                extensions[field] = known or tar_extension(refs, images, self._spec.limits)
        return SourceFacts(self._context.features, extensions, sorted(self._lists))

    def commit(self) -> None:
        """Listings are replaced one by one, in order. No key moves, so any prefix is consistent."""
        store = self._store

        def encoded(listing: tuple[str, pa.Table, Header[ShardFacts]]) -> tuple[str, bytes]:
            return listing[0], tables.encode_table(*listing[1:])

        with closing(in_order(encoded, self._changed_listings(), 1, 1)) as listings:
            for shard, data in listings:
                store.write(store.listing(shard), data)
        version = self.order_version()
        before, parts = tables.read_header(store.order, ScanFacts), self._context.parts_used
        erase_from_parts(store, parts, self.erased.replaced)
        source = self.source_facts()
        summary = ScanFacts(len(self), self.warnings, parts, self._default_size, source)
        if before is None or (before.version, before.facts) != (version, summary):
            keys = pa.array(iter(self._positions), pa.large_string(), size=len(self))
            shards = pa.array(self.shards, pa.string()).take(self._shard_of)
            table = pa.table({"key": keys, "shard": shards})
            store.supersede(store.order, table, Header(version, version, summary))


@contextmanager
def look_at_source(
    pipeline: Pipeline,
    store: Store,
    stop: threading.Event | None = None,
    threads: int | None = None,
) -> Iterator[Scan]:
    store.check()
    _refuse_exports_into_the_source(pipeline)
    with closing(Spool(store.scratch if store.writable else None)) as spool:
        yield Scan(pipeline, store, spool, stop, threads or pipeline.spec.compute.threads)


@rare_collections()
def scan_source(
    pipeline: Pipeline,
    store: Store,
    stop: threading.Event | None = None,
    *,
    shared: bool = False,
    threads: int | None = None,
) -> ScanFacts:
    """Scan and store the result.

    With `shared`, a scan that another job finishes while this one waits is taken as its own.
    """
    before = signature.LastScan.of(store) if shared else signature.LastScan()
    store.open()
    with store.lock("scan"), store.survey():
        if pipeline.spec.source.path.startswith(HUB):
            pipeline.hub.pin(pipeline.spec.source.path, store)
        last = signature.LastScan.of(store) if shared else before
        if last.id == before.id or last.pipeline != pipeline.digest:
            seen = signature.source_signature(pipeline)
            if not signature.is_unchanged(pipeline, store, seen):
                with look_at_source(pipeline, store, stop, threads) as scan:
                    scan.commit()
                    seen = None if scan.lacked_permission else seen
                signature.remember(pipeline, store, seen, scan.erased.marks)
        return tables.facts_of(store.order, ScanFacts)


def source_has_changed(pipeline: Pipeline, store: Store) -> bool:
    """Since the last scan. It stores nothing."""
    if signature.is_unchanged(pipeline, store, signature.source_signature(pipeline)):
        return False
    with look_at_source(pipeline, store) as scan:
        return any(scan.version(s) != tables.version_of(store.listing(s)) for s in scan.shards)


def _refuse_exports_into_the_source(pipeline: Pipeline) -> None:
    """In a folder below the source an export is passed over; beside its files it could not be."""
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
