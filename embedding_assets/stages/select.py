"""selection: every sample ends kept, filtered or failed, with a reason."""

from collections.abc import Sequence
from typing import Any

from embedding_assets.core.digests import digest_of, several
from embedding_assets.filters.base import Filter, FilterContext
from embedding_assets.filters.prompts import Prompts
from embedding_assets.pipeline.spec import Spec
from embedding_assets.stages.base import BuildStats, Product, Stage, Table
from embedding_assets.stages.gates import apply_gates
from embedding_assets.store import tables
from embedding_assets.store.decisions import Decision, SelectionFacts, Tally, decisions_table
from embedding_assets.store.reader import DatasetReader, ShardReader
from embedding_assets.store.tables import Header


class SelectStage(Stage):
    code_version = 1
    formats = ("parquet",)
    description = (
        "One row for each sample of the shard: kept, filtered or failed, with the reason, its "
        "scores and the captions that survive. It reads stored arrays and runs no image model."
    )

    def __init__(self, spec: Spec, dataset: DatasetReader, context: FilterContext) -> None:
        self._spec, self._context = spec, context
        self.filters: list[Filter] = [*spec.gates, *spec.sample_filters]
        # A prompt may have to be encoded, which is for the process that has the models.
        self.builds_apart = not any(isinstance(entry, Prompts) for entry in self.filters)
        self._columns = [name for name in spec.columns if name not in spec.late_columns]
        reads: list[Product] = [Table.MANIFEST, Table.PREPROCESSED, *self._columns]
        writes = [Table.SELECTION, *[Table.FILTERED] * (not spec.dataset_filters)]
        super().__init__("selection", dataset, reads, writes, dataset.fields)

    def _later_steps(self) -> dict[str, Any]:
        """What readers must add to a selection before it is final."""
        late = list(map(str, self._spec.late_columns))
        return {"dataset_filters": bool(self._spec.dataset_filters), "late_columns": late}

    def settings(self) -> object:
        return (
            self.code_version,
            [entry.fingerprint() for entry in self.filters],
            self._later_steps(),
        )

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str:
        outside = [entry.outside_inputs(self._context) for entry in self.filters]
        return digest_of(self.settings(), outside, upstream_versions)

    def version(self, partition: str, inputs: str) -> str | None:
        return tables.version_of(self.store.selection(partition), inputs)

    def tally(self, shard: str) -> Tally:
        return tables.facts_of(self.store.selection(shard), Tally)

    def build(self, partition: str, inputs: str, stats: BuildStats) -> None:
        with self.dataset.open(partition) as shard, stats.clock.timing("read"):
            decisions = self._usable(shard)
            usable = sum(decision.status == "kept" for decision in decisions.values())
            apply_gates(self._spec.gates, shard, decisions)
            for entry in self._spec.sample_filters:
                decide = entry.decider(shard, self._context)
                for decision in decisions.values():
                    if decision.status == "kept":
                        decide(decision)
        rows, stats.done = list(decisions.values()), len(decisions)
        manifest = tables.version_of(self.store.manifest(partition))
        facts = SelectionFacts.of(rows, usable=usable, manifest=manifest, **self._later_steps())
        orders = several(entry.label for entry in self.filters)
        with stats.clock.timing("write"):
            header = Header(inputs, digest_of(rows, *orders), facts)
            self.store.supersede(self.store.selection(partition), decisions_table(rows), header)

    def _usable(self, shard: ShardReader) -> dict[str, Decision]:
        """The decisions before any filter. A sample that failed has its earliest reason."""
        failures: dict[str, str] = {}
        for field in self._spec.source.image_fields:
            failures = shard.failures(shard.headers(field), field) | failures
        for column in self._columns:
            failures = shard.failures(shard.column(column), column.field) | failures
        needed = {name.field for name, e in self._spec.columns.items() if e.skips_empty_text}
        decisions = {}
        for key, sample in shard.samples.items():
            decision = decisions[key] = Decision.of(sample)
            for reason in (*(ref.problem for ref in sample.images.values()), failures.get(key)):
                if reason:
                    decision.reject("failed", reason)
            if any(not sample.texts[field] for field in needed):
                decision.reject("filtered", "no_text")
        return decisions

    def metadata(self, partition: str) -> dict[str, Any]:
        path = self.store.selection(partition)
        return {**self.tally(partition).by_outcome(), "bytes": path.size(), "path": path}
