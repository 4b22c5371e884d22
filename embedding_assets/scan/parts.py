"""Reads one part of a source, such as a file, and caches it for as long as it is unchanged.

A part's samples are kept in chunks of bounded size. Its outline has a few numbers for each sample,
which are all that a scan needs of a part that has not changed.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from embedding_assets.core.digests import digest_bytes, digest_of
from embedding_assets.core.errors import (
    DamagedFileError,
    EmbeddingAssetsError,
    SampleError,
    reason_code,
)
from embedding_assets.core.hashes import hashes_of, joined
from embedding_assets.core.sample import Array, Sample
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.scan.losses import failure_of_sample
from embedding_assets.scan.spool import sample_digests
from embedding_assets.sources.base import ScanContext, blocks, printable
from embedding_assets.sources.made_up_keys import TO_MAKE
from embedding_assets.store import tables
from embedding_assets.store.erasure import Erased
from embedding_assets.store.samples import ScanFacts, samples_of, samples_table
from embedding_assets.store.store import Store
from embedding_assets.store.tables import Header

TROUBLED, UNSETTLED, UNREADABLE = 1, 2, 4
"""A sample's flags. TROUBLED: the sample cannot be used. UNSETTLED: its key or path depends on
other samples. UNREADABLE: a new permission may change it while every stamp stays the same."""
ROW = np.dtype([("key", "u8"), ("digest", "u8"), ("flags", "u1"), ("blank", "u1")])
"""One row of an outline: the hash of the sample's key, the hash of the whole sample, its flags, and
the number of its empty text fields."""
_CHUNK_ROWS, _CHUNK_BYTES = 1 << 16, 64 << 20


class PartFacts(msgspec.Struct):
    """The summary of one part of the source, in the header of its outline."""

    chunks: list[tuple[int, str]] = []
    """For each chunk, the number of its samples and their digest."""
    warnings: list[str] = []
    claims: str = ""
    """The digest of the exports that were asked for their paths."""
    lists: set[str] = set()
    """The image fields in which a sample has several images."""
    is_kept: bool = False
    """Whether the store caches this part."""


class Outline(NamedTuple):
    """A part's summary, and a `ROW` of numbers for each of its samples."""

    rows: Array
    facts: PartFacts


def outline_rows(samples: Sequence[Sample]) -> Array:
    rows = np.zeros(len(samples), ROW)
    rows["key"] = hashes_of([sample.key for sample in samples])
    rows["digest"] = sample_digests(samples)
    for position, sample in enumerate(samples):
        if (sample.images or sample.reason) and (trouble := failure_of_sample(sample)):
            lacks_permission = reason_code(trouble) == "text_unreadable"
            rows["flags"][position] = TROUBLED | UNREADABLE * lacks_permission
        if not all(sample.texts.values()):
            rows["blank"][position] = min(list(sample.texts.values()).count([]), 255)
    return rows


def scan_context(pipeline: Pipeline, store: Store) -> ScanContext:
    spec = pipeline.spec
    return ScanContext(
        pipeline.locate,
        spec.limits,
        pipeline.own_folders(),
        store,
        spec.path_columns,
        downloads=spec.download is not None,
        wants_split=spec.splits is not None and spec.splits.column == "split",
    )


