"""An export's stage: which files there should be, handed to its destination."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from embedding_assets.core.digests import digest_of
from embedding_assets.exports.base import Export, Scope
from embedding_assets.exports.destination import Destination
from embedding_assets.pipeline.spec import Spec
from embedding_assets.stages.base import WHOLE, BuildStats, Product, Stage, Table
from embedding_assets.store import tables
from embedding_assets.store.ledger import LedgerFacts, read_ledger
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import DatasetReader


class ExportStage(Stage):
    def __init__(
        self, name: str, spec: Spec, dataset: DatasetReader, folder_of: Callable[[Export], Location]
    ) -> None:
        export = self.export = spec.exports[name]
        # An `only: kept` encoder can still fail a sample, so every export follows it.
        reads: list[Product] = [
            Table.MANIFEST,
            *spec.read_by([export]),
            *spec.late_columns,
            Table.FILTERED,
        ]
        super().__init__(name, dataset, reads, (), dataset.fields)
        self.spans_shards, self.formats = export.spans_shards, (export.file_format,)
        self.description = f"{export.summary} Only files whose content changed are written again."
        self._folder_of = folder_of

    @cached_property
    def destination(self) -> Destination:
        return Destination(self.export, self._folder_of(self.export), self.store)

    def settings(self) -> object:
        return self.export.code_version, self.export.settings("existing")

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str | None:
        order = tables.version_of(self.store.order) if self.spans_shards else None
        return digest_of(self.settings(), upstream_versions, order)

    def version(self, partition: str, inputs: str) -> str | None:
        return self.destination.version(partition, inputs)

    def build(self, partition: str, inputs: str, stats: BuildStats) -> None:
        destination = self.destination
        # Switching `repack` on or off leaves the other layout's files, which go first.
        for other in destination.partitions() if self.spans_shards else [WHOLE]:
            if other != partition and destination.ledger(other).exists():
                with self.store.lock("retire"):
                    stats.done += destination.retire(other)
        with self.dataset, stats.clock.timing("write"):
            ledger = read_ledger(destination.ledger(partition))
            outputs = self.export.outputs(
                Scope(self.dataset, partition, destination.folder, ledger)
            )
            stats.done += destination.update(partition, outputs, inputs, stats.progress)

    def metadata(self, partition: str) -> dict[str, Any]:
        facts = tables.facts_of(self.destination.ledger(partition), LedgerFacts)
        return {"files": facts.files, "bytes": facts.bytes, "path": self.destination.folder}
