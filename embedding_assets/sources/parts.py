"""What a scan found in one file of a source, kept so that an unchanged file is not read again."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyarrow as pa

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.sample import Sample
from embedding_assets.sources.base import ScanContext, Source, printable
from embedding_assets.store import tables
from embedding_assets.store.samples import ScanFacts, samples_of, samples_table
from embedding_assets.store.tables import Header

_MOST_SAMPLES = 2_000_000
"""A part is made in memory, so a larger file is not remembered."""
_BLOCK = 4096


class PartCache:
    """Valid for as long as the file's stamp and the source's options stay."""

    def __init__(self, source: Source, scan: ScanContext, name: str, stamp: str) -> None:
        options = source.settings("path", "on_duplicate"), source.orders(), scan.limits.settings()
        extra = [scan.path_columns] if scan.path_columns and source.images_are_files else []
        downloads = ["downloads"] if scan.downloads else []
        self._inputs = digest_of(source.code_version, options, stamp, *extra, *downloads)
        self._store, self.name = scan.store, f"{digest_of(name)}.parquet"
        self._blocks: list[pa.Table] | None = [] if scan.store and scan.store.writable else None
        self._count = 0

    def seems_valid(self) -> bool:
        store = self._store
        return bool(store and tables.version_of(store.parts / self.name, self._inputs))

    def read(self) -> tuple[pa.Table, list[str]] | None:
        """Its samples and warnings."""
        with suppress(DamagedFileError):
            if self._store is not None:
                table, header = tables.read_table(self._store.parts / self.name, ScanFacts)
                if header.inputs == self._inputs and self._store.erased.covers(header.facts.erased):
                    return table, header.facts.warnings
        return None

    def add(self, samples: Sequence[Sample], origins: Sequence[str] | None = None) -> None:
        self._count += len(samples)
        is_packed = any(ref.is_packed for sample in samples for ref in sample.images.values())
        if self._blocks is None or self._count > _MOST_SAMPLES or is_packed:
            self._blocks = None
            return
        table = samples_table(samples)
        if origins is not None:
            table = table.append_column("origin", pa.array(map(printable, origins), pa.string()))
        self._blocks.append(table)

    def commit(self, warnings: Sequence[str]) -> None:
        if self._blocks is not None and self._store is not None:
            table = (
                pa.concat_tables(self._blocks, promote_options="default")
                if self._blocks
                else samples_table([])
            )
            facts = ScanFacts(self._count, list(map(printable, warnings)))
            header = Header(self._inputs, self._inputs, facts)
            self._store.write_table(self._store.parts / self.name, table, header)
        self._blocks = None


def with_origins(table: pa.Table) -> Iterator[tuple[Sample, str]]:
    for start in range(0, len(table), _BLOCK):
        block = table.slice(start, _BLOCK)
        yield from zip(samples_of(block), block["origin"].to_pylist(), strict=True)
