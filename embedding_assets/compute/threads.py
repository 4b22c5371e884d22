"""Overlap with bounded buffers. Pillow, tokenizers, hashing and torch all release the GIL."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import repeat
from queue import SimpleQueue
from threading import Thread
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_order(
    function: Callable[[T], R], values: Iterable[T], threads: int, ahead: int | None = None
) -> Generator[R, None, None]:
    """`map` on `threads` threads, at most `ahead` results in front of the reader.

    Closing the generator waits for the running calls and drops the rest.
    """
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads, "embedding-assets")
    try:
        for value in values:
            pending.append(pool.submit(function, value))
            if len(pending) > (ahead or 4 * threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_ahead(values: Iterator[T], ahead: int) -> Generator[T, None, None]:
    """Advance `values`, none of which is None, on another thread."""
    with closing(in_order(lambda _: next(values, None), repeat(None), 1, ahead)) as results:
        for value in results:
            if value is None:
                return
            yield value


def in_chunks(
    function: Callable[[Sequence[T]], list[R]], values: Sequence[T], threads: int, most: int = 16
) -> Generator[R, None, None]:
    """`in_order` for a function of several values, as handing one over costs more than some do."""
    size = max(1, min(most, len(values) // (4 * threads)))
    chunks = (values[start : start + size] for start in range(0, len(values), size))
    with closing(in_order(function, chunks, threads, 2 * threads)) as results:
        for chunk in results:
            yield from chunk


def result_of(future: Future[R], meanwhile: Callable[[], object], seconds: float) -> R:
    """`meanwhile` is called that often during the wait. If it raises, the future is cancelled."""
    try:
        while not wait([future], seconds).done:
            meanwhile()
        return future.result()
    finally:
        future.cancel()


class Lane:
    """Threads that take calls in the order given. Unlike an executor's, they do not keep the
    process from ending, so a call that hangs cannot defeat Ctrl-C."""

    def __init__(self, name: str, width: int = 1) -> None:
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads = [
            Thread(target=self._work, name=f"embedding-assets {name}", daemon=True)
            for _ in range(width)
        ]
        for thread in self._threads:
            thread.start()

    def _work(self) -> None:
        while (call := self._calls.get()) is not None:
            call()
            del call  # It may be all that holds a model in memory.

    def submit(self, function: Callable[[], R]) -> Future[R]:
        future: Future[R] = Future()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)

        self._calls.put(call)
        return future

    def close(self, deadline: float) -> None:
        """Wait for the calls so far, until `time.monotonic` reaches `deadline`."""
        for _ in self._threads:
            self._calls.put(None)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
