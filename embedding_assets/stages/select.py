"""selection: every sample ends kept, filtered or failed, with a reason."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from embedding_assets.core.digests import digest_of
from embedding_assets.core.sample import Sample
from embedding_assets.filters.base import Filter
from embedding_assets.stages.base import BuildStats, Stage, header_of, version_of
from embedding_assets.stages.gates import apply_gates
from embedding_assets.stages.queries import Queries
from embedding_assets.store.columns import Column
from embedding_assets.store.decisions import Decision, decisions_table, tally
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import HEADERS, ShardView
from embedding_assets.store.tables import Header

_CODE_VERSION = 1


class SelectStage(Stage):
    formats = ("parquet",)
    description = (
        "One row for each sample of the shard: kept, filtered or failed, with the reason, its "
        "scores and the captions that survive. It reads stored arrays and runs no image model."
    )

    @property
    def filters(self) -> Sequence[Filter]:
        return [*self.spec.gates, *self.spec.sample_filters]

    def _later_steps(self) -> dict[str, Any]:
        """What readers must add to a selection before it is final."""
        late = [name for name, encoder in self.spec.columns.items() if encoder.only == "kept"]
        return {"dataset_filters": bool(self.spec.dataset_filters), "late_columns": late}

    def settings(self) -> object:
        return _CODE_VERSION, [entry.settings() for entry in self.filters], self._later_steps()

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str:
        outside = [entry.outside_inputs(self.workspace.pipeline.base) for entry in self.filters]
        return digest_of(self.settings(), outside, upstream_versions)

    def table(self, shard: str) -> Location:
        return self.store.selection(shard)

    def version(self, partition: str, inputs: str) -> str | None:
        return version_of(self.table(partition), inputs)

    def build(self, partition: str, inputs: str, work: BuildStats) -> None:
        spec = self.spec
        early = {name: encoder for name, encoder in spec.columns.items() if encoder.only == "all"}
        needed = {name.partition("/")[2] for name, e in spec.columns.items() if e.skips_empty_text}
        with closing(self.workspace.view()) as dataset, work.clock.timing("read"):
            view = dataset.shard(partition)
            failures, samples = self._failures(view, list(early)), view.samples.values()
            decisions = [_decide(sample, failures.get(sample.key), needed) for sample in samples]
            usable = sum(decision.status == "kept" for decision in decisions)
            home = self.store.preprocessed / HEADERS
            headers = {field: Column.current(home / field) for field in spec.source.image_fields}
            apply_gates(spec.gates, zip(samples, decisions, strict=True), partition, headers)
            for entry in spec.sample_filters:
                decide = entry.decider(view, Queries(self.workspace))
                for decision in decisions:
                    if decision.status == "kept":
                        decide(decision)
        work.done = len(decisions)
        facts = tally(decisions) | self._later_steps()
        facts |= {"usable": usable, "manifest": header_of(self.store.manifest(partition)).version}
        header = Header(inputs, digest_of(decisions), facts)
        with work.clock.timing("write"):
            self.store.write_table(self.table(partition), decisions_table(decisions), header)

    def _failures(self, view: ShardView, columns: list[str]) -> dict[str, str]:
        """For each sample that failed in a column, the earliest reason."""
        failures: dict[str, str] = {}
        for field in self.spec.source.image_fields:
            failures = view.failures(f"{HEADERS}/{field}", preprocessed=True) | failures
        for column in columns:
            failures = view.failures(column) | failures
        return failures

    def facts(self, partition: str) -> dict[str, Any]:
        path = self.table(partition)
        return {**outcome_counts(header_of(path).facts), "bytes": path.size(), "path": path}


def outcome_counts(facts: dict[str, Any]) -> dict[str, int]:
    counts = {name: facts[name] for name in ("samples", "kept", "filtered", "failed")}
    return counts | {f"{r['status']}: {code}": r["count"] for code, r in facts["reasons"].items()}


def _decide(sample: Sample, failure: str | None, needed_texts: set[str]) -> Decision:
    decision = Decision.of(sample)
    for reason in (*(ref.problem for ref in sample.images.values()), failure):
        if reason:
            decision.reject("failed", reason)
    if any(not sample.texts[field] for field in needed_texts):
        decision.reject("filtered", "no_text")
    return decision
