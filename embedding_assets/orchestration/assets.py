"""The stages as assets.

A run covers a range of shards, so a model loads once. Steps run one after another, and stages must
not, so one step streams the shards through all the run's stages and the others find nothing to do.
Each stage's shard is recorded as it commits, under its own data version.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import dagster as dg

from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.recording import record_version
from embedding_assets.execution.summary import Summary
from embedding_assets.orchestration import names, provenance
from embedding_assets.orchestration.metadata import asset_metadata, model_metadata, shard_metadata
from embedding_assets.orchestration.planner import Planner
from embedding_assets.orchestration.resources import RESOURCE_KEYS
from embedding_assets.orchestration.steps import LoggingObserver, worker_of, working_on
from embedding_assets.scan.signature import LastScan
from embedding_assets.stages.base import WHOLE, Stage


def _begin(context: dg.OpExecutionContext, graph: Graph, stage: Stage) -> None:
    """A run that no planner launched scans for itself, or it could record stale data as fresh."""
    worker_of(context).begin(context)
    selected = context.job_def.asset_layer.executable_asset_keys
    follows_another = any(provenance.key_of(parent) in selected for parent in stage.upstream)
    if not follows_another and names.SCANNED_TAG not in context.run.tags:
        Planner(graph, context.instance, LoggingObserver(context)).scan(retry=False)
        if graph.downloads and stage is graph.downloads:
            graph.downloads.ask_for_retries(context.partition_keys)
        if any(provenance.key_of(encoder) in selected for encoder in graph.encoders.values()):
            graph.check_models()


def _stages_of_the_step(context: dg.OpExecutionContext, graph: Graph, stage: Stage) -> list[Stage]:
    """The first encoder's step, which holds the GPU pool, does the work of its phase's steps.

    Each step does its own if another asset of the run could otherwise start too soon, or if a
    re-execution leaves that encoder's step out.
    """
    layer = context.job_def.asset_layer
    selected = layer.executable_asset_keys
    phase = next(phase for phase in graph.phases() if stage in phase)
    together = {key: s for s in phase if (key := provenance.key_of(s)) in selected}
    leader = next((s for s in together.values() if s.uses_model), next(iter(together.values())))
    later = {provenance.key_of(leader)}
    for key in together:
        if later & layer.get(key).parent_keys:
            later.add(key)
    parents = (layer.get(key).parent_keys for key in selected - together.keys())
    too_soon = any(keys & together.keys() and not keys & later for keys in parents)
    steps = context.run.step_keys_to_execute
    left_out = steps is not None and names.identifier(graph.pipeline, leader.name) not in steps
    if stage.spans_shards or too_soon or left_out:
        return [stage]
    return list(together.values()) if stage is leader else []


def _materializations(
    context: dg.OpExecutionContext, graph: Graph, stages: list[Stage], partitions: Sequence[str]
) -> Iterator[dg.AssetMaterialization]:
    worker, observer = worker_of(context), LoggingObserver(context)
    recorder = provenance.Recorder(context.instance, names.FOLLOWED_TAG in context.run.tags)
    for outcome in worker.engine(graph).update(stages, partitions, observer):
        stage = graph.stage(outcome.stage)
        # A retry goes through the whole range again.
        if not (context.retry_number and recorder.has(stage, outcome)):
            metadata = shard_metadata(graph, stage, outcome)
            if stage.uses_model:
                metadata |= model_metadata(worker.model_time)
            yield recorder.materialization(stage, outcome, metadata)
    if share := worker.model_time.share():
        context.log.info(str(share))


def _record_if_whole(context: dg.OpExecutionContext, graph: Graph) -> None:
    """Of a backfill's or a tick's runs, the one that ends last records the version."""
    with graph.survey():
        record_version(graph, Freshness(graph.store), LastScan.of(graph.store), found := Summary())
    if found.version and found.is_new_version:
        context.log.info(f"Recorded version {found.version.number}: {found.changes()}.")


def stage_asset(described_graph: Graph, described: Stage) -> dg.AssetsDefinition:
    """The arguments give only the asset's shape. A run works on a graph of its own."""
    pipeline, key = described_graph.pipeline, provenance.key_of(described)
    spec = dg.AssetSpec(
        key,
        deps=[provenance.key_of(parent) for parent in described.upstream],
        description=described.description,
        kinds=set(described.formats),
        group_name=names.identifier(pipeline),
        code_version=provenance.code_version(described),
        metadata=asset_metadata(described_graph, described),
        partitions_def=None if described.spans_shards else names.partitions(pipeline),
    )

    @dg.multi_asset(
        name=names.identifier(pipeline, described.name),
        specs=[spec],
        backfill_policy=None if described.spans_shards else dg.BackfillPolicy.single_run(),
        required_resource_keys=RESOURCE_KEYS,
        pool=names.GPU_POOL if described.uses_model else None,
    )
    def materialise(context: dg.AssetExecutionContext) -> Iterator[Any]:
        step = context.op_execution_context
        with working_on(step, pipeline) as graph:
            stage = graph.stage(described.name)
            _begin(step, graph, stage)
            if stages := _stages_of_the_step(step, graph, stage):
                partitions = [WHOLE] if stage.spans_shards else context.partition_keys
                yield from _materializations(step, graph, stages, partitions)
                if names.REFRESH_TAG not in context.run.tags:
                    _record_if_whole(step, graph)
        yield provenance.unrecorded_result(key)

    return materialise
