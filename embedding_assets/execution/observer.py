"""Following a run."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from embedding_assets.execution.summary import Summary
from embedding_assets.stages.base import BuildStats


class Outcome(NamedTuple):
    """A partition that is up to date, and what that took. `stats` is None if it already was."""

    stage: str
    partition: str
    version: str
    stats: BuildStats | None
    seconds: float
    metadata: Mapping[str, Any]
    waits: Mapping[str, float] = {}
    """The seconds for which the model stood idle since the last outcome, by cause."""
    worker: str = ""
    """The Ray worker that built it."""
    ended: float = 0
    """When its `seconds` ended, by the calendar's clock."""


class Observer:
    """Its methods are called on the thread that drives the run; `waiting`, on any."""

    def scanned(self, seconds: float) -> None: ...

    def progress(self, stage: str, partition: str, done: int, total: int) -> None: ...

    def waiting(self, message: str) -> None: ...

    def warning(self, message: str) -> None: ...

    def planned(self, stages: list[str], partitions: int) -> None: ...

    def finished(self, outcome: Outcome) -> None: ...

    def summarised(self, summary: Summary) -> None: ...


class Inbox(Observer):
    """Keeps what a stream's threads report, for the thread that drives the run."""

    def __init__(self) -> None:
        self._news: SimpleQueue[Callable[[Observer], None]] = SimpleQueue()

    def progress(self, stage: str, partition: str, done: int, total: int) -> None:
        self._news.put(lambda observer: observer.progress(stage, partition, done, total))

    def waiting(self, message: str) -> None:
        self._news.put(lambda observer: observer.waiting(message))

    def warning(self, message: str) -> None:
        self._news.put(lambda observer: observer.warning(message))

    def finished(self, outcome: Outcome) -> None:
        self._news.put(lambda observer: observer.finished(outcome))

    def wake(self) -> None:
        self._news.put(lambda _: None)

    def pass_on(self, observer: Observer, *, wait: bool) -> None:
        with suppress(Empty):
            # A signal that reaches another thread is handled only when this one wakes.
            self._news.get(wait, 0.2)(observer)
        while not self._news.empty():
            self._news.get()(observer)
