"""Shows a run's progress on standard error, and collects the totals for its closing summary."""

import time
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn
from rich.progress import Progress as Bars

from embedding_assets.cli.terminal import remark
from embedding_assets.core.references import ColumnName
from embedding_assets.execution.events import (
    Event,
    Notice,
    Outcome,
    Planned,
    Progress,
)
from embedding_assets.execution.model_time import ModelTime
from embedding_assets.execution.summary import Summary

_LINE_SECONDS = 30


def _merge(spans: list[tuple[float, float]], start: float, end: float) -> float:
    """Merge a time span into sorted, disjoint `spans`. Return the seconds newly covered."""
    first = bisect_left(spans, start, key=lambda span: span[1])
    stop = bisect_right(spans, end, key=lambda span: span[0])
    if touched := spans[first:stop]:
        start, end = min(start, touched[0][0]), max(end, touched[-1][1])
    spans[first:stop] = [(start, end)]
    return end - start - sum(b - a for a, b in touched)


class RunProgress:
    """Receives a run's events, shows its progress, and adds up the totals.

    A terminal gets progress bars. Any other output gets an occasional line.
    """

    def __init__(self) -> None:
        self.summary = Summary()
        self.model_time = ModelTime()
        self.computed: Counter[ColumnName] = Counter()
        self.computed_items: Counter[ColumnName] = Counter()
        self.written: Counter[str] = Counter()
        """For each stage, the work done in the stage's own unit, such as files or rows."""
        self.seconds: defaultdict[str, defaultdict[str, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        """For each stage, its elapsed seconds (`total`), and its threads' seconds by activity."""
        self._spans: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        console = Console(stderr=True)
        self._bars = Bars(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=console,
            disable=not console.is_terminal,
            transient=True,
            redirect_stdout=False,
        )
        self._tasks: dict[str, TaskID] = {}
        self._finished: Counter[str] = Counter()
        self._spoke = time.monotonic()
        self._warned: set[str] = set()

    def reused(self, column: ColumnName) -> int:
        """Return how many of a stored column's samples this run did not have to compute."""
        return self.summary.stored[column] - self.computed[column]

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def __call__(self, event: Event) -> None:
        self.model_time.add(event)
        match event:
            case Planned(stages, partitions):
                for stage in stages:
                    self._tasks[stage] = self._bars.add_task(stage, total=partitions, detail="")
            case Progress(stage, partition, done, total) if not self._bars.disable:
                completed = self._finished[stage] + min(done / max(total, 1), 0.99)
                self._show(stage, completed, f"shard {partition}: {done:,} of {total:,}")
            case Progress() if time.monotonic() - self._spoke > _LINE_SECONDS:
                self._spoke = time.monotonic()
                remark(str(event))
            case Notice(message, is_wait=True):
                remark(message)
            case Notice(message) if message not in self._warned:
                self._warned.add(message)
                remark(f"warning: {message}")
            case Outcome():
                self._count(event)
            case Summary():
                self.summary = event

    def _show(self, stage: str, completed: float, detail: str) -> None:
        if stage in self._tasks:
            self._bars.update(self._tasks[stage], completed=completed, detail=detail)

    def _count(self, outcome: Outcome) -> None:
        stage = outcome.stage
        self._finished[stage] += 1
        self._show(stage, self._finished[stage], "")
        if (stats := outcome.stats) is not None:
            self.computed.update({column: rows.computed for column, rows in stats.rows.items()})
            self.computed_items.update({column: rows.items for column, rows in stats.rows.items()})
            self.written[stage] += stats.done
            added = _merge(self._spans[stage], outcome.ended - outcome.seconds, outcome.ended)
            for activity, seconds in {"total": added, **stats.clock.seconds}.items():
                self.seconds[stage][activity] += seconds
