"""What a pipeline's things are called in Dagster. Asset keys are public and must not change."""

import dagster as dg

from embedding_assets.pipeline.pipeline import Pipeline

GPU_POOL = "gpu"

REFRESH_TAG = "embedding_assets/refresh"
"""The id of the `refresh` run that started this one."""
PIPELINE_TAG = "embedding_assets/pipeline"
SCANNED_TAG = "embedding_assets/scanned"
"""The planner has just scanned the source, so the run need not."""
AUTOMATIC_TAG = "embedding_assets/automatic"
"""A tick asked for the run, so failed shards are tried only a limited number of times."""
WORK_TAG = "embedding_assets/work"
"""The digest of the pipeline file and of the listings of the run's shards."""
FOLLOWED_TAG = "embedding_assets/followed"
"""A refresh of all shards started the run, and goes on to whatever it makes stale."""
RELOAD_TAG = "embedding_assets/reload"
"""What to tell people, if the definitions that the UI holds are older than the pipeline file."""
PROCESS_TAG = "embedding_assets/process"


def asset_key(pipeline: Pipeline, stage: str) -> dg.AssetKey:
    return dg.AssetKey([pipeline.spec.name, *stage.split("/")])


def dataset_key(pipeline: Pipeline) -> dg.AssetKey:
    """Of the finished whole. An export named `dataset` had that key first, and keeps it."""
    is_taken = "dataset" in pipeline.spec.exports
    return asset_key(pipeline, "finished/dataset" if is_taken else "dataset")


def identifier(pipeline: Pipeline, *parts: str) -> str:
    """A name for a job, op or group: unique among pipelines, and only of word characters."""
    return "_".join([pipeline.spec.name, *parts]).replace("-", "__").replace("/", "_")


def partitions(pipeline: Pipeline) -> dg.DynamicPartitionsDefinition:
    return dg.DynamicPartitionsDefinition(name=identifier(pipeline, "shards"))
