"""The HTTP client for downloads, with connection limits, redirects, retries and back-off."""

import asyncio
import random
import socket
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from importlib.metadata import version
from typing import Any, NamedTuple, TypeVar
from urllib.request import getproxies_environment
from weakref import WeakValueDictionary

import aiohttp
from yarl import URL

from embedding_assets.core.rate_limits import wait_asked_for
from embedding_assets.download import failures, guard, headers
from embedding_assets.download.failures import DownloadError
from embedding_assets.download.options import DownloadOptions
from embedding_assets.download.pace import Pace

T = TypeVar("T")

_REDIRECTS = (301, 302, 303, 307, 308)
_LONGEST_PAUSE = 60
"""The longest wait for a host, in seconds. A host that asks for more is left to a later run."""
_ROUNDS_OF_SILENCE = 3
"""After this many time-outs per connection to a host, its other URLs fail without a request."""


_MOST_SPARE_TRIES = 20
"""The most extra tries for one URL. A 429 uses up no try while its host answers other requests."""


class Body(NamedTuple):
    """The body of a successful response, and what the response said about it."""

    data: bytes
    opt_out: str
    redirect: str
    """The final URL after redirects, or "" if there was no redirect."""
    may_be_cut: bool
    """Whether the body may be truncated: the host marked its end only by closing the connection."""


Keep = Callable[[Body], Awaitable[None]]


class _Host:
    """The connection slots and counters of one host. It is kept only while a request uses it."""

    def __init__(self, connections: int) -> None:
        self.slots = asyncio.Semaphore(connections)
        self.waiting = self.timeouts = 0


