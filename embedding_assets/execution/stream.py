"""Shards flowing through stages, so that the model works on one while others come and go.

Each stage has a lane of threads that takes shards in order. An encoder's lane is two wide: while
one shard has the model's thread, the next has its first batches made, and follows with no gap.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial

from embedding_assets.compute.threads import Lane
from embedding_assets.execution.builder import Builder, throttled
from embedding_assets.execution.freshness import Freshness, Versions
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.model_time import IdleWatch
from embedding_assets.execution.observer import Observer, Outcome
from embedding_assets.execution.stage_helpers import StageHelpers
from embedding_assets.execution.summary import NothingUsableError
from embedding_assets.stages.base import BuildStats, Stage
from embedding_assets.stages.embed import EmbedStage
from embedding_assets.stages.export import ExportStage
from embedding_assets.stages.pixel_spool import PixelSpool
from embedding_assets.store import tables
from embedding_assets.store.samples import ShardFacts

_GRACE_SECONDS = 20
_ENCODER_WIDTH = 2


class Stopped(BaseException):
    """Raised in a stage's thread when its stream is closed. Like Ctrl-C, it is no error."""


@dataclass
class Job:
    """One shard's way through the stages. `ended` raises what stopped it."""

    partition: str
    state: Freshness
    observer: Observer
    passed: int = 0
    outcomes: deque[Outcome] = field(default_factory=deque)
    ended: Future[None] = field(default_factory=Future)
    spool: PixelSpool = field(default_factory=PixelSpool)
    held: ExitStack = field(default_factory=ExitStack)


class Stream:
    def __init__(self, graph: Graph, stages: Sequence[Stage], shards: int | None = None) -> None:
        """`shards` is how many will be added. If given, each model is unloaded after the last."""
        graph.store.open()
        self.stages, self._graph, self._shards = list(stages), graph, shards
        self._helpers = StageHelpers(graph, shards)
        self._builder = Builder(graph, self._helpers.build)
        widths = [_ENCODER_WIDTH if s.uses_model else self._helpers.width(s) for s in stages]
        self._entrance = Lane("locks")
        self._lanes = [Lane(s.name, width) for s, width in zip(stages, widths, strict=True)]
        self.window = sum(widths) + 1
        """The most shards under way at once."""
        self._change = threading.Condition()
        self._under_way: dict[int, float] = {}
        """Each job's share of the room for local copies of objects."""
        self._active, self._passed = Counter[Stage](), Counter[Stage]()
        self._stopped = False
        self.refusal: NothingUsableError | None = None
        """Once an export has kept its files, it does so for the shards behind too."""
        self._idle = IdleWatch(self._why_idle)

    def add(self, partition: str, observer: Observer, settled: Versions) -> Job:
        """`observer` is called on the lanes' threads. `settled` spares each shard a look at all."""
        job = Job(partition, Freshness(self._graph.store, settled), observer)
        self._entrance.submit(partial(self._step, job, -1))
        return job

    def _step(self, job: Job, position: int) -> None:
        try:
            self._check()
            self._enter(job) if position < 0 else self._update(job, position)
        except BaseException as error:
            self._leave(job, self.stages[job.passed :], error)
            return
        with self._change:
            if goes_on := position + 1 < len(self.stages) and not self._stopped:
                self._lanes[position + 1].submit(partial(self._step, job, position + 1))
        if not goes_on:
            self._leave(job, (), Stopped() if self._stopped else None)

    def _check(self) -> None:
        if self._stopped:
            raise Stopped

    def _enter(self, job: Job) -> None:
        """The shard's lock is held through all its stages, so each need check only its own work."""
        share = self._share_of_the_cache(job.partition)

        def has_room() -> bool:
            shares = self._under_way.values()
            return not shares or (len(shares) < self.window and sum(shares) + share <= 0.5)

        with self._change:
            self._change.wait_for(lambda: self._stopped or has_room())
            self._under_way[id(job)] = share
        self._check()
        job.held.enter_context(closing(job.spool))
        job.held.enter_context(self._builder.lock(job.partition, job.observer))

    def _share_of_the_cache(self, partition: str) -> float:
        """A shard's images must stay cached until its last stage."""
        graph = self._graph
        if graph.spec.source.root(graph.pipeline.locate).is_local:
            return 0
        listing = tables.read_header(graph.store.listing(partition), ShardFacts)
        return listing.facts.bytes / (graph.compute.cache_gb * 1e9) if listing else 0

    def _update(self, job: Job, position: int) -> None:
        stage, later = self.stages[position], self.stages[position + 1 :]
        report = throttled(partial(job.observer.progress, stage.name, job.partition))

        def progress(done: int, total: int) -> None:
            self._check()
            report(done, total)

        stats = BuildStats(progress, job.observer.warning, self._check, later, job.spool)
        if self.refusal is not None and isinstance(stage, ExportStage):
            raise self.refusal
        with self._change:
            self._active[stage] += 1
        try:
            outcome = self._builder.update(stage, job.partition, job.state, stats)
        except NothingUsableError as refusal:
            self.refusal = refusal
            raise
        finally:
            with self._change:
                self._active[stage] -= 1
        if not any(other.uses_model for other in later):
            job.spool.close()
        job.outcomes.append(outcome := outcome._replace(waits=self._idle.take()))
        job.observer.finished(outcome)
        job.passed += 1
        self._pass(stage)

    def _pass(self, stage: Stage) -> None:
        with self._change:
            self._passed[stage] += 1
            was_last = self._passed[stage] == self._shards
        if was_last and isinstance(stage, EmbedStage):
            self._graph.models.unload(stage.encoder)

    def _leave(self, job: Job, skipped: Sequence[Stage], error: BaseException | None) -> None:
        try:
            job.held.close()
            for stage in skipped:
                self._pass(stage)
        except Exception as late:
            error = error or late
        with self._change:
            self._under_way.pop(id(job), None)
            self._change.notify_all()
        job.ended.set_exception(error) if error else job.ended.set_result(None)

    def _why_idle(self) -> str:
        """What the model waits for: the nearest work on its way in, or else work on the way out."""
        models = self._graph.models
        if models.is_running():
            return ""
        if models.thread.activity:
            return models.thread.activity
        active = [stage for stage in reversed(self.stages) if self._active[stage]]
        last = max((n for n, stage in enumerate(self.stages) if stage.uses_model), default=-1)
        incoming = [stage for stage in active if stage in self.stages[: last + 1]]
        nearest = next(iter(incoming or active), None)
        return "" if nearest is None else "decode" if nearest.uses_model else nearest.name

    def close(self) -> None:
        """Shards under way commit their finished rows and stop."""
        with self._change:
            self._stopped = True
            self._change.notify_all()
        self._entrance.close(time.monotonic() + 1)  # It may be waiting for another job's lock.
        deadline = time.monotonic() + _GRACE_SECONDS
        for lane in self._lanes:
            lane.close(deadline)
        self._idle.close()
        self._helpers.close()
