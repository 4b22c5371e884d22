"""What a pipeline's things are called in Dagster. Asset keys are public and must not change."""

import dagster as dg

from embedding_assets.pipeline.pipeline import Pipeline

GPU_POOL = "gpu"

PIPELINE_TAG = "embedding_assets/pipeline"
# The UI hides the tags that begin with `.dagster/`.
SCANNED_TAG = ".dagster/embedding_assets_scanned"
"""The planner has just scanned the source, so the run need not."""
AUTOMATIC_TAG = ".dagster/embedding_assets_automatic"
"""A tick asked for this `refresh`, which it does only a limited number of times after failures."""
WORK_TAG = ".dagster/embedding_assets_work"
"""The digest of the pipeline file and of the listings of the run's shards."""
RELOAD_TAG = "embedding_assets/reload"
"""What to tell people, if the definitions that the UI holds are older than the pipeline file."""
PROCESS_TAG = ".dagster/embedding_assets_process"


def asset_key(pipeline: Pipeline, stage: str) -> dg.AssetKey:
    return dg.AssetKey([pipeline.spec.name, *stage.split("/")])


def identifier(pipeline: Pipeline, *parts: str) -> str:
    """A name for a job, op or group: unique among pipelines, and only of word characters."""
    return "_".join([pipeline.spec.name, *parts]).replace("-", "__").replace("/", "_")


def partitions(pipeline: Pipeline) -> dg.DynamicPartitionsDefinition:
    return dg.DynamicPartitionsDefinition(name=identifier(pipeline, "shards"))
