"""The one thread that loads and runs models, so that they take turns on the device."""

import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import closing
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import TypeVar

from embedding_assets.compute.threads import Lane, result_of

T = TypeVar("T")

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3
_AHEAD = 2


class ModelThread:
    """Its callers have `meanwhile` called while they wait, and stop waiting if that raises."""

    def __init__(self) -> None:
        self.activity = ""
        """When no model runs, what keeps the thread: load, decode, write, or nothing."""

    @cached_property
    def _lane(self) -> Lane:
        return Lane("model")

    def _submit(self, activity: str, function: Callable[[], T]) -> Future[T]:
        def call() -> T:
            self.activity = activity
            try:
                return function()
            finally:
                self.activity = ""

        return self._lane.submit(call)

    def call(self, function: Callable[[], T], meanwhile: Callable[[], None] = lambda: None) -> T:
        future = self._submit("load", function)
        return result_of(future, meanwhile, _POLL_SECONDS)

    def iterate(
        self, values: Generator[T, None, None], meanwhile: Callable[[], None]
    ) -> Generator[T, None, None]:
        """Advance `values`, none of which is None, a little ahead of the reader. The thread takes
        other work as soon as it has made the last, which is what keeps the device fed."""
        ready: SimpleQueue[T | None] = SimpleQueue()
        room, stop = threading.Semaphore(_AHEAD), threading.Event()

        def produce() -> None:
            with closing(values):
                for value in values:
                    self.activity = "write"
                    room.acquire()
                    if stop.is_set():
                        return
                    self.activity = "decode"
                    ready.put(value)

        future = self._submit("decode", produce)
        future.add_done_callback(lambda _: ready.put(None))
        try:
            while True:
                try:
                    value = ready.get(timeout=_POLL_SECONDS)
                except Empty:
                    meanwhile()
                    continue
                if value is None:
                    return future.result()
                room.release()
                yield value
        finally:
            stop.set()
            room.release()
            if future.cancel():
                values.close()

    def close(self) -> None:
        """A batch that takes long is left to end by itself."""
        if lane := vars(self).pop("_lane", None):
            lane.close(time.monotonic() + _GRACE_SECONDS)
