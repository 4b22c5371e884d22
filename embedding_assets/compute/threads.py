"""Overlap with bounded buffers. Pillow, tokenizers, hashing and torch all release the GIL."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import repeat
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
