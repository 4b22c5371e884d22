"""Hands shards out to Ray's actors. Each actor is a host with its own workers and model server."""

import os
import socket
import threading
from collections.abc import Generator
from contextlib import closing

from embedding_assets.compute.options import Compute
from embedding_assets.compute.ray_pool import RayPool
from embedding_assets.compute.remote import picklable_error
from embedding_assets.core.errors import DeviceError
from embedding_assets.execution.build_shard import Task
from embedding_assets.execution.engine import Engine
from embedding_assets.execution.events import (
    Ended,
    Event,
    Notice,
    Outcome,
    Progress,
    Report,
)
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.host import Host, workers_for
from embedding_assets.pipeline.pipeline import Pipeline


class RayEngine(Engine):
    """Builds partitions on Ray's actors. Ray is started, or joined, only when one is stale."""

    _pool: RayPool | None = None

    def close(self) -> None:
        super().close()
        if self._pool is not None:
            self._pool.close()

    def _events(self, tasks: list[Task], report: Report) -> Generator[Event, None, None]:
        graph, sent = self._graph, set()
        try:
            for task in tasks:
                state, stages = task.freshness(graph), map(graph.stage, task.stages)
                if not self._pool and all(state.version(s, task.partition) for s in stages):
                    yield from self._on_this_thread(task, report)
                    continue
                compute = graph.compute
                self._pool = self._pool or RayPool(compute, _Actor, graph.pipeline, compute)
                self._pool.submit(task)
                sent.add(task)
            while sent and self._pool:
                task, events = self._pool.next_result(lambda text: report(Notice(text)))
                if task in sent:  # Otherwise it is left over from a call that ended early.
                    sent.remove(task)
                    yield from [Ended(events)] if isinstance(events, Exception) else events
        finally:
            if self._pool is not None:
                self._pool.drop_waiting()


class _Actor:
    """Builds tasks inside a Ray actor, whose threads call it with several tasks at once."""

    def __init__(self, pipeline: Pipeline, compute: Compute, cores: int) -> None:
        self._graph = Graph(pipeline, compute.model_copy(update={"workers": cores}))
        self._name = f"{socket.gethostname()}, process {os.getpid()}"
        self._host: Host | None = None
        self._change, self._running, self._workers = threading.Condition(), 0, 1

    def ready(self) -> None:
        """Do nothing. A call to this returns once the actor has started."""

    def run(self, task: Task) -> list[Event] | DeviceError:
        """Return the task's events, or the error after which this actor must be replaced."""
        events: list[Event] = []
        try:
            host = self._enter(task)
            try:
                host.build(task, min(self._running, self._workers), events.append)
            finally:
                self._leave(host)
            events.append(Ended(None))
        except DeviceError as error:
            return error
        except Exception as error:
            events.append(Ended(picklable_error(error)))
        kept = (event for event in events if not isinstance(event, Progress))
        return [e._replace(worker=self._name) if isinstance(e, Outcome) else e for e in kept]

    def _enter(self, task: Task) -> Host:
        """Return a host for the task's stages, once the tasks of other stages have ended."""
        graph = self._graph
        with self._change:
            self._change.wait_for(
                lambda: not self._running or (self._host and self._host.stages == task.stages)
            )
            graph.store.open()
            if self._host is None or self._host.stages != task.stages:
                if self._host is not None:
                    self._host.close()
                self._workers = workers_for(
                    graph, 1 if task.is_alone else len(graph.store.shards())
                )
                self._host = Host(graph, task.stages, self._workers)
            self._running += 1
            return self._host

    def _leave(self, host: Host) -> None:
        with self._change:
            self._running -= 1
            self._change.notify_all()
            if not self._running:  # An actor is ended without notice, and must leave nothing.
                self._graph.models.servers.forget_failures()
                with closing(self._graph.store):
                    host.write_indexes()
