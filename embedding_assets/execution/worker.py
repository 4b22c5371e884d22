"""A worker builds one shard at a time, in the driver's process or in a process of its own."""

import threading
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from embedding_assets.compute.options import Compute
from embedding_assets.execution.build_shard import Task, build_shard
from embedding_assets.execution.events import Report
from embedding_assets.execution.graph import Graph
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.serving.pool import ServerPool
from embedding_assets.stages.shard import Shard
from embedding_assets.stages.spool import Spool
from embedding_assets.store.reuse_index import ReuseIndex


class Stopped(BaseException):
    """Raised in a worker when its run is to stop. Like Ctrl-C, it is not an error."""


class Allotment(NamedTuple):
    """The scratch folder and the sizes that the host sends to a worker with each task."""

    scratch: Path
    dataset_size: int
    neighbours: int
    """How many shards the host builds at once. They share its cores and its spare disk."""


class Worker:
    """Runs `build_shard` for each task that the host gives it, and can be told to stop."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._stopped = graph, threading.Event()

    @classmethod
    def of(
        cls,
        pipeline: Pipeline,
        compute: Compute,
        workers: int,
        servers: ServerPool,
        index: ReuseIndex,
    ) -> "Worker":
        """Make a worker in a process of its own. `servers` and `index` are the driver's."""
        return cls(Graph(replace(pipeline, cache_share=1 / workers), compute, servers, index))

    def build(self, task: Task, allotment: Allotment, report: Report) -> None:
        graph, neighbours = self._graph, allotment.neighbours
        graph.store.join(allotment.scratch)
        graph.preprocess.dataset_size = allotment.dataset_size
        threads, room = -(-graph.compute.threads // neighbours), graph.compute.cache_gb * 1e9
        spools = Spool(room / neighbours / 2), Spool(room / neighbours / 2)
        shard = Shard(task.partition, graph.dataset, threads, neighbours, *spools)
        build_shard(graph, task, shard, report, self._check)
        if graph.spec.shard_size is None:  # Each tar is then one shard, and its copy can go.
            graph.images.close()

    def _check(self) -> None:
        if self._stopped.is_set():
            raise Stopped

    def stop(self) -> None:
        """Make `build` commit its finished rows and raise `Stopped`."""
        self._stopped.set()

    def write_indexes(self) -> None:
        self._graph.write_indexes()
