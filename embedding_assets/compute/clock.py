"""Measures the time spent on each activity, such as reading or decoding."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Clock:
    """Adds up the seconds of each activity over all threads, so the total can exceed elapsed
    time."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Clock, (), {"seconds": self.seconds}

    def add(self, activity: str, seconds: float) -> None:
        with self._lock:
            self.seconds[activity] += seconds

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add(activity, time.perf_counter() - start)
