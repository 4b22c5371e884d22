"""One process's HTTP client: its limits on connections, its redirects and its back-off."""

import asyncio
import random
import socket
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from importlib.metadata import version
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

import aiohttp
from yarl import URL

from embedding_assets.download import failures, guard, headers
from embedding_assets.download.failures import DownloadError
from embedding_assets.download.options import DownloadOptions

T = TypeVar("T")

_REDIRECTS = (301, 302, 303, 307, 308)
_LONGEST_PAUSE = 60
"""Seconds. A host that asks for more is left to a later run."""
_ROUNDS_OF_SILENCE = 3
"""After so many time-outs on each of its connections, a host's other addresses fail untried."""


class Body(NamedTuple):
    data: bytes
    opt_out: str


Keep = Callable[[Body], Awaitable[None]]


class _Host:
    """It lives for as long as a request waits for it."""

    def __init__(self, connections: int) -> None:
        self.slots = asyncio.Semaphore(connections)
        self.waiting = self.timeouts = 0


class Client:
    """Made and used on one event loop."""

    def __init__(self, options: DownloadOptions, threads: int) -> None:
        self._cores = asyncio.Semaphore(threads)
        self._options, self._slots = options, asyncio.Semaphore(options.connections)
        self._hosts: WeakValueDictionary[URL, _Host] = WeakValueDictionary()
        self._paused: dict[URL, float] = {}
        self._answering: deque[URL] = deque(maxlen=8)
        self._last_answer = 0.0
        connector = aiohttp.TCPConnector(
            limit=0,  # A wait in its pool would count towards the time-out.
            keepalive_timeout=3,
            resolver=aiohttp.ThreadedResolver(),
            socket_factory=None if options.allow_private else guard.public_socket,
        )
        contact = f" (+{options.contact})" if options.contact else ""
        agent = f"{headers.AGENT}/{version('embedding-assets')}{contact}"
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            # Naming no format keeps a host from converting the image.
            headers={"User-Agent": agent, "Accept": "*/*", "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(),
            max_field_size=1 << 16,
        )

    async def close(self) -> None:
        await self._session.close()

    async def on_a_core(self, work: Callable[[], T]) -> T:
        """For what would hold up the loop."""
        async with self._cores:
            return await asyncio.to_thread(work)

    async def fetch(self, address: str, keep: Keep) -> None:
        """`keep` runs while the connection's slot is held, which bounds the bytes in memory."""
        options, url, tried = self._options, guard.web_address(address), 0
        while True:
            tried += 1
            try:
                return await self._follow(url, keep)
            except DownloadError as error:
                if not error.is_transient or tried == options.tries or error.wait > _LONGEST_PAUSE:
                    raise
            pause = options.backoff_seconds * 2 ** (tried - 1) * random.uniform(1, 1.5)
            await asyncio.sleep(min(pause, _LONGEST_PAUSE))

    async def _follow(self, url: URL, keep: Keep) -> None:
        options, seconds = self._options, self._options.timeout_seconds
        for _ in range(options.max_redirects + 1):
            origin = url.origin()
            if (host := self._hosts.get(origin)) is None:
                host = self._hosts[origin] = _Host(options.connections_per_host)
            host.waiting += 1
            async with host.slots:
                await self._take_a_slot(origin, host)
                try:
                    start = time.monotonic()
                    answer = await self._get(url, host, seconds)
                    if isinstance(answer, Body):
                        return await keep(answer)
                    url, seconds = answer, seconds - (time.monotonic() - start)
                finally:
                    self._slots.release()
        raise DownloadError("download_redirects", f"over max_redirects ({options.max_redirects})")

    async def _take_a_slot(self, origin: URL, host: _Host) -> None:
        """Not while the host has asked for a pause."""
        host.waiting -= 1
        if host.timeouts >= _ROUNDS_OF_SILENCE * self._options.connections_per_host:
            raise DownloadError("download_timeout", f"{origin.host} has stopped answering")
        while True:
            await self._slots.acquire()
            if (wait := self._paused.get(origin, 0) - time.monotonic()) <= 0:
                return
            self._slots.release()
            if wait > _LONGEST_PAUSE:
                raise failures.PausedError(wait)
            await asyncio.sleep(wait)

    async def _get(self, url: URL, host: _Host, seconds: float) -> Body | URL:
        # Left open, a connection to each of a million hosts would use up the file descriptors.
        closing = None if host.waiting else {"Connection": "close"}
        try:
            async with (
                asyncio.timeout(seconds),
                self._session.get(url, allow_redirects=False, headers=closing) as response,
            ):
                host.timeouts = 0
                self._answered(url)
                return await self._read(url, response)
        except TimeoutError:
            host.timeouts += 1
            limit = f"over timeout_seconds ({self._options.timeout_seconds:g})"
            raise DownloadError("download_timeout", limit) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _explained(url, error) from None

    def _answered(self, url: URL) -> None:
        self._last_answer = time.monotonic()
        self._answering.append(url)

    async def _read(self, url: URL, response: aiohttp.ClientResponse) -> Body | URL:
        options, status = self._options, response.status
        if status in _REDIRECTS and "Location" in response.headers:
            return guard.web_address(response.headers["Location"], url)
        if status not in (200, 203):
            wait = headers.retry_after(response.headers.get("Retry-After", ""))
            if (error := failures.of_status(status, wait)).is_transient and wait:
                self._paused[url.origin()] = time.monotonic() + wait
            raise error
        directive = headers.opt_out(response.headers.getall("X-Robots-Tag", ()))
        if directive and options.respect_opt_outs:
            raise failures.opted_out(directive)
        blocks, size = list[bytes](), 0
        while max(size, response.content_length or 0) <= options.max_bytes:
            if not (block := await response.content.readany()):
                return Body(b"".join(blocks), directive)
            blocks.append(block)
            size += len(block)
        raise DownloadError("download_too_large", f"over max_bytes ({options.max_bytes})")

    async def network_works(self, since: float, others: Callable[[], Iterable[str]]) -> bool:
        """Whether any host has answered since that moment, or does now. It asks the hosts that
        answered last, and then those of `others`, and never one that the dataset does not name."""

        async def ask(origin: URL) -> None:
            with suppress(aiohttp.ClientError, OSError, ValueError):
                async with (
                    asyncio.timeout(self._options.timeout_seconds),
                    self._session.head(origin, allow_redirects=False),
                ):
                    self._answered(origin)

        for origin in dict.fromkeys(url.origin() for url in list(self._answering)[:-3:-1]):
            if self._last_answer < since:
                await ask(origin)
        if self._last_answer < since:
            origins = set()
            for address in await asyncio.to_thread(others):
                with suppress(DownloadError):
                    origins.add(guard.web_address(address).origin())
            await asyncio.gather(*map(ask, origins))
        return self._last_answer >= since


def _explained(url: URL, error: Exception) -> DownloadError:
    cause = error.__cause__ if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(cause, guard.PrivateAddressError):
        detail = f"{url.host} is not a public address; `allow_private: true` allows it"
        return DownloadError("download_private", detail)
    if isinstance(error, aiohttp.ClientSSLError):
        return DownloadError("download_tls", f"{url.host}: {cause or error}"[:200])
    if isinstance(cause, socket.gaierror):
        return DownloadError("download_dns", f"{url.host}: {cause.strerror}")
    if isinstance(error, ValueError):
        return DownloadError("download_bad_url", f"{error!r}"[:200])
    return DownloadError("download_connection", f"{url.host}: {type(cause or error).__name__}")
