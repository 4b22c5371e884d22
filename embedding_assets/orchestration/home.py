"""The Dagster home that our command line records into."""

import os
from pathlib import Path

from embedding_assets.stages.workspace import Pipeline

SETTINGS = """\
telemetry:
  enabled: false

# One embedding step at a time holds the GPU. Raise the limit of the `gpu` pool to run more.
concurrency:
  pools:
    default_limit: 1
    granularity: op
"""


def prepare_home(pipeline: Pipeline) -> Path:
    """`DAGSTER_HOME`, or else a folder beside the pipeline file. One in use is left as it is."""
    given = os.environ.get("DAGSTER_HOME")
    home = Path(given).expanduser().absolute() if given else pipeline.base / "dagster_home"
    home.mkdir(parents=True, exist_ok=True)
    if not (home / "dagster.yaml").exists() and not (home / "history").exists():
        draft = home / f".dagster.yaml.{os.getpid()}"
        try:
            draft.write_text(SETTINGS)
            draft.replace(home / "dagster.yaml")
        finally:
            draft.unlink(missing_ok=True)
    return home
