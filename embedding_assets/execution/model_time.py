"""Measures for what share of a run the model was busy, and what it waited for."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from embedding_assets.core.threads import in_background
from embedding_assets.execution.events import Event, Outcome, Scanned

_LOOK_SECONDS = 0.05
_STARVED_SECONDS = 30
_WORDS = {
    "load": "loading",
    "decode": "reading and decoding",
    "preprocessed_hdf5": "preprocessing",
    "raw_manifest": "hashing files",
    "scan": "the scan",
    "other": "start-up and bookkeeping",
}


class IdleWatch:
    """Adds up the model's idle time by cause, by polling `why_idle` many times a second.

    `why_idle` returns the cause, or "" if the model is not waiting.
    """

    def __init__(self, why_idle: Callable[[], str]) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._ended = in_background(lambda: self._watch(why_idle))

    def _watch(self, why_idle: Callable[[], str]) -> None:
        last = time.perf_counter()
        while not self._closed.wait(_LOOK_SECONDS):
            before, last = last, time.perf_counter()
            with self._lock:
                if cause := why_idle():
                    self._seconds[cause] += last - before

    def take(self) -> dict[str, float]:
        """Return the idle seconds by cause since the last call."""
        with self._lock:
            taken, self._seconds = self._seconds, defaultdict(float)
        return dict(taken)

    def close(self) -> None:
        self._closed.set()
        self._ended.result()


class ModelShare(NamedTuple):
    """Says how long the model was busy during a run, and how long it waited for each cause."""

    run_seconds: float
    busy_seconds: float
    """The seconds for which the model ran. With several devices, this is their mean."""
    waited_for: dict[str, float]
    """The idle seconds by cause, longest first. `other` is start-up, planning and Dagster's
    work."""

    @property
    def busy_share(self) -> float:
        return min(1, self.busy_seconds / self.run_seconds)

    @property
    def was_starved(self) -> bool:
        """Whether the model spent much of a long run waiting for inputs or for other stages."""
        waited = sum(s for cause, s in self.waited_for.items() if cause not in ("load", "other"))
        return waited > max(_STARVED_SECONDS, 0.25 * self.run_seconds)

    def __str__(self) -> str:
        waits = [f"{_WORDS.get(c, c)} {s:.1f} s" for c, s in self.waited_for.items() if s >= 0.05]
        busy = f"The model was busy for {self.busy_share:.0%} of {self.run_seconds:.1f} s."
        return f"{busy} It waited for: {', '.join(waits)}." if waits else busy


class ModelTime:
    """Adds up the model's busy and idle time from a run's events. Make it when the run starts."""

    def __init__(self) -> None:
        self._start, self._busy, self._scan = time.perf_counter(), 0.0, 0.0
        self._waits: Counter[str] = Counter()
        self._devices: set[tuple[str, int]] = set()
        """The servers that have run a model, each by its Ray actor and its number."""

    def add(self, event: Event) -> None:
        if isinstance(event, Scanned):
            self._scan += event.seconds
        elif isinstance(event, Outcome):
            self._waits.update(event.waits)
            if event.stats is not None:
                self._busy += event.stats.clock.seconds.get("model", 0)
                self._devices.update((event.worker, server) for server in event.stats.servers)

    def share(self) -> ModelShare | None:
        """Return the totals so far, or None if no model has run."""
        if not self._devices:
            return None
        seconds, busy = time.perf_counter() - self._start, self._busy / len(self._devices)
        hosts = len({host for host, _ in self._devices})
        waits = {cause: spent / hosts for cause, spent in self._waits.items()}
        waits["scan"] = self._scan
        waits["other"] = seconds - busy - sum(waits.values())
        longest_first = sorted(waits.items(), key=lambda entry: -entry[1])
        return ModelShare(
            seconds, busy, {cause: spent for cause, spent in longest_first if spent > 0}
        )
