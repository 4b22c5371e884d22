"""An export's stage: which files there should be, handed to its destination."""

from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

from embedding_assets.core.digests import digest_of
from embedding_assets.exports.base import Scope
from embedding_assets.exports.destination import Destination
from embedding_assets.pipeline.pipeline import Workspace
from embedding_assets.stages.base import WHOLE, BuildStats, Stage, header_of
from embedding_assets.store import tables
from embedding_assets.store.ledger import read_ledger


class ExportStage(Stage):
    def __init__(self, workspace: Workspace, name: str, upstream: Sequence[Stage]) -> None:
        super().__init__(workspace, name, upstream)
        self.export = self.spec.exports[name]
        self.spans_shards = self.export.spans_shards
        self.formats = (self.export.file_format,)

    @property
    def description(self) -> str:
        return f"{self.export.summary} Only files whose content changed are written again."

    @cached_property
    def destination(self) -> Destination:
        return Destination(self.export, self.workspace.pipeline.folder_of(self.export), self.store)

    def settings(self) -> object:
        return self.export.code_version, self.export.settings("existing")

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str | None:
        order = tables.read_header(self.store.order) if self.spans_shards else None
        return digest_of(self.settings(), upstream_versions, order and order.version)

    def version(self, partition: str, inputs: str) -> str | None:
        header = self.destination.fresh(partition, inputs)
        return header.version if header else None

    def build(self, partition: str, inputs: str, work: BuildStats) -> None:
        destination = self.destination
        # Switching `repack` on or off leaves the other layout's files, which go first.
        for other in destination.partitions() if self.spans_shards else [WHOLE]:
            if other != partition and destination.ledger(other).exists():
                with self.store.lock("retire"):
                    work.done += destination.retire(other)
        with closing(self.workspace.view()) as dataset, work.clock.timing("write"):
            scope = Scope(
                dataset, partition, destination.folder, read_ledger(destination.ledger(partition))
            )
            work.done += destination.update(
                partition, self.export.outputs(scope), inputs, work.progress
            )

    def facts(self, partition: str) -> dict[str, Any]:
        return {
            **header_of(self.destination.ledger(partition)).facts,
            "path": self.destination.folder,
        }
