"""Defines the asset `<name>/dataset`, which stands for the finished dataset and shows its
totals."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import dagster as dg

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.recording import record_version
from embedding_assets.execution.summary import Summary, summarise
from embedding_assets.orchestration import internals, names, provenance
from embedding_assets.orchestration.metadata import failures_metadata, total_metadata
from embedding_assets.orchestration.planner import Planner
from embedding_assets.orchestration.provenance import CONTENT, key_of
from embedding_assets.orchestration.steps import RunLog, begin, working_on
from embedding_assets.orchestration.wiring import Wiring
from embedding_assets.scan.signature import LastScan
from embedding_assets.stages.base import WHOLE, Stage


def _code_version(graph: Graph) -> str:
    """Return a code version that covers every stage, as Dagster compares only direct parents."""
    return digest_of([provenance.code_version(graph.pipeline, stage) for stage in graph.stages])[
        :12
    ]


def _last_stages(graph: Graph) -> list[Stage]:
    read = {parent for stage in graph.stages for parent in stage.upstream}
    return [stage for stage in graph.stages if stage not in read]


class CompleteDataset:
    """A fully up-to-date dataset, with its totals and the events that Dagster still lacks."""

    def __init__(
        self,
        wiring: Wiring,
        graph: Graph,
        instance: dg.DagsterInstance,
        state: Freshness,
        summary: Summary,
    ) -> None:
        """Wrap a `summary` that has a version. If it lacks some shards, `totals` counts them
        all."""
        assert summary.version is not None
        self._wiring, self._graph, self._instance, self._state = wiring, graph, instance, state
        self.summary, self.version = summary, summary.version
        self._key = names.asset_key(graph.pipeline, "dataset")

    @classmethod
    def found(
        cls,
        wiring: Wiring,
        graph: Graph,
        instance: dg.DagsterInstance,
        scan: LastScan,
        state: Freshness,
    ) -> "CompleteDataset | None":
        """Have the store record a version and return the dataset, or None while anything is
        stale."""
        with graph.cached_listings():
            record_version(graph, state, scan, summary := Summary())
        return cls(wiring, graph, instance, state, summary) if summary.version else None

    def _versions(self, stage: Stage) -> dict[str, str | None]:
        return {p: self._state.version(stage, p) for p in self._graph.partitions(stage)}

    @cached_property
    def _is_recorded(self) -> bool:
        """Whether Dagster has recorded every partition of the last stages.

        If not, another run may be about to record the rest.
        """
        return all(
            self._versions(stage).items()
            <= provenance.recorded_versions(self._instance, self._graph.pipeline, stage).items()
            for stage in _last_stages(self._graph)
        )

    @cached_property
    def totals(self) -> dict[str, Any]:
        graph, counted = self._graph, self.summary
        if counted.shards != len(graph.store.shards()):
            with graph.cached_listings():
                counted = summarise(graph, state=self._state)
        first = counted.tally.counts() | failures_metadata(graph, counted)
        version = {"version": self.version.number, **(self.version.changes or {})}
        return first | total_metadata(counted) | version

    def data_version(self) -> str:
        """Return the version of the exported files or, with no export, of the decisions and
        arrays."""
        graph = self._graph
        stages: list[Stage] = [*graph.exports] or [*graph.encoders.values(), graph.last_filter]
        return digest_of({stage.name: self._versions(stage) for stage in stages})

    def tags(self) -> dict[str, str]:
        return {CONTENT: digest_of(self.version.state, self.version.number, self._is_recorded)}

    def pending_events(self) -> list[dg.AssetMaterialization]:
        """Return the materialization of `dataset`, unless Dagster already has it.

        A repeated event would start a downstream asset that has an eager automation condition.
        """
        last = provenance.latest(self._instance, self._key)
        code = {internals.CODE_VERSION: _code_version(self._graph)}
        known = last is not None and (self.tags() | code).items() <= last.tags.items()
        if not self._is_recorded or (
            known and not provenance.has_failed(self._instance, self._key)
        ):
            return []
        parents = {key: provenance.latest(self._instance, key) for key in _parents(self._graph)}
        tags = (
            internals.provenance_tags(self.data_version(), _code_version(self._graph), parents)
            | self.tags()
        )
        return [dg.AssetMaterialization(self._key, metadata=self.totals, tags=tags)]

    def pending_events_with_refresh(self) -> list[dg.AssetMaterialization]:
        """Return `pending_events`, after events for `source_scan` and `refresh` if those are due.

        This is for a tick or a backfill that has done the work of `refresh`.
        """
        pipeline, instance, pending_events = (
            self._graph.pipeline,
            self._instance,
            self.pending_events(),
        )
        scan, refresh = (names.asset_key(pipeline, name) for name in ("source_scan", "refresh"))
        tags = self._wiring.starter_tags(instance)
        last = provenance.latest(instance, refresh)
        pointers = map(internals.pointer_tag, self._wiring.deps)
        is_behind = last is None or any(last.tags.get(p) != tags[p] for p in pointers)
        if not pending_events and not (is_behind and self._is_recorded):
            return []
        counts = {name: self.totals[name] for name in ("samples", "shards")}
        after_scan = internals.provenance_tags(internals.CONSTANT_VERSION, "1", {scan: None})
        return [
            dg.AssetMaterialization(scan, metadata=counts, tags=tags),
            dg.AssetMaterialization(refresh, metadata=self.totals, tags=after_scan | tags),
            *pending_events,
        ]


def _parents(graph: Graph) -> list[dg.AssetKey]:
    return [names.asset_key(graph.pipeline, "refresh"), *map(key_of, graph.stages)]


def _why_incomplete(graph: Graph, state: Freshness) -> str:
    name, whole = graph.spec.name, names.asset_key(graph.pipeline, "dataset").to_user_string()
    with graph.cached_listings():
        for stage in graph.stages:
            if stale := [p for p in graph.partitions(stage) if not state.version(stage, p)]:
                where = "" if stale == [WHOLE] else f" in {len(stale)} shard(s), from {stale[0]}"
                return (
                    f"{whole} is not finished: {name}/{stage.name} is missing or stale"
                    f"{where}. Materialise {name}/refresh."
                )
        summarise(graph, state=state).refuse_if_nothing_succeeded()
    return f"The source of {name} changed meanwhile. Materialise {name}/refresh."


def dataset_asset(wiring: Wiring, described: Graph) -> dg.AssetsDefinition:
    pipeline = wiring.pipeline

    @dg.asset(
        key=names.asset_key(pipeline, "dataset"),
        deps=_parents(described),
        description="The finished dataset, with its totals. Depend on this: it fails while "
        "anything is stale, and its data version changes only when the exports do.",
        group_name=names.identifier(pipeline),
        kinds={"dagster"},
        code_version=_code_version(described),
        required_resource_keys=wiring.resource_keys,
        output_required=False,
    )
    def dataset(context: dg.AssetExecutionContext) -> Iterator[Any]:
        step = context.op_execution_context
        with working_on(step, pipeline) as graph:
            begin(step)
            if names.asset_key(pipeline, "refresh") not in internals.assets_of_the_run(step):
                Planner(graph, step.instance, RunLog(step)).scan(retry=False)
            scan, state = LastScan.of(graph.store), Freshness(graph.store)
            if whole := CompleteDataset.found(wiring, graph, step.instance, scan, state):
                yield dg.MaterializeResult(
                    metadata=whole.totals,
                    data_version=dg.DataVersion(whole.data_version()),
                    tags=whole.tags(),
                )
            elif provenance.shards_of(step.run) is None:
                raise EmbeddingAssetsError(_why_incomplete(graph, state))
            else:  # `raw_manifest*` selects it too, and a run of some shards is no mistake.
                step.log.warning(f"Skipped, with what follows it. {_why_incomplete(graph, state)}")

    return dataset