class PartReader:
    """Reads the parts of a source into chunks of samples, and an outline for each part.

    Chunks go into the store if they may be used again, and otherwise into `scratch`.
    """

    def __init__(self, pipeline: Pipeline, store: Store, scratch: Path) -> None:
        spec, self._store, self._scratch = pipeline.spec, store, scratch
        source, self.context = spec.source, scan_context(pipeline, store)
        self.parts = {part.name: part for part in source.parts(self.context)}
        self.work = sum(part.work for part in self.parts.values())
        self._claiming = [export for export in spec.exports.values() if export.claims_paths]
        self._claims = digest_of(
            [export.settings() for export in self._claiming],
            self._claiming and spec.splits and spec.splits.settings(),
        )
        self._decoded: set[str] = set()
        self._options = digest_of(
            source.code_version,
            source.settings("path", "on_duplicate"),
            source.orders(),
            spec.limits.settings(),
            source.images_are_files and spec.path_columns,
            self.context.downloads,
        )

    def file_name(self, name: str, chunk: int | None = None) -> str:
        """Return the name under which the store keeps a chunk, or else the part's outline."""
        return f"{digest_of(printable(name), chunk)}.parquet"

    def _inputs(self, name: str) -> str:
        return digest_of(self._options, self.parts[name].stamp)

    def known(self, name: str) -> Outline | None:
        """Return the part's outline, if that needs no reading of the source."""
        part = self.parts[name]
        with suppress(DamagedFileError):
            path = self._store.parts / self.file_name(name)
            table, header = tables.read_table(path, PartFacts) if part.stamp else (None, None)
            if table is None or header is None or header.inputs != self._inputs(name):
                return None
            facts, numbers = header.facts, range(len(header.facts.chunks))
            chunks = (self.stored_chunk(name, number, facts) for number in numbers)
            if part.is_as_listed and not all(map(part.is_as_listed, chunks)):
                return None
            rows = np.empty(len(table), ROW)
            for column in table.column_names:
                rows[column] = table[column].to_numpy()
            if facts.claims != self._claims:
                chunks = (self.stored_chunk(name, number, facts) for number in numbers)
                flags = joined((self._unsettled(samples_of(chunk)) for chunk in chunks), np.uint8)
                rows["flags"] = rows["flags"] & ~np.uint8(UNSETTLED) | flags
                self._keep(name, Outline(rows, facts))
            return Outline(rows, facts)
        return None

    def read(self, name: str, check: Callable[[], None] = lambda: None) -> Outline:
        """Read the part from the source. `check` raises once the scan is to stop."""
        part, facts = self.parts[name], PartFacts()
        facts.is_kept = bool(part.stamp) and self._store.writable
        rows, pending, size = list[Array](), list[pa.Table](), 0

        def end_chunk() -> None:
            digests = joined((block["digest"] for block in rows[-len(pending) :]), np.uint64)
            facts.chunks.append((len(digests), digest_bytes(digests.tobytes())))
            self._write_chunk(name, facts, pa.concat_tables(pending, promote_options="default"))
            pending.clear()

        for block in blocks(part.read(replace(self.context, warnings=facts.warnings))):
            check()
            samples = [found.sample for found in block]
            rows.append(outline_rows(samples))
            rows[-1]["flags"] |= self._unsettled(samples)
            images = [pair for sample in samples if sample.images for pair in sample.images.items()]
            facts.lists.update(field.partition("#")[0] for field, _ in images if "#" in field)
            # `gc` may move the images that the store holds, so their places are not kept.
            facts.is_kept &= not any(ref.is_packed for _, ref in images)
            origins = pa.array([printable(found.origin) for found in block], pa.string())
            pending.append(samples_table(samples).append_column("origin", origins))
            size += pending[-1].nbytes
            if size >= _CHUNK_BYTES or sum(map(len, pending)) >= _CHUNK_ROWS:
                size = 0
                end_chunk()
        if pending:
            end_chunk()
        self._keep(name, outline := Outline(np.concatenate([np.empty(0, ROW), *rows]), facts))
        return outline

    def read_for_another(self, name: str) -> tuple[Outline, list[str]]:
        """Read a part for the parent process. Also return the warnings that belong to no part."""
        return self.read(name), self.context.warnings

    def _unsettled(self, samples: Sequence[Sample]) -> Array:
        def claims_a_path(sample: Sample) -> bool:
            try:
                return sample.status == "kept" and any(e.claim(sample) for e in self._claiming)
            except SampleError:
                return True

        found = [s.key == TO_MAKE or bool(self._claiming and claims_a_path(s)) for s in samples]
        return np.array(found, np.uint8) * np.uint8(UNSETTLED)

    def _keep(self, name: str, outline: Outline) -> None:
        rows, facts = outline
        facts.claims = self._claims
        if facts.is_kept and self._store.writable:
            table = pa.table({column: rows[column].copy() for column in ROW.names or ()})
            header = Header(self._inputs(name), digest_of(facts.chunks), facts)
            self._store.write_table(self._store.parts / self.file_name(name), table, header)

    def _write_chunk(self, name: str, facts: PartFacts, table: pa.Table) -> None:
        file, (count, digest) = self.file_name(name, len(facts.chunks) - 1), facts.chunks[-1]
        if facts.is_kept:
            header = Header(self._inputs(name), digest, ScanFacts(count))
            self._store.write_table(self._store.parts / file, table, header)
        else:
            self._park(file, table)

    def _park(self, file: str, table: pa.Table) -> None:
        (self._scratch / file).unlink(missing_ok=True)  # It may be mapped.
        with pa.ipc.new_file(str(self._scratch / file), table.schema) as writer:
            writer.write_table(table)

    def stored_chunk(self, name: str, number: int, facts: PartFacts) -> pa.Table:
        path = self._store.parts / self.file_name(name, number)
        table, header = tables.read_table(path, ScanFacts)
        is_current = (header.inputs, header.version) == (
            self._inputs(name),
            facts.chunks[number][1],
        )
        if not is_current or not self._store.erased.covers(header.facts.erased):
            raise DamagedFileError(path)
        return table

    def chunk(self, name: str, number: int, facts: PartFacts) -> pa.Table:
        """Return a chunk's samples.

        A chunk that is asked for a second time is then mapped from the scratch folder, so that
        taking a few rows from each of many chunks stays cheap.
        """
        parked = self._scratch / (file := self.file_name(name, number))
        if parked.exists():
            return pa.ipc.open_file(pa.memory_map(str(parked))).read_all()
        try:
            table = self.stored_chunk(name, number, facts)
        except DamagedFileError:
            if self.read(name).facts.chunks != facts.chunks:
                raise EmbeddingAssetsError(f"{name} changed during the scan. Run again.") from None
            return self.chunk(name, number, facts)
        if file in self._decoded:
            self._park(file, table)
        self._decoded.add(file)
        return table


def reader_in_a_child(
    pipeline: Pipeline, job: Path | None, scratch: Path, erased: list[str]
) -> PartReader:
    """Make the `PartReader` of a child process.

    `job` is the scratch folder of the parent's store, if that store is open for writing.
    """
    store = pipeline.store()
    store.erased = Erased(partial(set, erased))
    if job is not None:
        store.join(job)
    return PartReader(pipeline, store, scratch)
