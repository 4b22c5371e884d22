"""Following a run: progress on standard error, and the totals for its closing summary."""

import time
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

from embedding_assets.cli.terminal import remark
from embedding_assets.core.references import ColumnName
from embedding_assets.execution.model_time import ModelTime
from embedding_assets.execution.observer import Observer, Outcome
from embedding_assets.execution.summary import Summary

_LINE_SECONDS = 30


def _merge(spans: list[tuple[float, float]], start: float, end: float) -> float:
    """Add to ordered spans that do not overlap. Returns the seconds that none had covered."""
    first = bisect_left(spans, start, key=lambda span: span[1])
    stop = bisect_right(spans, end, key=lambda span: span[0])
    if touched := spans[first:stop]:
        start, end = min(start, touched[0][0]), max(end, touched[-1][1])
    spans[first:stop] = [(start, end)]
    return end - start - sum(b - a for a, b in touched)


class RunProgress(Observer):
    """Bars on a terminal; elsewhere, a line now and then."""

    def __init__(self) -> None:
        self.summary = Summary()
        self.model_time = ModelTime()
        self.computed: Counter[ColumnName] = Counter()
        self.written: Counter[str] = Counter()
        """Per stage, its own count of work done."""
        self.seconds: defaultdict[str, defaultdict[str, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        """Per stage, for how long it was at work (`total`), and its threads' time by activity."""
        self._spans: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        console = Console(stderr=True)
        self._bars = Progress(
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

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def scanned(self, seconds: float) -> None:
        self.model_time.scan_seconds += seconds

    def planned(self, stages: list[str], partitions: int) -> None:
        for stage in stages:
            self._tasks[stage] = self._bars.add_task(stage, total=partitions, detail="")

    def progress(self, stage: str, partition: str, done: int, total: int) -> None:
        detail = f"shard {partition}: {done:,} of {total:,}"
        if stage in self._tasks:
            completed = self._finished[stage] + min(done / max(total, 1), 0.99)
            self._bars.update(self._tasks[stage], completed=completed, detail=detail)
        if self._bars.disable and time.monotonic() - self._spoke > _LINE_SECONDS:
            self._spoke = time.monotonic()
            remark(f"{stage}, {detail}")

    def waiting(self, message: str) -> None:
        remark(message)

    def warning(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            remark(f"warning: {message}")

    def finished(self, outcome: Outcome) -> None:
        stage = outcome.stage
        self.model_time.add(outcome)
        self._finished[stage] += 1
        if stage in self._tasks:
            self._bars.update(self._tasks[stage], completed=self._finished[stage], detail="")
        if (stats := outcome.stats) is not None:
            self.computed.update({column: rows.computed for column, rows in stats.rows.items()})
            self.written[stage] += stats.done
            added = _merge(self._spans[stage], outcome.ended - outcome.seconds, outcome.ended)
            for activity, seconds in {"total": added, **stats.clock.seconds}.items():
                self.seconds[stage][activity] += seconds

    def summarised(self, summary: Summary) -> None:
        self.summary = summary
