"""Sets up the Dagster home that our command line records into, and notes when it is up to date."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from embedding_assets.core.digests import digest_of
from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph
from embedding_assets.pipeline.pipeline import Pipeline

SETTINGS = """\
telemetry:
  enabled: false

# One embedding step at a time holds the GPU. Raise the limit of the `gpu` pool to run more.
concurrency:
  pools:
    default_limit: 1
    granularity: op
"""
_DEPTH = 3
"""How many folder levels of the home are compared. Deeper ones hold only the logs of steps."""


def _home_of(pipeline: Pipeline) -> Path:
    given = os.environ.get("DAGSTER_HOME")
    return Path(given).expanduser().absolute() if given else pipeline.base / "dagster_home"


def _state(graph: Graph, state: Freshness) -> str | None:
    """Return a digest of every data version and of the stamps of the home's files.

    Any write to the home may have changed the history. Returns None if anything is stale, or if the
    home keeps its history somewhere else.
    """
    home = _home_of(graph.pipeline)
    with graph.cached_listings():
        versions = [state.version(s, p) for s in graph.stages for p in graph.partitions(s)]
    if "storage" in (home / "dagster.yaml").read_text() or not all(versions):
        return None
    return digest_of(graph.pipeline.digest, versions, sorted(_stamps(home, _DEPTH)))


def _stamps(folder: Path | str, depth: int) -> Iterator[tuple[str, int, int]]:
    """Yield each file's path, size and time. Hidden files, such as our markers, are not history."""
    with os.scandir(folder) as entries:
        for entry in (entry for entry in entries if not entry.name.startswith(".")):
            if not entry.is_dir():
                yield entry.path, entry.stat().st_size, entry.stat().st_mtime_ns
            elif depth > 1:
                yield from _stamps(entry.path, depth - 1)


def _marker(pipeline: Pipeline) -> Path:
    return _home_of(pipeline) / f".recorded-{pipeline.spec.name}"


def has_marker(pipeline: Pipeline) -> bool:
    return _marker(pipeline).exists()


def mark_as_recorded(graph: Graph) -> None:
    """Write a marker, after a refresh, which says that Dagster's history is up to date.

    If the marker is lost or cut short, the only cost is that the next run starts Dagster.
    """
    with suppress(OSError, ValueError):
        _marker(graph.pipeline).write_text(_state(graph, Freshness(graph.store)) or "")


def is_recorded(graph: Graph, state: Freshness) -> bool:
    """Whether a refresh would find nothing to build or to record. It does not import Dagster."""
    try:
        return _marker(graph.pipeline).read_text() == _state(graph, state)
    except (OSError, ValueError):
        return False


def prepare_home(pipeline: Pipeline) -> Path:
    """Create and return the Dagster home: `DAGSTER_HOME`, or a folder beside the pipeline file.

    A home that is already in use is left as it is.
    """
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
