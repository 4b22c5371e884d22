"""The Dagster home that our command line records into."""

import os
from contextlib import suppress
from pathlib import Path

from embedding_assets.core.digests import digest_of
from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.store.status import Status

SETTINGS = """\
telemetry:
  enabled: false

# One embedding step at a time holds the GPU. Raise the limit of the `gpu` pool to run more.
concurrency:
  pools:
    default_limit: 1
    granularity: op
"""


def _home_of(pipeline: Pipeline) -> Path:
    given = os.environ.get("DAGSTER_HOME")
    return Path(given).expanduser().absolute() if given else pipeline.base / "dagster_home"


def _state(graph: Graph, state: Freshness) -> str | None:
    """Stands for every data version and the history's files. None if anything is stale, or if
    the history is not in SQLite files, where a change to it could not be seen."""
    pipeline = graph.pipeline
    history = _home_of(pipeline) / "history"
    with graph.survey():
        versions = [state.version(s, p) for s in graph.stages for p in graph.partitions(s)]
    elsewhere = "storage" in history.with_name("dagster.yaml").read_text()
    if elsewhere or not all(versions) or not (history / "runs.db").exists():
        return None
    written = [*history.glob("runs.db*"), *history.glob("runs/index.db*")]
    written = [path for path in written if not path.name.endswith("-shm")]
    stamps = {
        str(p): Status.of_file(p).stamp for p in (*written, history.with_name("dagster.yaml"))
    }
    return digest_of(pipeline.digest, versions, stamps)


def _marker(pipeline: Pipeline) -> Path:
    return _home_of(pipeline) / f".recorded-{pipeline.spec.name}"


def has_marker(pipeline: Pipeline) -> bool:
    return _marker(pipeline).exists()


def mark_as_recorded(graph: Graph) -> None:
    """After a refresh. If the marker is lost or cut short, the next run only starts Dagster."""
    with suppress(OSError, ValueError):
        _marker(graph.pipeline).write_text(_state(graph, Freshness(graph.store)) or "")


def is_recorded(graph: Graph, state: Freshness) -> bool:
    """Whether a refresh would find nothing to build or to record. It does not import Dagster."""
    try:
        return _marker(graph.pipeline).read_text() == _state(graph, state)
    except (OSError, ValueError):
        return False


def prepare_home(pipeline: Pipeline) -> Path:
    """`DAGSTER_HOME`, or else a folder beside the pipeline file. One in use is left as it is."""
    home = _home_of(pipeline)
    home.mkdir(parents=True, exist_ok=True)
    if not (home / "dagster.yaml").exists() and not (home / "history").exists():
        draft = home / f".dagster.yaml.{os.getpid()}"
        try:
            draft.write_text(SETTINGS)
            draft.replace(home / "dagster.yaml")
        finally:
            draft.unlink(missing_ok=True)
    return home
