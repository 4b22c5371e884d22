"""Gives the present state of the source, from the last scan if no file has changed since."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.scan import signature
from embedding_assets.scan.losses import describe_failures
from embedding_assets.scan.scan import Scan, look_at_source
from embedding_assets.store import tables
from embedding_assets.store.samples import ListingFacts, ScanFacts, SourceFacts, samples_of
from embedding_assets.store.store import Store


class StoredScan:
    """The last scan, read back from the store. It has the same query methods as a `Scan`."""

    def __init__(self, store: Store) -> None:
        self._store, self._order = store, tables.header_of(store.order, ScanFacts)
        self.shards, self.warnings = store.shards(), self._order.facts.warnings

    def __len__(self) -> int:
        return self._order.facts.samples

    def failure_lines(self) -> list[str]:
        facts = {s: tables.facts_of(self._store.listing(s), ListingFacts) for s in self.shards}
        troubled = (self.table(s) for s in self.shards if facts[s].good < facts[s].samples)
        return describe_failures(sample for table in troubled for sample in samples_of(table))

    def version(self, shard: str) -> str | None:
        return tables.version_of(self._store.listing(shard))

    def table(self, shard: str) -> pa.Table:
        return tables.read_table(self._store.listing(shard), ListingFacts)[0]

    def source_facts(self) -> SourceFacts:
        return self._order.facts.source

    def order_version(self) -> str:
        return self._order.version


@contextmanager
def present_scan(pipeline: Pipeline, store: Store) -> Iterator[Scan | StoredScan]:
    """Yield the stored scan if the source is unchanged, or else a new one. Nothing is stored."""
    store.check()
    if signature.is_unchanged(pipeline, store, signature.source_signature(pipeline)):
        yield StoredScan(store)
    else:
        with look_at_source(pipeline, store) as scan:
            yield scan
