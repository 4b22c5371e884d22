"""A shard's receipt of downloads: for each address, where its bytes are or why there are none."""

import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple, Self

import msgspec
import pyarrow as pa

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.sample import Array, ImageRef
from embedding_assets.store import tables
from embedding_assets.store.digest_map import text_prefixes
from embedding_assets.store.packs import PackWriter, pack_of
from embedding_assets.store.store import Store
from embedding_assets.store.tables import Header


class Request(NamedTuple):
    """A URL to download, with all the settings that decide which bytes are stored."""

    url: str
    expected: str = ""
    """The hash that the source row gives for the file."""
    max_side: int = 0


class Download(msgspec.Struct, frozen=True, gc=False):
    """The result of one request: where its bytes are stored, or why it failed."""

    url: str
    expected: str = ""
    max_side: int = 0

    path: str = ""
    """The path of the pack that holds the bytes, as in `ImageRef.path`."""
    offset: int = -1
    size: int = 0
    digest: str = ""
    original: str = ""
    """The digest of the bytes that were served, if those that are stored are shrunk."""
    opt_out: str = ""
    """The opt-out that the host sent, if the pipeline file did not respect it."""
    erased: str = ""
    """The mark by which the image was excluded, once `gc` has removed its bytes."""

    reason: str = ""
    """Why the download failed. The fields from here to `not_before` describe the failure."""
    transient_runs: int = 0
    """The number of runs in which the download failed with a transient error."""
    round: int = 0
    policy: str = ""
    not_before: int = 0
    """The end of a pause that the host asked for, in seconds since 1970."""
    redirect: str = ""
    """The URL that served the bytes, if the request was redirected."""

    @classmethod
    def of(cls, request: Request, ref: ImageRef, original: str, opt_out: str) -> Self:
        return cls(*request, ref.path, ref.offset, ref.size, ref.digest, original, opt_out)

    @property
    def request(self) -> Request:
        return Request(self.url, self.expected, self.max_side)

    @property
    def is_stored(self) -> bool:
        return bool(self.path) and not self.erased

    @property
    def ref(self) -> ImageRef:
        if self.reason:
            return ImageRef(self.url, problem=self.reason)
        return ImageRef(self.path, self.size, self.original, self.offset, self.url, self.digest)


_SCHEMA = tables.schema_of(Download)


class DownloadFacts(msgspec.Struct):
    """The summary in the header of a shard's download receipt."""

    downloaded: int = 0
    failed: int = 0
    to_retry: int = 0
    retry_at: int = 0
    """The earliest time at which one of the `to_retry` failures may be retried."""
    bytes: int = 0
    round: int = 0
    packs: dict[str, int] = {}
    """The minimum size of each pack that the receipt points into."""
    erased: list[str] = []
    """The marks of the images that the receipt lacks for as long as they are excluded."""


class Round(msgspec.Struct):
    """A shard's retry counter. A run raises it to make the shard stale and retry its failures.

    If retries went by the clock alone, a shard could turn stale in the middle of a run.
    """

    number: int = 0
    of_all: int = 0
    """The last round that asked to retry all failures, including the permanent ones."""

    @classmethod
    def of(cls, store: Store, shard: str) -> Self:
        return msgspec.convert(tables.read_json(store.download_round(shard)) or {}, cls)


def address_keys(addresses: list[str]) -> Array:
    """Return the `DigestMap` key of each URL."""
    return text_prefixes(pa.array(addresses, pa.string()))


def read_downloads(store: Store, shard: str) -> dict[Request, Download]:
    table, _ = tables.read_table(store.downloads(shard), tables.NoFacts)
    columns = (table[name].to_pylist() for name in table.column_names)
    return {item.request: item for item in map(Download, *columns)}


def downloads_if_any(store: Store, shard: str) -> dict[Request, Download]:
    with suppress(DamagedFileError):
        return read_downloads(store, shard)
    return {}


def pack_ends(items: Iterable[Download]) -> dict[str, int]:
    ends: dict[str, int] = {}
    for item in (item for item in items if item.is_stored):
        name = pack_of(item.ref)
        ends[name] = max(ends.get(name, 0), item.offset + item.size)
    return ends


def still_stored(store: Store, items: Collection[Download]) -> list[Download]:
    """Return the downloads, without those whose pack is gone or was cut before their end."""
    sizes = {name: (store.packs / name).size() or 0 for name in pack_ends(items)}
    return [i for i in items if not i.is_stored or i.offset + i.size <= sizes[pack_of(i.ref)]]


def write_downloads(
    store: Store, shard: str, items: Collection[Download], header: Header[DownloadFacts]
) -> None:
    columns = zip(*map(msgspec.structs.astuple, items), strict=True)
    table = pa.table([*map(list, columns)] or [[]] * len(_SCHEMA), schema=_SCHEMA)
    erased = [item.erased for item in items if item.erased]
    facts = msgspec.structs.replace(header.facts, packs=pack_ends(items), erased=erased)
    store.write_table(store.downloads(shard), table, Header(header.inputs, header.version, facts))


UNFINISHED = Header("", "", DownloadFacts())

_CHECKPOINT_SECONDS = 20


class DownloadUpdate:
    """Updates one shard's download receipt. One thread adds results, and another commits them.

    The stored downloads of rows that have left the source are kept.
    """

    def __init__(self, store: Store, shard: str, items: Iterable[Download]) -> None:
        self._store, self._shard, self._lock = store, shard, threading.Lock()
        self.items = {item.request: item for item in items}
        self._pack: PackWriter | None = None
        self._waiting: list[Download] = []
        self._due = time.monotonic() + _CHECKPOINT_SECONDS

    def add(self, item: Download) -> None:
        with self._lock:
            self._waiting.append(item)

    def add_bytes(
        self, request: Request, data: bytes, *, original: str, opt_out: str, redirect: str
    ) -> None:
        with self._lock:
            self._pack = self._pack or PackWriter(self._store)
            item = Download.of(request, self._pack.add(data), original, opt_out)
            self._waiting.append(msgspec.structs.replace(item, redirect=redirect))

    def settle(self) -> bool:
        """Publish the open pack and move new results into `items`. Return whether there were any.

        A pack must be in place before any receipt names it.
        """
        with self._lock:
            pack, waiting, self._pack, self._waiting = self._pack, self._waiting, None, []
        if pack is not None:
            pack.publish()
        self.items |= {item.request: item for item in waiting}
        return bool(waiting)

    def checkpoint(self, *, now: bool = False) -> None:
        if now or time.monotonic() >= self._due:
            if self.settle():
                write_downloads(self._store, self._shard, self.items.values(), UNFINISHED)
            self._due = time.monotonic() + _CHECKPOINT_SECONDS

    def commit(self, inputs: str, needed: Collection[Request], round: int, runs: int) -> None:
        """Write the final receipt, without the failures of requests that are not `needed`.

        A transient failure is to be retried until it has failed in `runs` runs.
        """
        self.settle()
        kept = [i for request, i in sorted(self.items.items()) if request in needed or not i.reason]
        own = [item for item in kept if item.request in needed]
        failed = sum(bool(item.reason) for item in own)
        retries = [item.not_before for item in own if 0 < item.transient_runs < runs]
        size = sum(item.size for item in own)
        facts = DownloadFacts(
            len(own) - failed, failed, len(retries), min(retries, default=0), size, round
        )
        version = digest_of([(item.request, item.ref, item.opt_out) for item in kept])
        write_downloads(self._store, self._shard, kept, Header(inputs, version, facts))
