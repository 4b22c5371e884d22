"""Names a pipeline's assets, jobs and tags in Dagster. Asset keys are public and must not
change."""

import dagster as dg

from embedding_assets.pipeline.pipeline import Pipeline

GPU_POOL = "gpu"

PIPELINE_TAG = "embedding_assets/pipeline"
# The UI hides the tags that begin with `.dagster/`.
SCANNED_TAG = ".dagster/embedding_assets_scanned"
"""Marks a run whose planner has just scanned the source, so that the run need not scan."""
AUTOMATIC_TAG = ".dagster/embedding_assets_automatic"
"""Marks a `refresh` that a tick asked for. Ticks retry a failed one a limited number of times."""
WORK_TAG = ".dagster/embedding_assets_work"
"""Holds the digest of the pipeline file and of the listings of the run's shards."""
RELOAD_TAG = "embedding_assets/reload"
"""Holds a notice for people, if the UI's definitions are older than the pipeline file."""
PROCESS_TAG = ".dagster/embedding_assets_process"


def asset_key(pipeline: Pipeline, stage: str) -> dg.AssetKey:
    return dg.AssetKey([pipeline.spec.name, *stage.split("/")])


def identifier(pipeline: Pipeline, *parts: str) -> str:
    """Return a name for a job, op or group: unique among pipelines, of word characters only."""
    return "_".join([pipeline.spec.name, *parts]).replace("-", "__").replace("/", "_")


def partitions(pipeline: Pipeline) -> dg.DynamicPartitionsDefinition:
    return dg.DynamicPartitionsDefinition(name=identifier(pipeline, "shards"))
