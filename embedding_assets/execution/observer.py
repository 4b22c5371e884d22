"""What workers report, and the observer that follows a run."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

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
    previews: Mapping[str, str] = {}
    """Markdown for Dagster to show, by title."""


class Started(NamedTuple):
    """A worker holds a shard's lock, and begins on this stage."""

    stage: str


class Progress(NamedTuple):
    stage: str
    partition: str
    done: int
    total: int


class Notice(NamedTuple):
    """A warning, or word that a worker waits for another job."""

    message: str
    is_wait: bool = False


class Ended(NamedTuple):
    """A task is over."""

    error: BaseException | None


Event: TypeAlias = Outcome | Started | Progress | Notice | Ended
Report: TypeAlias = Callable[[Event], None]


class Observer:
    """Its methods are called on the thread that drives the run; `waiting`, on any."""

    def scanned(self, seconds: float) -> None: ...

    def progress(self, stage: str, partition: str, done: int, total: int) -> None: ...

    def waiting(self, message: str) -> None: ...

    def warning(self, message: str) -> None: ...

    def planned(self, stages: list[str], partitions: int) -> None: ...

    def finished(self, outcome: Outcome) -> None: ...

    def summarised(self, summary: Summary) -> None: ...

    def hear(self, event: Event) -> None:
        """Call the method that a worker's event is for."""
        if isinstance(event, Outcome):
            self.finished(event)
        elif isinstance(event, Progress):
            self.progress(*event)
        elif isinstance(event, Notice):
            (self.waiting if event.is_wait else self.warning)(event.message)
