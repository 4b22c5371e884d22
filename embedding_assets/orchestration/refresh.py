"""Defines `source_scan` and `refresh`, the unpartitioned assets from which a pipeline starts."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import dagster as dg
from pydantic import Field

from embedding_assets.compute.child_process import ChildProcess
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.scheduler import PhaseWork
from embedding_assets.execution.share import EVERYTHING, Share
from embedding_assets.orchestration import internals, names
from embedding_assets.orchestration.assets import build_partitions
from embedding_assets.orchestration.checks import evaluations
from embedding_assets.orchestration.dataset import CompleteDataset
from embedding_assets.orchestration.metadata import model_metadata, total_metadata
from embedding_assets.orchestration.planner import Planner
from embedding_assets.orchestration.provenance import Recorder
from embedding_assets.orchestration.steps import (
    RunLog,
    begin,
    holding_the_gpu,
    worker_of,
    working_on,
)
from embedding_assets.orchestration.wiring import Wiring

# With any other, each scan would show every shard as unsynced.
_VERSION = dg.DataVersion(internals.CONSTANT_VERSION)
_MOST_EVENTS = 60
"""With more events than this, a separate process records them. Dagster takes about 20 ms for each,
and would hold the GIL of the process that hands out the model servers."""


class RefreshConfig(dg.Config):
    """The run configuration of the `refresh` asset."""

    shards: str | None = Field(None, description="Only these shards, as `3` or `0...9`.")
    retry_failed: bool = Field(False, description="Try failed downloads and encoder errors again.")


def _scan(
    context: dg.OpExecutionContext,
    planner: Planner,
    build: Callable[[PhaseWork], None] | None = None,
) -> dict[str, Any]:
    """Scan the source, and return the metadata of `source_scan`.

    A caller that gives `build` goes on to build what is stale.
    """
    begin(context)
    facts = planner.scan(again=not worker_of(context).scanned, retry=bool(build), build=build)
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
            found = _scan(step, Planner(graph, step.instance, RunLog(step)))
            found["shards"] = len(graph.store.shards())
            return dg.MaterializeResult(metadata=found, data_version=_VERSION)

    return source_scan


def refresh_asset(wiring: Wiring) -> dg.AssetsDefinition:
    # It is in no pool, as it takes a slot only once it has work for a model.
    @dg.asset(
        key=names.asset_key(wiring.pipeline, "refresh"),
        deps=[names.asset_key(wiring.pipeline, "source_scan"), *wiring.deps],
        description="Start here. Scans the source, then materialises whatever is stale.",
        group_name=names.identifier(wiring.pipeline),
        kinds={"dagster"},
        required_resource_keys=wiring.resource_keys,
    )
    def refresh(
        context: dg.AssetExecutionContext, config: RefreshConfig
    ) -> dg.MaterializeResult[None]:
        step = context.op_execution_context
        with working_on(step, wiring.pipeline) as graph:
            totals = _Refresh(step, graph, wiring, Share(config.shards)).run(config.retry_failed)
            return dg.MaterializeResult(metadata=totals, data_version=_VERSION)

    return refresh


class _Refresh:
    """Builds the stale shards itself, and records each as an event of its own run."""

    def __init__(
        self, context: dg.OpExecutionContext, graph: Graph, wiring: Wiring, share: Share
    ) -> None:
        self._context, self._wiring, self._worker = context, wiring, worker_of(context)
        self._planner = Planner(graph, context.instance, RunLog(context), share)
        self._graph, self._has_built, self._takes_all = graph, False, share == EVERYTHING
        self._gpu, self._holds_gpu, self._began_early = ExitStack(), False, False

    def run(self, retry_failed: bool) -> dict[str, Any]:
        context, wiring, scheduler = self._context, self._wiring, self._planner.scheduler
        self._graph.expect_new_models()
        if retry_failed:
            scheduler.retry_failed()
        selected, tags = internals.assets_of_the_run(context), wiring.starter_tags(context.instance)
        with self._gpu:
            found = _scan(context, self._planner, self._build_early)
            if (key := names.asset_key(wiring.pipeline, "source_scan")) not in selected:
                context.log_event(dg.AssetMaterialization(key, metadata=found, tags=tags))
            summary = scheduler.run(self._build)
        for evaluation in evaluations(self._graph) if self._has_built else ():
            context.instance.report_runless_asset_event(evaluation)
        totals = total_metadata(summary)
        if summary.version is not None:
            whole = CompleteDataset(
                wiring, self._graph, context.instance, scheduler.freshness, summary
            )
            if names.asset_key(wiring.pipeline, "dataset") not in selected:
                for event in whole.pending_events():
                    context.log_event(event)
            totals = whole.totals | (summary.changes() or {})
        return totals | model_metadata(self._worker.model_time)

    def _build_early(self, step: PhaseWork) -> None:
        """Build a step during the scan. The models stay loaded for the shards that follow."""
        self._planner.register_shards()
        self._build_and_record(step)
        self._began_early = True

    def _build(self, step: PhaseWork) -> None:
        self._build_and_record(step)
        if self._graph.compute.engine != "ray":  # Its actors go on to the next phase.
            self._gpu.close()
            self._holds_gpu = False

    def _build_and_record(self, step: PhaseWork) -> None:
        context, graph, self._has_built = self._context, self._graph, True
        if not self._holds_gpu and any(stage.uses_model for stage in step.stages):
            self._gpu.enter_context(holding_the_gpu(context, graph))
            self._holds_gpu = True
        instance, about = context.instance, (graph.pipeline, context.run.tags, self._takes_all)
        recorder = reporter = Recorder(instance, *about)
        own_step = context.run_id, context.job_name, internals.step_key(context)
        with ExitStack() as stack:
            if instance.is_persistent and len(step.stages) * len(step.partitions) > _MOST_EVENTS:
                apart = ChildProcess(partial(Recorder, instance.get_ref(), *about), "The recorder")
                reporter = stack.enter_context(closing(apart)).remote
            work = step.stages, step.partitions
            for outcome in build_partitions(
                context, graph, *work, recorder, may_repeat=self._began_early
            ):
                reporter.report(*outcome, *own_step)
