"""What a run reports as it goes. Whoever follows a run gives it a function that takes these."""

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


class Started(NamedTuple):
    """A worker holds a shard's lock, and begins on this stage."""

    stage: str


class Progress(NamedTuple):
    stage: str
    partition: str
    done: int
    total: int

    def __str__(self) -> str:
        return f"{self.stage}, shard {self.partition}: {self.done:,} of {self.total:,} done."


class Notice(NamedTuple):
    """A warning, or word that a worker waits for another job."""

    message: str
    is_wait: bool = False


class Ended(NamedTuple):
    """A task is over."""

    error: BaseException | None


class Scanned(NamedTuple):
    seconds: float


class Planned(NamedTuple):
    """These stages are about to be built, in this many partitions."""

    stages: list[str]
    partitions: int


Event: TypeAlias = Scanned | Planned | Started | Progress | Notice | Outcome | Ended | Summary
Report: TypeAlias = Callable[[Event], None]


def ignore_event(event: Event) -> None:
    """The `Report` of a run that nobody follows."""
