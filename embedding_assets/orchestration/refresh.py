"""The unpartitioned assets that start things: `source_scan` and `refresh`."""

from typing import Any

import dagster as dg
from pydantic import Field

from embedding_assets.execution.graph import Freshness, Graph
from embedding_assets.execution.plan import refuse_if_no_room
from embedding_assets.execution.share import pick_shards
from embedding_assets.execution.summary import Summary, summarise
from embedding_assets.orchestration import names, recovery
from embedding_assets.orchestration.jobs import StageJobs
from embedding_assets.orchestration.planner import Planner
from embedding_assets.orchestration.resources import RESOURCE_KEYS, WORKER
from embedding_assets.orchestration.steps import worker_of, working_on
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.stages.base import WHOLE


class RefreshConfig(dg.Config):
    shards: str | None = Field(None, description="Only these shards, as `3` or `0...9`.")


def _scan(context: dg.OpExecutionContext, planner: Planner) -> dict[str, Any]:
    worker_of(context).begin(context)
    summary = planner.scan()
    for warning in summary.facts["warnings"]:
        context.log.warning("%s", warning)
        worker_of(context).observer.warning(warning)
    return {"samples": summary.facts["samples"], "warnings": len(summary.facts["warnings"])}


def source_scan_asset(pipeline: Pipeline) -> dg.AssetsDefinition:
    # raw_manifest does not depend on it, or any change would mark every shard unsynced.
    @dg.asset(
        key=names.asset_key(pipeline, "source_scan"),
        description="Lists the source, gives each key a shard, and adds a partition for each new "
        "shard. It reads no image and computes nothing.",
        group_name=names.identifier(pipeline),
        kinds={"python"},
        required_resource_keys=RESOURCE_KEYS,
    )
    def source_scan(context: dg.AssetExecutionContext) -> dg.MaterializeResult[None]:
        step = context.op_execution_context
        with working_on(step, pipeline) as graph:
            found = _scan(step, Planner(graph, step.instance))
            return dg.MaterializeResult(metadata=found | {"shards": len(graph.store.shards())})

    return source_scan


def refresh_asset(jobs: StageJobs) -> dg.AssetsDefinition:
    # It must not be in the GPU pool: the runs that it starts wait for that.
    @dg.asset(
        key=names.asset_key(jobs.pipeline, "refresh"),
        description="Start here. Scans the source, then materialises whatever is stale, as one run "
        "for each range of shards.",
        group_name=names.identifier(jobs.pipeline),
        kinds={"dagster"},
        required_resource_keys=RESOURCE_KEYS,
    )
    def refresh(
        context: dg.AssetExecutionContext, config: RefreshConfig
    ) -> dg.MaterializeResult[None]:
        step = context.op_execution_context
        with working_on(step, jobs.pipeline) as graph:
            return dg.MaterializeResult(metadata=_Refresh(step, graph, jobs).run(config.shards))

    return refresh


class _Refresh:
    def __init__(self, context: dg.OpExecutionContext, graph: Graph, jobs: StageJobs) -> None:
        self._context, self._graph, self._jobs = context, graph, jobs
        self._planner, self._worker = Planner(graph, context.instance), worker_of(context)
        self._launched = 0

    def run(self, wanted: str | None) -> dict[str, Any]:
        graph, context = self._graph, self._context
        found = _scan(context, self._planner)
        key = names.asset_key(self._jobs.pipeline, "source_scan")
        context.log_event(dg.AssetMaterialization(key, metadata=found))
        shards = pick_shards(wanted, graph.store.shards())
        graph.check_models()
        state = Freshness(graph)
        stale: list[str] = []
        for number, phase in enumerate(graph.phases()):
            if phase[0].spans_shards and state.inputs(phase[0], WHOLE) is None:
                context.log.info("Steps that span shards wait until every shard is up to date.")
                break
            partitions = [WHOLE] if phase[0].spans_shards else shards
            # Dagster shows every shard as unsynced once the asset before them has changed.
            stale = (
                partitions if stale == [WHOLE] else self._planner.stale(phase, partitions, state)
            )
            if stale:
                refuse_if_no_room(graph, [] if number else stale)
                self._run_phase(number, stale)
                state = Freshness(graph)
        if self._launched:
            self._launch(self._resolved(self._jobs.checks_job()), {})
        summary = summarise(graph, shards, state)
        self._worker.observer.summarised(summary)
        if wanted is None:
            summary.refuse_if_nothing_succeeded()
        return self._metadata(summary)

    def _run_phase(self, number: int, stale: list[str]) -> None:
        ranges = self._planner.ranges(stale)
        if attempts := self._context.run.tags.get(names.AUTOMATIC_TAG):
            ranges, _, given_up = self._planner.select(stale, int(attempts))
            if given_up:
                self._context.log.warning(f"Out of attempts, and left: {', '.join(given_up)}.")
        stages = [stage.name for stage in self._graph.phases()[number]]
        self._worker.observer.planned(stages, sum(map(len, ranges)))
        job = self._resolved(self._jobs.phase_job(number, with_checks=False))
        for partitions in ranges:
            self._context.log.info(f"Starting {job.name} on {partitions[0]} to {partitions[-1]}.")
            self._launch(job, self._planner.tags(partitions))

    def _resolved(self, job: Any) -> dg.JobDefinition:
        shared = {"compute": self._context.resources.compute, WORKER: self._worker}
        return self._jobs.resolved(job, shared)

    def _launch(self, job: dg.JobDefinition, tags: dict[str, str]) -> None:
        context, self._worker.error = self._context, None
        self._launched += 1
        result = job.execute_in_process(
            {"loggers": context.run.run_config.get("loggers", {})},
            context.instance,
            raise_on_error=False,
            tags=tags | recovery.signature() | {"embedding_assets/refresh": context.run_id},
        )
        if not result.success:
            raise self._worker.why_failed(result)

    def _metadata(self, summary: Summary) -> dict[str, Any]:
        counts = {name: summary.counts[name] for name in ("samples", "kept", "filtered", "failed")}
        return counts | {"shards": summary.shards, "runs started": self._launched}
