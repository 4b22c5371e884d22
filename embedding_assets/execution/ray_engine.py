"""Building shards on Ray's workers, each with a stream of its own. Only outcomes come back."""

import os
import socket
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

from embedding_assets.compute.helpers import portable
from embedding_assets.compute.options import Compute
from embedding_assets.compute.ray_pool import RayPool
from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.execution.freshness import Freshness, Versions
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.local_engine import LocalEngine
from embedding_assets.execution.observer import Observer, Outcome
from embedding_assets.execution.stream import Stream
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.stages.base import WHOLE, Stage


class _Task(NamedTuple):
    partition: str
    stages: tuple[str, ...]
    settled: tuple[str | None, ...]
    """`dataset_selection`'s version, if the stages follow it."""

    def __str__(self) -> str:
        return "all shards" if self.partition == WHOLE else f"shard {self.partition}"


class _Result(NamedTuple):
    outcomes: list[Outcome]
    warnings: list[str]
    error: BaseException | None


class RayEngine(LocalEngine):
    """Ray is started, or joined, only when a partition is stale."""

    _has_workers = True

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._pool: RayPool | None = None
        self._sent: dict[str, _Task] = {}
        self._results: dict[str, _Result] = {}

    def close(self) -> None:
        super().close()
        if self._pool is not None:
            self._pool.close()

    def _end_stream(self) -> None:
        if self._pool is not None:
            self._pool.drop_waiting()
        self._sent, self._results = {}, {}

    def _send(self, stages: list[Stage], partitions: Sequence[str]) -> None:
        graph, names = self._graph, tuple(stage.name for stage in stages)
        if not self._sent or next(iter(self._sent.values())).stages != names:
            self._end_stream()
            self._settled = self.settled(stages)
        later = self._later(partitions)[
            : self._pool.capacity if self._pool else graph.compute.shards_per_run
        ]
        state = Freshness(graph.store, self._settled)
        for partition in (p for p in (*partitions, *later) if p not in self._sent):
            if self._pool or not all(state.version(stage, partition) for stage in stages):
                if self._pool is None:
                    make = partial(_Worker, graph.pipeline, graph.compute)
                    self._pool = RayPool(graph.compute, make)
                self._sent[partition] = _Task(partition, names, tuple(self._settled.values()))
                self._pool.submit(self._sent[partition])

    def _outcomes(
        self, stages: list[Stage], partition: str, observer: Observer
    ) -> Generator[Outcome, None, BaseException | None]:
        if self._pool is None or partition not in self._sent:
            for stage in stages:
                yield self.update_one(stage, partition, observer, self._settled)
            return None
        while partition not in self._results:
            task, result = self._pool.next_result(observer.warning)
            if isinstance(result, Exception):
                result = _Result([], [], result)
            if task == self._sent.get(task.partition):
                self._results[task.partition] = result
                for warning in result.warnings:
                    observer.warning(warning)
                for outcome in result.outcomes:
                    observer.finished(outcome)
        del self._sent[partition]
        outcomes, _, error = self._results.pop(partition)
        yield from outcomes
        return error


class _Warnings(Observer):
    def __init__(self) -> None:
        self.messages: list[str] = []

    def warning(self, message: str) -> None:
        self.messages.append(message)


class _Worker:
    """Lives in an actor, whose threads call it with a few shards at once."""

    def __init__(self, pipeline: Pipeline, compute: Compute, threads: int) -> None:
        self._graph = Graph(pipeline, compute.model_copy(update={"workers": threads}))
        self._name = f"{socket.gethostname()}, process {os.getpid()}"
        self._stream: Stream | None = None
        self._change, self._running = threading.Condition(), 0

    def __call__(self, task: _Task) -> _Result:
        graph, heard = self._graph, _Warnings()
        stages = list(map(graph.stage, task.stages))
        try:
            with self._streaming(stages) as stream:
                settled: Versions = dict(
                    zip([(graph.last_filter, WHOLE)], task.settled, strict=False)
                )
                job = stream.add(task.partition, heard, settled)
                error = job.ended.exception()
        except (EmbeddingAssetsError, OSError) as failure:
            return _Result([], [], failure)
        outcomes = [outcome._replace(worker=self._name) for outcome in job.outcomes]
        return _Result(
            outcomes, heard.messages, portable(error) if isinstance(error, Exception) else error
        )

    @contextmanager
    def _streaming(self, stages: list[Stage]) -> Iterator[Stream]:
        graph = self._graph
        with self._change:
            self._change.wait_for(lambda: not self._running or self._is_for(stages))
            if self._stream is None or not self._is_for(stages):
                self._end_stream(stages)
                self._stream = Stream(graph, stages)
            graph.store.open()
            self._running += 1
        try:
            yield self._stream
        finally:
            with self._change:
                self._running -= 1
                self._change.notify_all()
                if not self._running:  # An actor is ended without notice, and must leave nothing.
                    graph.models.failures.clear()
                    with closing(graph.store):
                        graph.write_indexes()

    def _is_for(self, stages: list[Stage]) -> bool:
        stream = self._stream
        return stream is not None and stream.stages == stages and stream.refusal is None

    def _end_stream(self, next_stages: list[Stage]) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()
        for name, stage in self._graph.encoders.items():
            if stage not in next_stages:
                self._graph.models.unload(name)
