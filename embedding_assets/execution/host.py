"""Starts one machine's workers, and gives each task to an idle one."""

import threading
import time
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any

from embedding_assets.compute.child_process import ChildProcess
from embedding_assets.compute.remote import SharedObjects
from embedding_assets.core.errors import ProcessEndedError
from embedding_assets.core.threads import POLL_SECONDS, in_background
from embedding_assets.execution.build_shard import Task
from embedding_assets.execution.events import Event, Outcome, Report, Started
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.model_time import IdleWatch
from embedding_assets.execution.worker import Allotment, Stopped, Worker
from embedding_assets.stages.embed import EmbedStage

_IMAGES_WORTH_PROCESSES = 500
"""With fewer images, building them is quicker than starting worker processes."""
_TEXTS_PER_IMAGE = 40
"""This many samples with no image are about as much work as one image."""
_IMAGES_PER_VIDEO = 10
_DOWNLOADS_AT_ONCE = 16
"""Extra shards that download at once. A shard's slowest address takes a minute, in which other
shards can use the connections."""
_GRACE_SECONDS = 20


def workers_for(graph: Graph, shards: int) -> int:
    """Return how many workers should build the shards. A lone worker runs in the driver's
    process."""
    samples = graph.preprocess.dataset_size * shards / max(len(graph.store.shards()), 1)
    samples *= _IMAGES_PER_VIDEO if graph.spec.source.video_fields else 1
    work = samples if graph.spec.source.media_fields else samples / _TEXTS_PER_IMAGE
    return min(graph.compute.threads, shards) if work >= _IMAGES_WORTH_PROCESSES else 1


class Host:
    """Runs tasks on one machine's workers.

    `build` is called on up to `width` threads, which only wait while the workers do the work.
    Downloads run on those threads, because the limits for each web server count for the whole run.
    """

    def __init__(self, graph: Graph, stages: tuple[str, ...], workers: int) -> None:
        self._graph, self.stages, self._workers = graph, stages, workers
        self._downloads = graph.downloads is not None and graph.downloads.name in stages
        self.width = workers + _DOWNLOADS_AT_ONCE * self._downloads
        self._here, self._room = Worker(graph), threading.Semaphore(workers)
        self._processes: list[ChildProcess[Worker]] = []
        self._idle: list[ChildProcess[Worker]] = []
        self._at_work: dict[str, str] = {}
        """The stage that each shard is in, for as long as a worker holds its lock."""
        self._objects: dict[str, Any] = {"servers": graph.models.servers, "index": graph.index}
        self._shared = SharedObjects(self._objects) if workers > 1 else None
        self._is_stopped, self._watch = False, IdleWatch(self._why_idle)
        for name, stage in graph.encoders.items():
            if stage.name not in stages:
                graph.models.servers.unload(name)
        if self._shared:
            graph.models.servers.use_processes()
        if graph.models.servers.in_processes:
            in_background(self._load_the_first_model)

    def _load_the_first_model(self) -> None:
        """Load the first model while shards are read, if it has never run and so must be needed."""
        graph, stages = self._graph, map(self._graph.stage, self.stages)
        if first := next((s for s in stages if isinstance(s, EmbedStage) and s.uses_model), None):
            is_new = not any(first.column(name).folder.exists() for name in first.columns)
            if is_new and graph.index.is_empty(graph.models.fingerprint(first.encoder)):
                graph.preprocess.layout()  # Workers need this before they can decode.
                if not self._is_stopped:
                    graph.models.load(first.encoder)

    def build(self, task: Task, neighbours: int, report: Report) -> None:
        """Build a task, and return when it is done. `neighbours` is how many will run at once."""
        graph = self._graph
        allotment = Allotment(graph.store.scratch, graph.preprocess.dataset_size, neighbours)
        follow = partial(self._follow, task.partition, report)
        try:
            if self._downloads:
                self._here.build(task._replace(stages=task.stages[:1]), allotment, follow)
                task = task._replace(stages=task.stages[1:])
                del self._at_work[task.partition]
            if task.stages:
                build = self._build_in_child_process if self._shared else self._here.build
                with self._room:
                    build(task, allotment, follow)
        finally:
            self._at_work.pop(task.partition, None)

    def _build_in_child_process(self, task: Task, allotment: Allotment, report: Report) -> None:
        assert self._shared is not None
        if self._is_stopped:
            raise Stopped
        process, self._objects[task.partition] = self._idle_process(self._shared), report
        try:
            process.remote.build(task, allotment, self._shared.remote(task.partition).__call__)
        except BaseException as error:
            if isinstance(error, ProcessEndedError):  # This worker's, or a model server's.
                self._processes.remove(process)
                process.close()
            raise
        finally:
            del self._objects[task.partition]
            self._idle += [process] * (process in self._processes)

    def _idle_process(self, shared: SharedObjects) -> ChildProcess[Worker]:
        with suppress(IndexError):
            return self._idle.pop()
        graph, drivers = self._graph, (shared.remote("servers"), shared.remote("index"))
        make = partial(Worker.of, graph.pipeline, graph.compute, self._workers, *drivers)
        self._processes.append(process := ChildProcess(make, "A worker's process"))
        return process

    def _follow(self, partition: str, report: Report, event: Event) -> None:
        if isinstance(event, Started):
            self._at_work[partition] = event.stage
        elif isinstance(event, Outcome):
            report(event._replace(waits=self._watch.take()))
        else:
            report(event)

    def _why_idle(self) -> str:
        """Return what the model is waiting for, or "" if it is not waiting.

        The cause is the nearest active stage before the model, or else an active stage after it.
        """
        if activity := self._graph.models.servers.activity():
            return "load" if activity == "load" else ""
        names = set(self._at_work.values())
        stages = [self._graph.stage(name) for name in self.stages]
        last = max((n for n, stage in enumerate(stages) if stage.uses_model), default=-1)
        nearest_first = [*stages[: last + 1][::-1], *stages[last + 1 :][::-1]]
        nearest = next((stage for stage in nearest_first if stage.name in names), None)
        return "" if nearest is None else "decode" if nearest.uses_model else nearest.name

    def write_indexes(self) -> None:
        """Have each worker add its last shards to the exports' indexes, such as sizes.json."""
        for worker in (self._here, *(process.remote for process in self._idle)):
            worker.write_indexes()

    def stop(self) -> None:
        """Have the shards under way commit their finished rows, and wait for that."""
        self._is_stopped, deadline = True, time.monotonic() + _GRACE_SECONDS
        self._here.stop()
        for process in list(self._processes):
            in_background(process.remote.stop)
        while self._at_work and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 10)

    def close(self) -> None:
        wait([in_background(process.close) for process in list(self._processes)])
        self._watch.close()
        if self._shared:
            self._shared.close()
