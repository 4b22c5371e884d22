"""Building partitions in this process."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from embedding_assets.core.errors import EmbeddingAssetsError, SourceChangedError
from embedding_assets.execution.freshness import Freshness, Versions
from embedding_assets.execution.graph import Graph, with_ancestors
from embedding_assets.execution.observer import Observer, Outcome
from embedding_assets.execution.summary import refuse_to_empty
from embedding_assets.stages.base import WHOLE, BuildStats, Stage
from embedding_assets.stages.export import ExportStage


class LocalEngine:
    shards_at_once = 1
    """Alone, a shard goes through every stage while its images are still in a cache."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._settled: Versions = {}
        """`dataset_selection`'s version, so that each shard after it need not check all shards."""

    def close(self) -> None:
        pass

    def update(
        self, stage: Stage, partitions: Sequence[str], observer: Observer
    ) -> Iterator[Outcome]:
        """Make the partitions fresh, giving each as it commits."""
        return (self.update_one(stage, partition, observer) for partition in partitions)

    def update_one(self, stage: Stage, partition: str, observer: Observer) -> Outcome:
        """Another job at work on the same shard is waited for."""
        store = self._graph.store
        store.open()
        message = f"Waiting for another job that holds shard {partition} of {store.root}."
        with store.lock(partition, lambda: observer.waiting(message)):
            start, stats = time.perf_counter(), None
            inputs, version = self._check(stage, partition)
            if version is None:
                stats = BuildStats(
                    partial(observer.progress, stage.name, partition), observer.warning
                )
                self._build(stage, partition, inputs, stats)
                version = stage.version(partition, inputs)
            if version is None:
                raise EmbeddingAssetsError(
                    f"Shard {partition} of {stage.name} changed while it was being built, perhaps "
                    "by another job with other options. Run the pipeline again."
                )
        outcome = Outcome(stage.name, partition, version, stats, time.perf_counter() - start)
        observer.finished(outcome)
        return outcome

    def _check(self, stage: Stage, partition: str) -> tuple[str, str | None]:
        """The digest of the partition's inputs, which must be fresh, and its version if it is."""
        last = self._graph.last_filter
        follows = last.spans_shards and last in stage.upstream
        state = Freshness(self._graph.store, self._settled if follows else None)
        if (inputs := state.inputs(stage, partition)) is None:
            raise self._stale_inputs(stage, partition, state)
        self._settled = {(last, WHOLE): state.version(last, WHOLE)} if follows else {}
        if (version := state.version(stage, partition)) is None and isinstance(stage, ExportStage):
            refuse_to_empty(self._graph, stage, partition, state)
        return inputs, version

    def _build(self, stage: Stage, partition: str, inputs: str, stats: BuildStats) -> None:
        try:
            stage.build(partition, inputs, stats)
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
        return EmbeddingAssetsError(
            f"{name}/{stage.name} cannot be built, because its inputs are missing or stale"
            f"{where}. Materialise {first} first, or {name}/refresh for everything."
        )
