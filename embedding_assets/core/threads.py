"""Helpers that overlap work on threads, with bounded buffers.

Threads help because Pillow, tokenizers, hashing and torch all release the GIL.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from queue import Empty, SimpleQueue
from threading import Event, Lock, Semaphore, Thread
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_GRACE_SECONDS = 3
POLL_SECONDS = 0.1
"""How often a waiting thread wakes, to see whether the run is to stop."""


def in_order(
    function: Callable[[T], R], values: Iterable[T], threads: int, ahead: int | None = None
) -> Generator[R, None, None]:
    """Map `function` over `values` on `threads` threads, and yield the results in order.

    At most `ahead` results are computed ahead of the caller. With no threads, the calls run on the
    caller's thread. Closing the generator waits for the running calls and drops the rest.
    """
    if not threads:
        yield from map(function, values)
        return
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


def in_chunks(
    function: Callable[[Sequence[T]], list[R]], values: Sequence[T], threads: int, most: int = 16
) -> Generator[R, None, None]:
    """Map like `in_order`, but give `function` up to `most` values in each call.

    Handing a single value to a thread can cost more than the work on that value.
    """
    size = max(1, min(most, len(values) // (4 * threads)))
    chunks = (values[start : start + size] for start in range(0, len(values), size))
    with closing(in_order(function, chunks, threads, 2 * threads)) as results:
        for chunk in results:
            yield from chunk


def result_of(future: Future[R], meanwhile: Callable[[], object], seconds: float) -> R:
    """Wait for a future's result, and call `meanwhile` every `seconds` during the wait.

    If `meanwhile` raises, the future is cancelled.
    """
    try:
        while not wait([future], seconds).done:
            meanwhile()
        return future.result()
    finally:
        future.cancel()


def settle(future: Future[R], function: Callable[[], R]) -> None:
    """Give `future` the result of `function`, or the error that it raises."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


def in_background(function: Callable[[], R]) -> Future[R]:
    """Call `function` on a new thread that does not keep the process from ending."""
    future: Future[R] = Future()
    Thread(target=settle, args=(future, function), name="embedding-assets", daemon=True).start()
    return future


def interleaved(
    generators: Iterator[Generator[R, None, None]], at_once: int, meanwhile: Callable[[], None]
) -> Generator[R, None, None]:
    """Advance `at_once` of the generators on threads, and yield their values as they come.

    `meanwhile` is called while no value is ready, and may raise to stop the wait.
    """
    ready: SimpleQueue[Future[None] | tuple[R]] = SimpleQueue()
    taking, room, stop = Lock(), Semaphore(at_once), Event()

    def take() -> Generator[R, None, None] | None:
        with taking:
            return None if stop.is_set() else next(generators, None)

    def work() -> None:
        while (values := take()) is not None:
            with closing(values):
                for value in values:
                    room.acquire()
                    if stop.is_set():
                        return
                    ready.put((value,))

    for _ in range(working := at_once):
        in_background(work).add_done_callback(ready.put)
    try:
        while working:
            try:
                arrived = ready.get(timeout=POLL_SECONDS)
            except Empty:
                meanwhile()
                continue
            if isinstance(arrived, Future):
                arrived.result()
                working -= 1
            else:
                room.release()
                yield arrived[0]
    finally:
        stop.set()
        room.release(at_once)
        with taking:  # The caller may close what `generators` reads, once no thread is in it.
            pass


class CallingThread:
    """A daemon thread that runs calls in the order given.

    Unlike an executor's thread, it does not keep the process from ending, so a call that hangs
    cannot defeat Ctrl-C.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._ended, self._is_closed = in_background(self._work), False

    def _work(self) -> None:
        while (call := self._calls.get()) is not None:
            call()
            del call  # It may be all that holds a model in memory.

    def call(self, function: Callable[[], R]) -> R:
        """Run `function` on the thread, and wait for its result."""
        if self._is_closed:
            raise CancelledError
        future: Future[R] = Future()
        self._calls.put(partial(settle, future, function))
        return future.result()

    def close(self) -> None:
        """End the thread. A call that takes long is left to end by itself."""
        self._is_closed = True
        self._calls.put(None)
        wait([self._ended], _GRACE_SECONDS)
