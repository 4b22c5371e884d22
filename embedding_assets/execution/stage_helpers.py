"""Building the stages that run no model in helper processes."""

import pickle
from functools import cache, partial
from pathlib import Path
from typing import Any

from embedding_assets.compute import helpers
from embedding_assets.core.options import HUB
from embedding_assets.execution.builder import throttled
from embedding_assets.execution.graph import Graph
from embedding_assets.stages.base import BuildStats, Stage
from embedding_assets.stages.export import ExportStage

_SAMPLES_WORTH_HELPERS = 2000
_TEXT_SAMPLES_PER_IMAGE = 20
"""Samples with no image are so little work that it takes more to repay a helper's start."""
_THREADS_PER_HELPER = 4


class StageHelpers:
    """Small work stays here. So does a pipeline with plugins, which may keep state, or with paths
    in object storage, whose local copies and leases belong to this process."""

    def __init__(self, graph: Graph, shards: int | None) -> None:
        """`shards` is how many are to be built; None if that is not known."""
        self._graph, threads = graph, graph.compute.threads
        places = [graph.store.root, graph.pipeline.locate(graph.spec.source.path)]
        places += [graph.spec.source.root(graph.pipeline.locate)]
        places += [stage.destination.folder for stage in graph.exports]
        self._used = (
            helpers.AVAILABLE
            and threads > 1
            and not graph.spec.has_plugins
            and all(place.is_local or place.text.startswith(HUB) for place in places)
            and self._is_large(shards)
        )
        self._width = max(1, threads // _THREADS_PER_HELPER)
        # An export remembers what its other shards have claimed, so it keeps its own helpers.
        self._pools: dict[Stage, helpers.Helpers] = {
            stage: helpers.Helpers(self.width(stage))
            for stage in (graph.preprocess, *graph.exports)
        }
        self._shared = helpers.Helpers(self._width)

    def _is_large(self, shards: int | None) -> bool:
        every = len(self._graph.store.shards())
        count = every if shards is None else shards
        samples = self._graph.preprocess.dataset_size * count / max(every, 1)
        if not self._graph.spec.field_names("image"):
            samples /= _TEXT_SAMPLES_PER_IMAGE
        return count > 1 and samples >= _SAMPLES_WORTH_HELPERS

    def width(self, stage: Stage) -> int:
        """How many shards the stage may build at once."""
        # A file for each sample may pass from one shard to another, which must then take turns.
        in_turn = isinstance(stage, ExportStage) and not stage.export.index
        if not self._used or not stage.builds_apart or in_turn:
            return stage.at_once
        # With two, one decodes while the other writes its pixels out.
        return max(2, self._width) if stage is self._graph.preprocess else self._width

    def build(self, stage: Stage, partition: str, inputs: str, stats: BuildStats) -> None:
        if not (self._used and stage.builds_apart):
            stage.build(partition, inputs, stats)
            return
        graph = self._graph
        if stage is graph.preprocess:
            graph.preprocess.layout()  # It stores what takes torch to find out.
        compute = graph.compute.overridden(workers=-(-graph.compute.threads // self.width(stage)))
        job = pickle.dumps((graph.pipeline, compute, graph.preprocess.dataset_size))

        def told(news: Any) -> None:
            stats.warn(news) if isinstance(news, str) else stats.progress(*news)

        pool = self._pools.get(stage, self._shared)
        work = partial(_build, job, graph.store.scratch, stage.name, partition, inputs)
        figures = pool.call(work, told)
        stats.clock, stats.done = figures.clock, figures.done

    def close(self) -> None:
        for pool in (self._shared, *self._pools.values()):
            pool.close()


@cache
def _graph(job: bytes) -> Graph:
    """A helper keeps its graph."""
    pipeline, compute, dataset_size = pickle.loads(job)
    graph = Graph(pipeline, compute)
    graph.preprocess.dataset_size = dataset_size
    return graph


def _build(
    job: bytes, scratch: Path, stage: str, partition: str, inputs: str, tell: helpers.Tell
) -> BuildStats:
    stats = BuildStats(throttled(lambda *steps: tell(steps)), tell)
    _graph(job).store.join(scratch)
    _graph(job).stage(stage).build(partition, inputs, stats)
    return stats.figures()
