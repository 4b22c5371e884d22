"""Following a run."""

from typing import NamedTuple

from embedding_assets.execution.summary import Summary
from embedding_assets.stages.base import BuildStats


class Outcome(NamedTuple):
    """A partition that is up to date, and what that took. `stats` is None if it already was."""

    stage: str
    partition: str
    version: str
    stats: BuildStats | None
    seconds: float
    worker: str = ""
    """The Ray worker that built it."""


class Observer:
    """Its methods are called on the thread that runs the stages."""

    def progress(self, stage: str, partition: str, done: int, total: int) -> None: ...

    def waiting(self, message: str) -> None: ...

    def warning(self, message: str) -> None: ...

    def planned(self, stages: list[str], partitions: int) -> None: ...

    def finished(self, outcome: Outcome) -> None: ...

    def summarised(self, summary: Summary) -> None: ...
