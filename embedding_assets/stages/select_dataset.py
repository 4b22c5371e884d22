"""dataset_selection: the decisions that need every shard, stored as a table for each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa

from embedding_assets.core.digests import digest_of
from embedding_assets.filters.base import Decider
from embedding_assets.stages.base import WHOLE, BuildStats, Stage, header_of
from embedding_assets.stages.select import outcome_counts
from embedding_assets.store import tables
from embedding_assets.store.decisions import decisions_table, tally
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import KeptSample, ShardView
from embedding_assets.store.tables import Header

_CODE_VERSION = 1


class DatasetSelectStage(Stage):
    formats = ("parquet",)
    spans_shards = True
    description = (
        "One row for each sample, as in `selection`, after the filters that compare samples across "
        "shards. Only shards whose decisions changed are exported again."
    )

    def settings(self) -> object:
        return _CODE_VERSION, [entry.settings() for entry in self.spec.dataset_filters]

    def table(self, shard: str) -> Location:
        return self.store.dataset_selection(shard)

    def part_version(self, shard: str) -> str | None:
        header = tables.read_header(self.table(shard))
        return header.version if header else None

    def version(self, partition: str, inputs: str) -> str | None:
        header = tables.read_header(self.table(WHOLE))
        if header is None or header.inputs != inputs:
            return None
        parts = [self.part_version(shard) for shard in self.store.shards()]
        return header.version if header.version == digest_of(parts) else None

    def _judged(self, deciders: Sequence[Decider]) -> Iterator[ShardView]:
        """Each shard, read afresh, with `deciders` applied to its `selected`."""
        for shard in self.store.shards():
            with closing(ShardView(self.store, shard, self.workspace.read_image)) as view:
                for decision in view.selected.values():
                    for decide in deciders:
                        if decision.status == "kept":
                            decide(decision)
                yield view

    def build(self, partition: str, inputs: str, work: BuildStats) -> None:
        deciders: list[Decider] = []
        shards = len(self.store.shards())

        def kept_so_far() -> Iterator[KeptSample]:
            for done, view in enumerate(self._judged(deciders), start=1):
                for key, decision in view.selected.items():
                    if decision.status == "kept":
                        yield KeptSample(view, view.samples[key], decision)
                work.progress(
                    len(deciders) * shards + done, len(self.spec.dataset_filters) * shards
                )

        with work.clock.timing("read"):
            for entry in self.spec.dataset_filters:
                deciders.append(entry.fit(kept_so_far()))
        versions = []
        with work.clock.timing("write"):
            for view in self._judged(deciders):
                decisions = list(view.selected.values())
                selection = header_of(self.store.selection(view.shard))
                version = digest_of(selection.version, decisions)
                facts = tally(decisions) | {"usable": selection.facts["usable"]}
                if self.part_version(view.shard) != version:
                    header = Header(selection.version, version, facts)
                    self.store.write_table(
                        self.table(view.shard), decisions_table(decisions), header
                    )
                versions.append(version)
                work.done += len(decisions)
            table = pa.table({"shard": self.store.shards(), "version": versions})
            self.store.write_table(self.table(WHOLE), table, Header(inputs, digest_of(versions)))

    def facts(self, partition: str) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        for shard in self.store.shards():
            counts.update(outcome_counts(header_of(self.table(shard)).facts))
        return {**counts, "path": self.table(WHOLE).parent}
