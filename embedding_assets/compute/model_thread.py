"""The one thread that loads and runs a device's models, so that they take turns on it."""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from embedding_assets.compute.threads import in_background, settle

T = TypeVar("T")

_GRACE_SECONDS = 3


class ModelThread:
    """Runs calls in the order given. Unlike an executor's thread, it does not keep the process
    from ending, so a call that hangs cannot defeat Ctrl-C."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._ended, self._is_closed = in_background(self._work), False

    def _work(self) -> None:
        while (call := self._calls.get()) is not None:
            call()
            del call  # It may be all that holds a model in memory.

    def call(self, function: Callable[[], T]) -> T:
        """Run `function` on the thread, and wait for its result."""
        if self._is_closed:
            raise CancelledError
        future: Future[T] = Future()
        self._calls.put(partial(settle, future, function))
        return future.result()

    def close(self) -> None:
        """End the thread. A batch that takes long is left to end by itself."""
        self._is_closed = True
        self._calls.put(None)
        wait([self._ended], _GRACE_SECONDS)
