"""Making one partition of one stage fresh."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeAlias

from embedding_assets.core.errors import EmbeddingAssetsError, SourceChangedError
from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph, with_ancestors
from embedding_assets.execution.observer import Observer, Outcome
from embedding_assets.execution.summary import refuse_to_empty
from embedding_assets.stages.base import WHOLE, BuildStats, Stage
from embedding_assets.stages.export import ExportStage
from embedding_assets.store.locations import Location

Build: TypeAlias = Callable[[Stage, str, str, BuildStats], None]

_PROGRESS_SECONDS = 0.2


class StaleInputsError(EmbeddingAssetsError):
    """A stage before this one has to be built first."""


def throttled(report: Callable[[int, int], None]) -> Callable[[int, int], None]:
    """Passes on the last step, and a few of the others each second."""
    due = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal due
        if done == total or time.monotonic() >= due:
            due = time.monotonic() + _PROGRESS_SECONDS
            report(done, total)

    return progress


def build_here(stage: Stage, partition: str, inputs: str, stats: BuildStats) -> None:
    stage.build(partition, inputs, stats)


class Builder:
    def __init__(self, graph: Graph, build: Build = build_here) -> None:
        self._graph, self._do = graph, build

    def lock(self, partition: str, observer: Observer) -> AbstractContextManager[object]:
        """Another job at work on the same shard is waited for."""
        store = self._graph.store
        message = f"Waiting for another job that holds shard {partition} of {store.root}."
        return store.holding(partition, lambda: observer.waiting(message))

    def update(self, stage: Stage, partition: str, state: Freshness, stats: BuildStats) -> Outcome:
        """With the partition's lock held since `state` was made."""
        start = time.perf_counter()
        if (inputs := state.inputs(stage, partition)) is None:
            raise self._stale_inputs(stage, partition, state)
        if built := (version := state.version(stage, partition)) is None:
            if isinstance(stage, ExportStage):
                refuse_to_empty(self._graph, stage, partition, state)
            self._build(stage, partition, inputs, stats)
            if isinstance(stage, ExportStage):
                stage.destination.add_to_index(partition)
            state.mark(stage, partition, version := stage.version(partition, inputs))
        if version is None:
            raise EmbeddingAssetsError(
                f"Shard {partition} of {stage.name} changed while it was being built, perhaps "
                "by another job with other options. Run the pipeline again."
            )
        seconds, figures = time.perf_counter() - start, stats.figures() if built else None
        metadata = {  # It may pass to another process.
            name: str(value) if isinstance(value, Location) else value
            for name, value in stage.metadata(partition).items()
        }
        return Outcome(
            stage.name, partition, version, figures, seconds, metadata, ended=time.time()
        )

    def _build(self, stage: Stage, partition: str, inputs: str, stats: BuildStats) -> None:
        try:
            self._do(stage, partition, inputs, stats)
        except SourceChangedError:
            # Its stamp may not have changed, so forget the digests that the stamps vouch for.
            if partition != WHOLE:
                self._graph.manifest.distrust(partition)
            raise

    def _stale_inputs(self, stage: Stage, partition: str, state: Freshness) -> Exception:
        graph, name = self._graph, self._graph.spec.name
        behind = {
            earlier: shard
            for earlier in with_ancestors(stage.upstream)
            for whole in [partition == WHOLE or earlier.spans_shards]
            for shard in reversed(graph.partitions(earlier) if whole else [partition])
            if state.version(earlier, shard) is None
        }
        first = ", ".join(f"{name}/{earlier.name}" for earlier in behind) or f"{name}/source_scan"
        shard = next(iter(behind.values()), partition)
        where = "" if shard == WHOLE else f" in shard {shard}"
        return StaleInputsError(
            f"{name}/{stage.name} cannot be built, because its inputs are missing or stale"
            f"{where}. Materialise {first} first, or {name}/refresh for everything."
        )
