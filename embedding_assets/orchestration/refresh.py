"""The unpartitioned assets that start things: `source_scan` and `refresh`."""

from contextlib import ExitStack
from typing import Any

import dagster as dg
from pydantic import Field

from embedding_assets.execution.graph import Graph
from embedding_assets.execution.scheduler import Step
from embedding_assets.execution.share import EVERYTHING, Share
from embedding_assets.orchestration import internals, names, recovery
from embedding_assets.orchestration.assets import materializations
from embedding_assets.orchestration.checks import evaluations
from embedding_assets.orchestration.dataset import Whole
from embedding_assets.orchestration.jobs import StageJobs
from embedding_assets.orchestration.metadata import model_metadata, total_metadata
from embedding_assets.orchestration.planner import Planner
from embedding_assets.orchestration.provenance import Recorder, key_of
from embedding_assets.orchestration.resources import WORKER
from embedding_assets.orchestration.steps import (
    LoggingObserver,
    begin,
    compute_of,
    holding_the_gpu,
    worker_of,
    working_on,
)
from embedding_assets.orchestration.wiring import Wiring

# With any other, each scan would show every shard as unsynced.
_VERSION = dg.DataVersion(internals.CONSTANT_VERSION)


class RefreshConfig(dg.Config):
    shards: str | None = Field(None, description="Only these shards, as `3` or `0...9`.")
    retry_failed: bool = Field(False, description="Try every download that failed again.")


def _scan(context: dg.OpExecutionContext, planner: Planner, *, retry: bool) -> dict[str, Any]:
    begin(context)
    facts = planner.scan(again=not worker_of(context).scanned, retry=retry)
    return {"samples": facts.samples, "warnings": len(facts.warnings)}


def source_scan_asset(wiring: Wiring) -> dg.AssetsDefinition:
    pipeline = wiring.pipeline

    @dg.asset(
        key=names.asset_key(pipeline, "source_scan"),
        deps=wiring.deps,
        description="Lists the source, gives each key a shard, and adds a partition for each new "
        "shard. It reads no image and computes nothing.",
        group_name=names.identifier(pipeline),
        kinds={"python"},
        required_resource_keys=wiring.resource_keys,
    )
    def source_scan(context: dg.AssetExecutionContext) -> dg.MaterializeResult[None]:
        step = context.op_execution_context
        with working_on(step, pipeline) as graph:
            found = _scan(step, Planner(graph, step.instance, LoggingObserver(step)), retry=False)
            found["shards"] = len(graph.store.shards())
            return dg.MaterializeResult(metadata=found, data_version=_VERSION)

    return source_scan


def refresh_asset(jobs: StageJobs) -> dg.AssetsDefinition:
    # It is in no pool, as it takes a slot only once it has work for a model.
    @dg.asset(
        key=names.asset_key(jobs.pipeline, "refresh"),
        deps=[names.asset_key(jobs.pipeline, "source_scan"), *jobs.wiring.deps],
        description="Start here. Scans the source, then materialises whatever is stale, as one run "
        "for each range of shards.",
        group_name=names.identifier(jobs.pipeline),
        kinds={"dagster"},
        required_resource_keys=jobs.wiring.resource_keys,
    )
    def refresh(
        context: dg.AssetExecutionContext, config: RefreshConfig
    ) -> dg.MaterializeResult[None]:
        step = context.op_execution_context
        with working_on(step, jobs.pipeline) as graph:
            totals = _Refresh(step, graph, jobs, Share(config.shards)).run(config.retry_failed)
            return dg.MaterializeResult(metadata=totals, data_version=_VERSION)

    return refresh


class _Refresh:
    def __init__(
        self, context: dg.OpExecutionContext, graph: Graph, jobs: StageJobs, share: Share
    ) -> None:
        self._context, self._jobs, self._worker = context, jobs, worker_of(context)
        self._planner = Planner(graph, context.instance, LoggingObserver(context), share)
        self._graph, self._launched, self._has_built = graph, 0, False
        self._gpu, self._holds_gpu = ExitStack(), False
        self._may_launch = not internals.checks_run_health(context.instance)
        # With the backfill's tag, it counts these shards as done, and does not record them again.
        passed_on = names.RELOAD_TAG, internals.BACKFILL
        self._tags = {tag: context.run.tags[tag] for tag in passed_on if tag in context.run.tags}
        self._tags |= {names.REFRESH_TAG: context.run_id}
        self._tags |= {names.FOLLOWED_TAG: "true"} if share == EVERYTHING else {}

    def run(self, retry_failed: bool) -> dict[str, Any]:
        context, wiring, scheduler = self._context, self._jobs.wiring, self._planner.scheduler
        if retry_failed:
            scheduler.retry_failed()
        selected, tags = internals.assets_of_the_run(context), wiring.starter_tags(context.instance)
        found = _scan(context, self._planner, retry=True)
        if (key := names.asset_key(wiring.pipeline, "source_scan")) not in selected:
            context.log_event(dg.AssetMaterialization(key, metadata=found, tags=tags))
        with self._gpu:
            summary = scheduler.run(self._build)
        if self._has_built:
            self._check()
        totals = total_metadata(summary)
        if summary.version is not None:
            whole = Whole(wiring, self._graph, context.instance, scheduler.freshness, summary)
            if names.dataset_key(wiring.pipeline) not in selected:
                for event in whole.news():
                    context.log_event(event)
            totals = whole.totals | (summary.changes() or {})
        return totals | {"runs started": self._launched} | model_metadata(self._worker.model_time)

    def _build(self, step: Step) -> None:
        """The slot is this run's: the stream and its models last from one range to the next."""
        self._has_built = True
        if not self._holds_gpu and any(stage.uses_model for stage in step.stages):
            self._gpu.enter_context(holding_the_gpu(self._context, self._graph))
            self._holds_gpu = True
        self._launch_ranges(step) if self._may_launch else self._build_here(step)
        if self._graph.compute.engine != "ray":  # Its actors go on to the next phase.
            self._gpu.close()
            self._holds_gpu = False

    def _build_here(self, step: Step) -> None:
        """A step's own events would show only when it ends."""
        instance = self._context.instance
        recorder = Recorder(instance, self._jobs.pipeline, self._tags)
        self._worker.engine(self._graph).expect(step.partitions)
        work = self._graph, step.stages, step.partitions
        for event in materializations(self._context, *work, recorder):
            instance.report_runless_asset_event(event)

    def _check(self) -> None:
        if self._may_launch:
            self._launch(self._resolved(self._jobs.checks_job()), {})
        else:
            for evaluation in evaluations(self._graph):
                self._context.instance.report_runless_asset_event(evaluation)

    def _launch_ranges(self, step: Step) -> None:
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
        shared = {self._jobs.wiring.compute_key: compute_of(self._context), WORKER: self._worker}
        pooled = internals.pools_limit_runs(self._context.instance)
        return self._jobs.resolved(job, shared, pooled=pooled)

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