class Client:
    """Fetches URLs for one process. It must be created and used on a single event loop."""

    def __init__(self, options: DownloadOptions, threads: int) -> None:
        self._cores = asyncio.Semaphore(threads)
        self._options, self._slots = options, asyncio.Semaphore(options.connections)
        self._hosts: WeakValueDictionary[URL, _Host] = WeakValueDictionary()
        self._paused: dict[URL, float] = {}
        self._answering: deque[URL] = deque(maxlen=8)
        self._last_answer = 0.0
        self._paces: dict[URL, Pace] = {}
        self._proxies = getproxies_environment()
        self._session = self._new_session(is_guarded=not options.allow_private)
        self._to_proxy = self._new_session(is_guarded=False)

    def _new_session(self, *, is_guarded: bool) -> aiohttp.ClientSession:
        options = self._options
        connector = aiohttp.TCPConnector(
            limit=0,  # A wait in its pool would count towards the time-out.
            keepalive_timeout=3,
            resolver=aiohttp.ThreadedResolver(),
            socket_factory=guard.public_socket if is_guarded else None,
        )
        contact = f" (+{options.contact})" if options.contact else ""
        agent = f"{headers.AGENT}/{version('embedding-assets')}{contact}"
        return aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            # Naming no format keeps a host from converting the image.
            headers={"User-Agent": agent, "Accept": "*/*", "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(),
            max_field_size=1 << 16,
        )

    async def close(self) -> None:
        await self._session.close()
        await self._to_proxy.close()

    async def _request(self, method: str, url: URL, headers: Any = None) -> aiohttp.ClientResponse:
        if (proxy := guard.proxy_for(url, self._proxies)) and not self._options.allow_private:
            await asyncio.to_thread(guard.refuse_private, str(url.raw_host))
        session = self._to_proxy if proxy else self._session
        return await session.request(
            method, url, allow_redirects=False, headers=headers, proxy=proxy
        )

    async def run_in_thread(self, work: Callable[[], T]) -> T:
        """Run blocking work on a thread, so that it does not hold up the event loop."""
        async with self._cores:
            return await asyncio.to_thread(work)

    async def fetch(self, address: str, keep: Keep) -> None:
        """Download a URL, retrying transient failures, and pass the body to `keep`.

        `keep` runs while the connection's slot is held, which bounds the bytes in memory.
        """
        options, url, tried = self._options, guard.web_address(address), 0
        spare, answers = _MOST_SPARE_TRIES, -1
        while True:
            tried += 1
            try:
                return await self._follow(url, keep)
            except DownloadError as error:
                if (pace := error.pace) and spare and (pace.answers > max(answers, 0)):
                    spare, answers, tried = spare - 1, pace.answers, tried - 1
                    continue
                if not error.is_transient or tried == options.tries or error.wait > _LONGEST_PAUSE:
                    raise
            pause = options.backoff_seconds * 2 ** (tried - 1) * random.uniform(1, 1.5)
            await asyncio.sleep(min(pause, _LONGEST_PAUSE))

    async def _follow(self, url: URL, keep: Keep) -> None:
        options, seconds = self._options, self._options.timeout_seconds
        for redirects in range(options.max_redirects + 1):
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
                        return await keep(answer._replace(redirect=str(url) if redirects else ""))
                    url, seconds = answer, seconds - (time.monotonic() - start)
                finally:
                    self._slots.release()
        raise DownloadError("download_redirects", f"over max_redirects ({options.max_redirects})")

    async def _take_a_slot(self, origin: URL, host: _Host) -> None:
        """Acquire a connection slot, after waiting out any pause that the host asked for."""
        host.waiting -= 1
        if host.timeouts >= _ROUNDS_OF_SILENCE * self._options.connections_per_host:
            raise DownloadError("download_timeout", f"{origin.host} has stopped answering")
        if origin in self._paces:
            await self._paces[origin].wait()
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
        closing, sent = None if host.waiting else {"Connection": "close"}, time.monotonic()
        try:
            async with (
                asyncio.timeout(seconds),
                await self._request("GET", url, closing) as response,
            ):
                host.timeouts = 0
                self._answered(url)
                return await self._read(url, response, sent)
        except TimeoutError:
            host.timeouts += 1
            limit = f"over timeout_seconds ({self._options.timeout_seconds:g})"
            raise DownloadError("download_timeout", limit) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _explained(url, error) from None

    def _answered(self, url: URL) -> None:
        self._last_answer = time.monotonic()
        self._answering.append(url)

    async def _read(self, url: URL, response: aiohttp.ClientResponse, sent: float) -> Body | URL:
        options, status = self._options, response.status
        if status != 429 and self._paces and (pace := self._paces.get(url.origin())):
            pace.answered()
        if status in _REDIRECTS and "Location" in response.headers:
            return guard.web_address(response.headers["Location"], url)
        if status not in (200, 203):
            wait = wait_asked_for(response.headers)
            if (error := failures.of_status(status, wait)).is_transient and wait:
                self._paused[url.origin()] = time.monotonic() + wait
            elif status == 429:
                error.pace = self._paces.setdefault(url.origin(), Pace())
                error.pace.refused(sent)
            raise error
        directive = headers.opt_out(response.headers.getall("X-Robots-Tag", ()))
        if directive and options.respect_opt_outs:
            raise failures.opted_out(directive)
        blocks, size = list[bytes](), 0
        while max(size, response.content_length or 0) <= options.max_bytes:
            if not (block := await response.content.readany()):
                has_end = (
                    response.content_length is not None or "Transfer-Encoding" in response.headers
                )
                return Body(b"".join(blocks), directive, "", not has_end)
            blocks.append(block)
            size += len(block)
        raise DownloadError("download_too_large", f"over max_bytes ({options.max_bytes})")

    async def network_works(self, since: float, others: Callable[[], Iterable[str]]) -> bool:
        """Return whether any host has answered since the time `since`, or answers a probe now.

        The hosts that answered last are probed first, and then the hosts of the URLs from `others`.
        A host that the dataset does not name is never contacted.
        """

        async def ask(origin: URL) -> None:
            with suppress(aiohttp.ClientError, OSError, ValueError):
                async with (
                    asyncio.timeout(self._options.timeout_seconds),
                    await self._request("HEAD", origin),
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
