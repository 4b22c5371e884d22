"""The stages as assets.

A run covers a range of shards, so a model loads once. Each shard is recorded as it commits, under
its own data version, so a failure keeps the shards before it.
"""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from embedding_assets.execution.graph import Graph
from embedding_assets.orchestration import names, provenance
from embedding_assets.orchestration.metadata import asset_metadata, shard_metadata
from embedding_assets.orchestration.planner import Planner
from embedding_assets.orchestration.resources import RESOURCE_KEYS
from embedding_assets.orchestration.steps import LoggingObserver, worker_of, working_on
from embedding_assets.stages.base import WHOLE, Stage


def _begin(context: dg.OpExecutionContext, graph: Graph, stage: Stage) -> None:
    """A run that no planner launched scans for itself, or it could record stale data as fresh."""
    worker_of(context).begin(context)
    selected = context.job_def.asset_layer.executable_asset_keys
    follows_another = any(provenance.key_of(parent) in selected for parent in stage.upstream)
    if not follows_another and names.SCANNED_TAG not in context.run.tags:
        Planner(graph, context.instance, LoggingObserver(context)).scan()
        if any(provenance.key_of(encoder) in selected for encoder in graph.encoders.values()):
            graph.check_models()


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
            stage, observer = graph.stage(described.name), LoggingObserver(step)
            _begin(step, graph, stage)
            partitions = [WHOLE] if stage.spans_shards else context.partition_keys
            for outcome in worker_of(step).engine(graph).update(stage, partitions, observer):
                metadata = shard_metadata(graph, stage, outcome)
                yield provenance.materialization(step, stage, outcome, metadata)
        yield provenance.unrecorded_result(key)

    return materialise
