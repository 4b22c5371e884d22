"""The events that a run reports as it goes. A caller receives them through a `Report` function."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from embedding_assets.execution.summary import Summary
from embedding_assets.stages.base import BuildStats


class Outcome(NamedTuple):
    """Reports that a partition of a stage is up to date. `stats` is None if it already was."""

    stage: str
    partition: str
    version: str
    stats: BuildStats | None
    seconds: float
    metadata: Mapping[str, Any]
    waits: Mapping[str, float] = {}
    """The seconds for which the model stood idle since the last outcome, by cause."""
    worker: str = ""
    """The Ray worker that built the partition."""
    ended: float = 0
    """When the stage ended, as a Unix timestamp."""


class Started(NamedTuple):
    """Reports that a worker holds a shard's lock and is starting a stage."""

    stage: str


class Progress(NamedTuple):
    """Reports how many steps of a partition's build are done."""

    stage: str
    partition: str
    done: int
    total: int

    def __str__(self) -> str:
        return f"{self.stage}, shard {self.partition}: {self.done:,} of {self.total:,} done."


class Notice(NamedTuple):
    """Carries a warning, or a message that a worker is waiting for another job."""

    message: str
    is_wait: bool = False


class Ended(NamedTuple):
    """Reports that a task is over, with its error if it failed."""

    error: BaseException | None


class Scanned(NamedTuple):
    """Reports that the scan of the source has ended."""

    seconds: float


class Planned(NamedTuple):
    """Reports which stages are about to be built, and in how many partitions."""

    stages: list[str]
    partitions: int


Event: TypeAlias = Scanned | Planned | Started | Progress | Notice | Outcome | Ended | Summary
Report: TypeAlias = Callable[[Event], None]


def ignore_event(event: Event) -> None:
    """Discard the event. This is the `Report` of a run that nobody follows."""
