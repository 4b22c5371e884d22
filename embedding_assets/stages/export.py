"""The stage of an export: works out which files there should be, and has them written."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from embedding_assets.core.digests import digest_of
from embedding_assets.exports import destination_type, other_kinds_at
from embedding_assets.exports.base import Export, Origin, Scope
from embedding_assets.exports.destination import Destination
from embedding_assets.legacy.ledgers import upgraded_entry
from embedding_assets.pipeline.spec import Spec
from embedding_assets.stages.base import WHOLE, BuildStats, Product, Stage, Table
from embedding_assets.stages.shard import Shard
from embedding_assets.store import tables
from embedding_assets.store.ledger import Entry, LedgerFacts, pages_of, read_ledger
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import DatasetReader
from embedding_assets.store.samples import ScanFacts, SourceFacts


class ExportStage(Stage):
    """Writes one export's files through its `Destination`, which skips the unchanged ones."""

    def __init__(
        self,
        name: str,
        spec: Spec,
        dataset: DatasetReader,
        folder_of: Callable[[Export], Location],
        filter_commits: Callable[[], dict[str, str]],
    ) -> None:
        export = self.export = spec.exports[name]
        # An `only: kept` encoder can still fail a sample, so every export follows it.
        reads: list[Product] = [
            Table.MANIFEST,
            *(spec.columns if export.describes_pipeline else spec.read_by([export])),
            *spec.late_columns,
            Table.FILTERED,
        ]
        super().__init__(name, dataset, reads, (), dataset.fields)
        self.spans_shards, self.formats = export.spans_shards, (export.file_format,)
        self.description = f"{export.summary} Only files whose content changed are written again."
        self._spec, self._folder_of, self._filter_commits = spec, folder_of, filter_commits
        self._memo: dict[str, Any] = {}

    @cached_property
    def destination(self) -> Destination:
        kind = destination_type(self.export)
        return kind(self.export, self._folder_of(self.export), self.store, upgraded_entry)

    def settings(self) -> object:
        splits = self._spec.splits if self.export.follows_splits else None
        own = self.export.code_version, self.export.settings("existing")
        return own if splits is None else (*own, splits.settings())

    def _origin(self) -> Origin:
        commits = self._filter_commits() if self.export.describes_pipeline else {}
        return self._spec.origin(commits, self.source)

    @cached_property
    def source(self) -> SourceFacts:
        """The facts about the source from the last scan. A newer scan overwrites this value."""
        header = tables.read_header(self.store.order, ScanFacts)
        return header.facts.source if header else SourceFacts()

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str | None:
        order = tables.version_of(self.store.order) if self.spans_shards else None
        return digest_of(self.settings(), upstream_versions, order, *self._other_inputs(partition))

    def _other_inputs(self, partition: str) -> list[object]:
        others: list[object] = [*self._spec.orders(), *self.export.orders(), self.source]
        others += self.export.outside_inputs()
        if (spec := self._spec).span_fields or spec.source.optional:
            others += list(map(spec.cut_from, spec.span_fields)), spec.optional_fields
        if self.export.folder is None:  # It follows the images, wherever they go.
            others.append(tables.version_of(self.store.listing(partition)))
        if self.export.describes_pipeline:
            origin = self._origin()
            others += origin.name, list(origin.models.items()), origin.filters
        return others

    def ledger(self, partition: str) -> dict[str, Entry]:
        return read_ledger(self.destination.ledger(partition))

    def version(self, partition: str, inputs: str) -> str | None:
        pages = pages_of(self.ledger(partition)) if self.export.is_packed else []
        is_whole = all(self.store.page(page).exists() for page in pages)
        return self.destination.version(partition, inputs) if is_whole else None

    def _replaced(self) -> list[Destination]:
        """Return the destinations of other export kinds at this path that the pipeline no longer
        has."""
        current = {export.identity for export in self._spec.exports.values()}
        return [
            Destination(other, self._folder_of(other), self.store, upgraded_entry)
            for other in other_kinds_at(self.export)
            if other.identity not in current
        ]

    def would_remove_samples(self, partition: str) -> bool:
        """Whether a build in which no sample is kept would remove any that were exported."""
        own = self.destination
        if own.ledger(partition).exists():
            return any(entry.samples for entry in read_ledger(own.ledger(partition)).values())
        whole = own.partitions() if self.spans_shards else own.ledger(WHOLE).exists()
        return bool(whole) or any(earlier.partitions() for earlier in self._replaced())

    def build(self, shard: Shard, inputs: str, stats: BuildStats) -> None:
        destination, partition = self.destination, shard.name
        # Switching `repack` on or off leaves the other layout's files, which go first.
        for other in destination.partitions() if self.spans_shards else [WHOLE]:
            if other != partition and destination.ledger(other).exists():
                with self.store.lock("retire"):
                    stats.done += destination.retire(other)
        if not destination.has_ledgers():
            with self.store.lock("retire"):
                stats.done += sum(earlier.remove() for earlier in self._replaced())
        with self.dataset, stats.clock.timing("write"):
            if not self.spans_shards:
                self.dataset.hold(shard.open(self.dataset))
            own = self.spans_shards and digest_of(self.settings(), self._other_inputs(partition))
            by_shard = {name: digest_of(own, read) for name, read in stats.by_shard.items()}
            about = self._origin(), self.export.split, self._memo, stats.check, by_shard
            outputs = self.export.outputs(
                Scope(self.dataset, partition, destination.folder, self.ledger(partition), *about)
            )
            stats.done += destination.update(partition, outputs, inputs, stats.progress, stats.warn)
        destination.add_to_index(partition)

    def metadata(self, partition: str) -> dict[str, Any]:
        facts = tables.facts_of(self.destination.ledger(partition), LedgerFacts)
        return {"files": facts.files, "bytes": facts.bytes, "path": self.destination.folder}
