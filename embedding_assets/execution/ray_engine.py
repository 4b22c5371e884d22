"""Building partitions on Ray's workers. Only outcomes come back to the driver."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from embedding_assets.compute.options import Compute
from embedding_assets.compute.ray_pool import RayPool
from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.local_engine import LocalEngine
from embedding_assets.execution.observer import Observer, Outcome
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.stages.base import BuildStats, Stage


class _Task(NamedTuple):
    stage: str
    partition: str

    def __str__(self) -> str:
        return f"shard {self.partition} of {self.stage}"


class RayEngine(LocalEngine):
    """Ray is started, or joined, only when a partition is stale."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.shards_at_once = graph.compute.shards_per_run
        self._pool: RayPool | None = None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    def update(
        self, stage: Stage, partitions: Sequence[str], observer: Observer
    ) -> Iterator[Outcome]:
        """The outcomes come in any order."""
        graph, tasks = self._graph, []
        for partition in partitions:
            if self._check(stage, partition)[1] is None:
                tasks.append(_Task(stage.name, partition))
            else:
                yield self.update_one(stage, partition, observer)
        if not tasks:
            return
        if self._pool is None:
            self._pool = RayPool(graph.compute, partial(_worker, graph.pipeline, graph.compute))
        for outcome in self._pool.map(tasks, observer.warning):
            observer.finished(outcome)
            yield outcome


def _worker(
    pipeline: Pipeline, compute: Compute, threads: int
) -> Callable[[_Task], Outcome | Exception]:
    """Runs in an actor, whose graph keeps its models loaded."""
    graph = Graph(pipeline, compute.model_copy(update={"workers": threads}))
    engine, quiet = LocalEngine(graph), BuildStats()

    def run(task: _Task) -> Outcome | Exception:
        try:
            outcome = engine.update_one(graph.stage(task.stage), task.partition, Observer())
        except EmbeddingAssetsError as error:  # Subclasses do not survive pickling.
            kind = PipelineError if isinstance(error, PipelineError) else EmbeddingAssetsError
            return kind(str(error))
        except OSError as error:
            return error
        finally:
            graph.store.close()  # An actor is ended without notice, and must leave nothing behind.
        stats = outcome.stats and replace(outcome.stats, progress=quiet.progress, warn=quiet.warn)
        return outcome._replace(
            stats=stats, worker=f"{socket.gethostname()}, process {os.getpid()}"
        )

    return run
