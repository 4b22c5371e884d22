"""Where a stage's partitions are built: in this process, or on Ray."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

from embedding_assets.compute.options import Compute
from embedding_assets.compute.ray_pool import RayPool
from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.execution.graph import Graph, Observer, Outcome
from embedding_assets.pipeline.pipeline import Pipeline, Workspace
from embedding_assets.stages.base import BuildStats, Stage


class _Task(NamedTuple):
    stage: str
    partition: str

    def __str__(self) -> str:
        return f"shard {self.partition} of {self.stage}"


class _Receipt(NamedTuple):
    """All that comes back to the driver."""

    partition: str
    version: str
    work: BuildStats | None
    seconds: float
    worker: str


class Engine:
    """Ray is started, or joined, only when a partition is stale."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._pool: RayPool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.close()

    def update(
        self, stage: Stage, partitions: Sequence[str], observer: Observer
    ) -> Iterator[Outcome]:
        """Make the partitions fresh, giving each as it commits. On Ray they come in any order."""
        graph, compute, tasks = self._graph, self._graph.workspace.compute, []
        for partition in partitions:
            if compute.engine == "ray" and graph.needs_building(stage, partition):
                tasks.append(_Task(stage.name, partition))
            else:
                yield graph.update(stage, partition, observer)
        if not tasks:
            return
        if self._pool is None:
            self._pool = RayPool(compute, partial(_worker, graph.workspace.pipeline, compute))
        for receipt in self._pool.map(tasks, observer.warning):
            outcome = Outcome(stage, *receipt)
            observer.finished(outcome)
            yield outcome


def _worker(
    pipeline: Pipeline, compute: Compute, threads: int
) -> Callable[[_Task], _Receipt | Exception]:
    """Runs in an actor, whose graph keeps its models loaded."""
    graph = Graph(Workspace(pipeline, compute.model_copy(update={"workers": threads})))

    def run(task: _Task) -> _Receipt | Exception:
        try:
            outcome = graph.update(graph.stage(task.stage), task.partition)
        except EmbeddingAssetsError as error:  # Subclasses do not survive pickling.
            return (PipelineError if isinstance(error, PipelineError) else EmbeddingAssetsError)(
                str(error)
            )
        except OSError as error:
            return error
        finally:
            graph.store.close()  # An actor is ended without notice, and must leave nothing behind.
        work = outcome.work and replace(
            outcome.work, progress=BuildStats().progress, warn=BuildStats().warn
        )
        return _Receipt(
            task.partition,
            outcome.version,
            work,
            outcome.seconds,
            f"{socket.gethostname()}, process {os.getpid()}",
        )

    return run
