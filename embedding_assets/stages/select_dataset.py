"""dataset_selection: the decisions that need every shard, stored as a table for each."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from embedding_assets.core.digests import digest_of, several
from embedding_assets.filters.base import DatasetFilter, Decider
from embedding_assets.pipeline.spec import Spec
from embedding_assets.stages.base import WHOLE, BuildStats, Product, Stage, Table
from embedding_assets.stages.exclusion_match import Exclusion, first_match
from embedding_assets.stages.exclusions import Exclusions
from embedding_assets.stages.shard import Shard
from embedding_assets.store import tables
from embedding_assets.store.decisions import Tally, decisions_table
from embedding_assets.store.reader import DatasetReader, KeptSample, ShardReader
from embedding_assets.store.tables import Header


class _Facts(msgspec.Struct):
    remembered: str = ""
    """Of the excluded keys. A build adds to that, so it cannot be among the inputs."""


class DatasetSelectStage(Stage):
    code_version = 1
    formats = ("parquet",)
    spans_shards = True
    description = (
        "One row for each sample, as in `selection`, after the filters that compare samples across "
        "shards. Only shards whose decisions changed are exported again."
    )

    def __init__(self, spec: Spec, dataset: DatasetReader, exclusions: Exclusions) -> None:
        self._filters, self._exclusions = spec.dataset_filters, exclusions
        self.uses_model = any(entry.column for entry in spec.exclusions)
        reads: list[Product] = [
            Table.MANIFEST,
            Table.PREPROCESSED,
            *spec.read_by(self._filters),
            Table.SELECTION,
        ]
        super().__init__("dataset_selection", dataset, reads, [Table.FILTERED], dataset.fields)

    def settings(self) -> object:
        return self.code_version, [entry.fingerprint() for entry in self._filters]

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str:
        lists = (listed.digest for listed in self._exclusions.lists())
        return digest_of(self.settings(), upstream_versions, *lists)

    def part_version(self, shard: str) -> str | None:
        return tables.version_of(self.store.dataset_selection(shard))

    def version(self, partition: str, inputs: str) -> str | None:
        header = tables.read_header(self.store.dataset_selection(WHOLE), _Facts)
        if header is None or header.inputs != inputs or header.facts != self._facts():
            return None
        parts = [self.part_version(shard) for shard in self.store.shards()]
        return header.version if header.version == digest_of(parts) else None

    def _facts(self) -> _Facts:
        return _Facts(self._exclusions.memory_digest())

    def tally(self, shard: str) -> Tally:
        return tables.facts_of(self.store.dataset_selection(shard), Tally)

    def _decided(
        self, exclusions: Sequence[Exclusion], deciders: Sequence[Decider]
    ) -> Iterator[ShardReader]:
        """Each shard, read afresh, with `exclusions` and `deciders` applied to its `selected`."""
        for name in self.store.shards():
            with self.dataset.open(name) as shard:
                for key, decision in shard.selected.items():
                    if exclusions and (match := first_match(exclusions, shard.samples[key])):
                        match.apply(shard.samples[key], decision)
                    for decide in deciders:
                        if decision.status == "kept":
                            decide(decision)
                yield shard

    def build(self, whole: Shard, inputs: str, stats: BuildStats) -> None:
        deciders: list[Decider] = []
        store, shards, versions = self.store, self.store.shards(), []
        exclusions = self._exclusions.find(stats) if self._exclusions.entries else []
        fitted = [entry for entry in self._filters if isinstance(entry, DatasetFilter)]

        def kept_so_far() -> Iterator[KeptSample]:
            for done, shard in enumerate(self._decided(exclusions, deciders), start=1):
                for key, decision in shard.selected.items():
                    if decision.status == "kept":
                        yield KeptSample(shard, shard.samples[key], decision)
                stats.progress(len(deciders) * len(shards) + done, len(fitted) * len(shards))

        with stats.clock.timing("read"):
            for entry in fitted:
                deciders.append(entry.fit(kept_so_far()))
        orders = several(entry.label for entry in self._filters)
        with stats.clock.timing("write"):
            for shard in self._decided(exclusions, deciders):
                decisions, path = list(shard.selected.values()), store.dataset_selection(shard.name)
                selection = tables.header_of(store.selection(shard.name), Tally)
                versions.append(version := digest_of(selection.version, decisions, *orders))
                if self.part_version(shard.name) != version:
                    facts = Tally.of(decisions, usable=selection.facts.usable)
                    header = Header(selection.version, version, facts)
                    store.supersede(path, decisions_table(decisions), header)
                stats.done += len(decisions)
            table = pa.table({"shard": shards, "version": versions})
            overall = Header(inputs, digest_of(versions), self._facts())
            store.write_table(store.dataset_selection(WHOLE), table, overall)

    def metadata(self, partition: str) -> dict[str, Any]:
        total = Tally()
        for shard in self.store.shards():
            total.add(self.tally(shard))
        return {**total.by_outcome(), "path": self.store.dataset_selection(WHOLE).parent}
