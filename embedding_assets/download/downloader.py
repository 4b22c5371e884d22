"""Runs the HTTP client's event loop on a thread that all the shards of a process share."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from embedding_assets.core.threads import result_of
from embedding_assets.download.options import DownloadOptions

if TYPE_CHECKING:
    from embedding_assets.download.client import Client

T = TypeVar("T")

_MOST_TASKS = 2048
"""The most concurrent tasks of one shard. There are many more tasks than connections, because some
wait for their host or for a retry."""
_TICK_SECONDS = 0.1


class Downloader:
    """Lets synchronous code use the async `Client`. The loop's thread starts at first use."""

    def __init__(self, options: DownloadOptions, threads: int) -> None:
        self._options, self._threads, self._lock = options, threads, threading.Lock()
        self._running: tuple[asyncio.AbstractEventLoop, Client] | None = None

    def _start(self) -> tuple[asyncio.AbstractEventLoop, "Client"]:
        from embedding_assets.download.client import Client

        async def make() -> Client:
            return Client(self._options, self._threads)

        def run() -> None:
            loop.run_forever()
            loop.close()

        loop = asyncio.new_event_loop()
        # Each look-up of a name takes a thread, and a dead name keeps it for seconds.
        loop.set_default_executor(ThreadPoolExecutor(self._options.connections, "embedding-assets"))
        threading.Thread(target=run, name="embedding-assets download", daemon=True).start()
        return loop, asyncio.run_coroutine_threadsafe(make(), loop).result()

    def run(self, work: Callable[["Client"], Awaitable[T]], tick: Callable[[], None]) -> T:
        """Run `work` on the event loop, and return its result.

        Meanwhile `tick` is called regularly on the calling thread. If `tick` raises, the work is
        cancelled.
        """
        with self._lock:
            loop, client = self._running = self._running or self._start()

        async def working() -> T:
            return await work(client)

        future = asyncio.run_coroutine_threadsafe(working(), loop)
        return result_of(future, tick, _TICK_SECONDS)

    def close(self) -> None:
        with self._lock:
            running, self._running = self._running, None
        if running is not None:
            loop, client = running
            asyncio.run_coroutine_threadsafe(client.close(), loop).result()
            loop.call_soon_threadsafe(loop.stop)


async def for_each(values: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    """Run `work` on all values, many at a time. The first error cancels the rest."""
    pending = list(values)[::-1]

    async def worker() -> None:
        while pending:
            await work(pending.pop())

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(len(pending), _MOST_TASKS)):
                group.create_task(worker())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
