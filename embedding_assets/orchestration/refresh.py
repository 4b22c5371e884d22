"""The unpartitioned assets that start things: `source_scan` and `refresh`."""

from typing import Any

import dagster as dg
from pydantic import Field

from embedding_assets.execution.graph import Graph
from embedding_assets.execution.scheduler import Step
from embedding_assets.execution.share import EVERYTHING, Share
from embedding_assets.orchestration import names, recovery
from embedding_assets.orchestration.jobs import StageJobs
from embedding_assets.orchestration.metadata import model_metadata
from embedding_assets.orchestration.planner import Planner
from embedding_assets.orchestration.provenance import key_of
from embedding_assets.orchestration.resources import RESOURCE_KEYS, WORKER
from embedding_assets.orchestration.steps import LoggingObserver, worker_of, working_on
from embedding_assets.pipeline.pipeline import Pipeline


class RefreshConfig(dg.Config):
    shards: str | None = Field(None, description="Only these shards, as `3` or `0...9`.")
    retry_failed: bool = Field(False, description="Try every download that failed again.")


def _scan(context: dg.OpExecutionContext, planner: Planner, *, retry: bool) -> dict[str, Any]:
    worker_of(context).begin(context)
    facts = planner.scan(again=not worker_of(context).scanned, retry=retry)
    return {"samples": facts.samples, "warnings": len(facts.warnings)}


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
            found = _scan(step, Planner(graph, step.instance, LoggingObserver(step)), retry=False)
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
            refreshing = _Refresh(step, graph, jobs, Share(config.shards))
            return dg.MaterializeResult(metadata=refreshing.run(config.retry_failed))

    return refresh


class _Refresh:
    def __init__(
        self, context: dg.OpExecutionContext, graph: Graph, jobs: StageJobs, share: Share
    ) -> None:
        self._context, self._jobs, self._worker = context, jobs, worker_of(context)
        self._planner = Planner(graph, context.instance, LoggingObserver(context), share)
        self._graph, self._launched = graph, 0
        self._tags = {names.REFRESH_TAG: context.run_id}
        self._tags |= {names.FOLLOWED_TAG: "true"} if share == EVERYTHING else {}

    def run(self, retry_failed: bool) -> dict[str, Any]:
        if retry_failed:
            self._planner.scheduler.retry_failed()
        found = _scan(self._context, self._planner, retry=True)
        key = names.asset_key(self._jobs.pipeline, "source_scan")
        self._context.log_event(dg.AssetMaterialization(key, metadata=found))
        summary = self._planner.scheduler.run(self._build)
        if self._launched:
            self._launch(self._resolved(self._jobs.checks_job()), {})
        totals = {
            **summary.tally.counts(),
            "shards": summary.shards,
            "runs started": self._launched,
        }
        if summary.version is not None:
            totals |= {"version": summary.version.number, **(summary.changes() or {})}
        return totals | model_metadata(self._worker.model_time)

    def _build(self, step: Step) -> None:
        ranges = self._planner.ranges(step.partitions)
        if attempts := self._context.run.tags.get(names.AUTOMATIC_TAG):
            ranges, _, given_up = self._planner.select(step.partitions, int(attempts))
            if given_up:
                self._context.log.warning(f"Out of attempts, and left: {', '.join(given_up)}.")
        job = self._resolved(self._jobs.phase_job(step.phase, with_checks=False))
        is_part = len(step.stages) < len(self._jobs.graph.phases()[step.phase])
        keys = [key_of(stage) for stage in step.stages] if is_part else None
        engine, failure = self._worker.engine(self._graph), None
        engine.expect([partition for partitions in ranges for partition in partitions])
        for partitions in ranges:
            self._context.log.info(f"Starting {job.name} on {partitions[0]} to {partitions[-1]}.")
            try:
                self._launch(job, self._planner.tags(partitions), keys)
            except Exception as error:
                if self._worker.error is None:  # It was interrupted, or Dagster itself failed.
                    raise
                failure = failure or error
                if engine.has_given_up:
                    break
        if failure is not None:
            raise failure

    def _resolved(self, job: Any) -> dg.JobDefinition:
        shared = {"compute": self._context.resources.compute, WORKER: self._worker}
        return self._jobs.resolved(job, shared)

    def _launch(
        self, job: dg.JobDefinition, tags: dict[str, str], keys: list[dg.AssetKey] | None = None
    ) -> None:
        context, self._worker.error = self._context, None
        self._launched += 1
        result = job.execute_in_process(
            {"loggers": context.run.run_config.get("loggers", {})},
            context.instance,
            raise_on_error=False,
            asset_selection=keys,
            tags=tags | recovery.signature() | self._tags,
        )
        if not result.success:
            raise self._worker.why_failed(result)
