"""Defines a Dagster asset for each stage.

A run covers a range of shards, so a model loads once. Dagster runs steps one after another, but
stages must overlap. So one step takes the shards through all the run's stages, and the other steps
find nothing to do. Each stage's shard is recorded as it commits, under its own data version.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import starmap
from typing import Any

import dagster as dg

from embedding_assets.execution.events import Outcome
from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph
from embedding_assets.orchestration import internals, names, provenance
from embedding_assets.orchestration.dataset import CompleteDataset
from embedding_assets.orchestration.metadata import (
    asset_description,
    asset_metadata,
    model_metadata,
    shard_metadata,
)
from embedding_assets.orchestration.planner import Planner
from embedding_assets.orchestration.steps import RunLog, begin, worker_of, working_on
from embedding_assets.orchestration.wiring import Wiring
from embedding_assets.scan.signature import LastScan
from embedding_assets.stages.base import WHOLE, Stage


def _scan_if_first(context: dg.OpExecutionContext, graph: Graph, stage: Stage) -> None:
    """Scan the source in a run's first step, unless a planner has just done so.

    Without a scan, the run could record stale data as fresh.
    """
    selected = internals.assets_of_the_run(context)
    follows_another = selected[provenance.key_of(stage)] & selected.keys()
    if not follows_another and names.SCANNED_TAG not in context.run.tags:
        Planner(graph, context.instance, RunLog(context)).scan(retry=False)
        if graph.downloads and stage is graph.downloads:
            graph.downloads.ask_for_retries(context.partition_keys)
        if any(s.uses_model and provenance.key_of(s) in selected for s in graph.stages):
            graph.check_models()


def _stages_of_the_step(context: dg.OpExecutionContext, graph: Graph, stage: Stage) -> list[Stage]:
    """Return the stages that this Dagster step builds, which may be none.

    The first encoder's step, which holds the GPU pool, builds the run's stages of its phase. Each
    step builds only its own stage if another asset of the run could otherwise start too soon, or if
    a re-execution leaves that encoder's step out.
    """
    selected = internals.assets_of_the_run(context)
    phase = next(phase for phase in graph.phases() if stage in phase)
    together = {key: s for s in phase if (key := provenance.key_of(s)) in selected}
    leader = next((s for s in together.values() if s.uses_model), next(iter(together.values())))
    later = {provenance.key_of(leader)}
    for key in together:
        if later & selected[key]:
            later.add(key)
    parents = (selected[key] for key in selected.keys() - together.keys())
    too_soon = any(keys & together.keys() and not keys & later for keys in parents)
    steps = context.run.step_keys_to_execute
    left_out = steps is not None and names.identifier(graph.pipeline, leader.name) not in steps
    if stage.spans_shards or too_soon or left_out:
        return [stage]
    return list(together.values()) if stage is leader else []


def build_partitions(
    context: dg.OpExecutionContext,
    graph: Graph,
    stages: list[Stage],
    partitions: Sequence[str],
    recorder: provenance.Recorder,
    *,
    may_repeat: bool = False,
) -> Iterator[tuple[Outcome, dict[str, Any]]]:
    """Build the partitions, and yield each outcome that this run has yet to record."""
    worker, started = worker_of(context), None
    others = internals.assets_of_the_run(context).keys() - context.selected_asset_keys
    follows_refresh = names.asset_key(graph.pipeline, "refresh") in others
    if may_repeat or follows_refresh or context.retry_number:  # A retry repeats the whole range.
        started = context.instance.get_run_records(dg.RunsFilter([context.run_id]))[0].start_time
    for outcome in worker.engine(graph).update(stages, partitions, RunLog(context)):
        stage = graph.stage(outcome.stage)
        if started is None or not recorder.has(stage, outcome, started):
            metadata = shard_metadata(graph, stage, outcome)
            if stage.uses_model:
                metadata |= model_metadata(worker.model_time)
            yield outcome, metadata
    if share := worker.model_time.share():
        context.log.info(str(share))


def _events_if_complete(
    context: dg.OpExecutionContext, wiring: Wiring, graph: Graph
) -> list[dg.AssetMaterialization]:
    """Record the version and return the events with the totals, if nothing is stale any more.

    In a backfill or a tick with several runs, the run that ends last does this.
    """
    scan, state = LastScan.of(graph.store), Freshness(graph.store)
    if (whole := CompleteDataset.found(wiring, graph, context.instance, scan, state)) is None:
        return []
    if whole.summary.is_new_version:
        context.log.info(f"Recorded version {whole.version.number}: {whole.summary.changes()}.")
    selected = internals.assets_of_the_run(context)
    if names.asset_key(wiring.pipeline, "dataset") in selected:
        return []
    return whole.pending_events_with_refresh()


def stage_asset(wiring: Wiring, described_graph: Graph, described: Stage) -> dg.AssetsDefinition:
    """Return the Dagster asset of one stage.

    The graph and the stage give only the asset's shape. A run works on a graph of its own.
    """
    pipeline, key = wiring.pipeline, provenance.key_of(described)
    spec = dg.AssetSpec(
        key,
        deps=provenance.parents_of(pipeline, described),
        description=asset_description(described_graph, described),
        kinds=set(described.formats),
        group_name=names.identifier(pipeline),
        code_version=provenance.code_version(pipeline, described),
        metadata=asset_metadata(described_graph, described),
        partitions_def=None if described.spans_shards else names.partitions(pipeline),
    )

    @dg.multi_asset(
        name=names.identifier(pipeline, described.name),
        specs=[spec],
        backfill_policy=None if described.spans_shards else dg.BackfillPolicy.single_run(),
        required_resource_keys=wiring.resource_keys,
        pool=names.GPU_POOL if described.uses_model else None,
    )
    def materialise(context: dg.AssetExecutionContext) -> Iterator[Any]:
        step = context.op_execution_context
        with working_on(step, pipeline) as graph, ExitStack() as ending:
            stage = graph.stage(described.name)
            begin(step)
            if stage.uses_model:
                ending.callback(worker_of(step).release, graph)
            _scan_if_first(step, graph, stage)
            if stages := _stages_of_the_step(step, graph, stage):
                partitions = [WHOLE] if stage.spans_shards else context.partition_keys
                recorder = provenance.Recorder(step.instance, pipeline, step.run.tags)
                outcomes = build_partitions(step, graph, stages, partitions, recorder)
                yield from starmap(recorder.materialization, outcomes)
                yield from _events_if_complete(step, wiring, graph)
        yield internals.unrecorded_result(key)

    return materialise
