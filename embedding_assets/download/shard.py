"""Gets one shard's missing images: from the store if it has them, and otherwise from the web."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import EmbeddingAssetsError, SampleError
from embedding_assets.core.options import Limits
from embedding_assets.download import content
from embedding_assets.download.downloader import Downloader, for_each
from embedding_assets.download.failures import DownloadError, PausedError
from embedding_assets.download.options import DownloadOptions
from embedding_assets.download.placeholders import Placeholders
from embedding_assets.store.downloads import Download, DownloadUpdate, Request
from embedding_assets.store.packs import PackReader

if TYPE_CHECKING:
    from embedding_assets.download.client import Body, Client


@dataclass
class ShardDownload:
    """Downloads the images of one shard, and records each result or failure in `update`."""

    options: DownloadOptions
    limits: Limits
    has_videos: bool
    update: DownloadUpdate
    round: int
    requested: int = 0
    _unanswered: list[Download] = field(default_factory=list)
    """Failures in which the host gave no answer. They are recorded only once our own network is
    known to work."""
    _last_silence: float = 0

    def copy(self, request: Request, stored: Sequence[Download], packs: PackReader) -> bool:
        """Reuse a stored download of the same URL, perhaps made under other options. Return whether
        one could be reused."""
        for item in sorted(stored, key=lambda item: item.request != request):
            if item.request == request:
                self.update.add(item)
                return True
            if not item.original and (data := packs.read(item.ref)) is not None:
                try:
                    smaller = self._accepted(request, data)
                except SampleError:
                    continue  # The address may give other bytes by now.
                if smaller is None:
                    self.update.add(msgspec.structs.replace(item, **request._asdict()))
                else:
                    self.update.add_bytes(
                        request,
                        smaller,
                        original=item.digest,
                        opt_out=item.opt_out,
                        redirect=item.redirect,
                    )
                return True
        return False

    def _accepted(self, request: Request, data: bytes) -> bytes | None:
        """Validate `data`. Return a shrunk image to store instead, or None to store `data`
        itself."""
        content.check(data, request.expected, self.limits, self.has_videos)
        return (
            content.shrunk(data, request.max_side, self.limits.max_image_pixels)
            if request.max_side
            else None
        )

    def fetch(
        self, requests: Sequence[Request], downloader: Downloader, tick: Callable[[], None]
    ) -> None:
        async def fetch_all(client: "Client") -> None:
            await for_each(requests, partial(self._fetch, client))

        if requests:
            downloader.run(fetch_all, tick)

    async def _fetch(self, client: "Client", request: Request) -> None:
        async def keep(body: "Body") -> None:
            if body.may_be_cut:
                await client.run_in_thread(
                    partial(content.check_whole, body.data, self.limits, self.has_videos)
                )
            accept = partial(self._accepted, request, body.data)
            smaller = await client.run_in_thread(accept) if request.max_side else accept()
            data, original = (smaller, digest_bytes(body.data)) if smaller else (body.data, "")
            self.update.add_bytes(
                request, data, original=original, opt_out=body.opt_out, redirect=body.redirect
            )

        try:
            content.check_expected(request.expected)
            await client.fetch(request.url, keep)
        except SampleError as error:
            self._fail(request, error)
        self.requested += 1

    def _fail(self, request: Request, error: SampleError) -> None:
        reason = str(error).encode(errors="replace").decode()
        item = Download(*request, reason=reason, round=self.round, policy=self.options.policy)
        if not (isinstance(error, DownloadError) and error.is_transient):
            self.update.add(item)
            return
        runs = before.transient_runs if (before := self.update.items.get(request)) else 0
        item = msgspec.structs.replace(
            item,
            transient_runs=max(1, runs + (not isinstance(error, PausedError))),
            not_before=math.ceil(time.time() + error.wait) if error.wait else 0,
        )
        if error.may_be_our_network:
            self._unanswered.append(item)
            self._last_silence = time.monotonic()
        else:
            self.update.add(item)

    def fail_placeholders(self, placeholders: Placeholders) -> None:
        self.update.settle()
        for item in placeholders.among(self.update.items.values()):
            detail = f"it redirects to {item.redirect[:300]}, as many other addresses do"
            self._fail(item.request, DownloadError("download_placeholder", detail))

    def record_unanswered(
        self, downloader: Downloader, others: Callable[[], Iterable[str]], tick: Callable[[], None]
    ) -> str:
        """Record the URLs whose hosts gave no answer as failed, unless the network seems down.

        If no host answers, raise an error, or return a warning if all these URLs were retries.
        Otherwise return "".
        """
        since, silent = self._last_silence, self._unanswered
        if not silent or downloader.run(lambda client: client.network_works(since, others), tick):
            for item in silent:
                self.update.add(item)
            return ""
        outage = f"No host of the dataset answers, so the network may be down ({silent[0].reason})."
        if any(item.request not in self.update.items for item in silent):
            raise EmbeddingAssetsError(
                f"{outage} No address was marked as failed, and what was downloaded is kept. Check "
                "the network and HTTPS_PROXY, and run again."
            )
        return "No host of the dataset answers, so this run's retries are not counted."
