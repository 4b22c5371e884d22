"""Brings one shard of a stored column up to date, for preprocessing and for every encoder.

An update keeps the items whose digest it knows, writes the rest into a new segment, and replaces
the receipt. Items copied from elsewhere get a segment for each device and precision that made them.
"""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

from embedding_assets.core.corrections import Correction, OldItem
from embedding_assets.core.digests import digest_file
from embedding_assets.core.errors import DeviceError, ProcessEndedError
from embedding_assets.core.sample import Arrays
from embedding_assets.store.columns import Column, ColumnReader, Item
from embedding_assets.store.fields import ItemRequest
from embedding_assets.store.segments import SegmentFacts, SegmentWriter, block_of, checksums
from embedding_assets.store.store import Store

_CHECKPOINT_SECONDS = 20


class Rows(NamedTuple):
    """The number of samples that need an item computed, and of those that are wholly reused."""

    computed: int = 0
    reused: int = 0
    items: int = 0
    """The number of items that the computed samples send through the model."""


class _Unpublished(NamedTuple):
    name: str
    info: dict[str, Any]
    writer: SegmentWriter


class ColumnUpdate(ExitStack):
    """Updates one shard of a column: reuses known items and writes the rest to a new segment.

    `missing` has one request for each unknown digest. Answer each with `add`, `fail` or `skip`, or
    copy a stored item with `take`, which removes the request from `missing`.

    Nothing is visible until `commit`. Leaving the `with` block on an error leaves no uncommitted
    file.
    """

    def __init__(
        self,
        store: Store,
        column: Column,
        shard: str,
        requests: Iterable[ItemRequest],
        read: Callable[[str, int], Any] | None = None,
        erased: Mapping[str, str] | None = None,
    ) -> None:
        """Compare the requests with the shard's receipt, to find the missing items.

        `read` returns an input by its key and number. Without `read`, no correction is applied.
        `erased` maps the keys of erased samples to their marks. Those samples are not read, and get
        no arrays.
        """
        super().__init__()
        self._store, self._column, self._shard = store, column, shard
        self._read, self.receipt, self._erased = read, column.receipt(shard), erased or {}
        self.requests = [r._replace(skip=True) if r.key in self._erased else r for r in requests]
        self.previous = ColumnReader(column, self.receipt, missing_ok=True)
        self._segments = column.whole_segments(self.previous.header.facts)
        self._known: dict[str, Item] = {}
        for item in self.previous.all_items():
            if item.segment in self._segments:
                self._known[item.digest] = item._replace(state="done")
            elif item.state == "failed":
                self._known[item.digest] = item
        self._passed = list(self.previous.header.facts.corrections)
        self.corrected: dict[str, str] = {}
        """The digests whose stored item was wrong, and why."""
        if read:
            self._correct(column.unapplied(self.previous.header.facts))
        self.missing: dict[str, ItemRequest] = {}
        for request in self.requests:
            if not request.skip and request.digest not in self._known:
                self.missing.setdefault(request.digest, request)
        self.info: dict[str, Any] = {}
        """The metadata to record in the new segment, such as the device and precision."""
        self._unpublished: list[_Unpublished] = []
        self._keeps_earlier = column.home.is_inside(store.root / "embeddings") or (
            column.home == store.headers(column.home.name)
        )
        """Whether to keep the replaced receipt. No version reads texts, pixels or the vectors of
        excluded images."""
        self._due = time.monotonic() + _CHECKPOINT_SECONDS

    def _correct(self, corrections: list[Correction]) -> None:
        readable = {r.digest: r for r in self.requests if corrections and r.key not in self._erased}
        for digest, request in readable.items():
            if (item := self._known.get(digest)) and (
                why := self._fault(request, item, self.previous, corrections)
            ):
                self.corrected[digest] = why
                del self._known[digest]
        self._passed = [entry.name for entry in self._column.corrections]

    def _fault(
        self, request: ItemRequest, item: Item, reader: ColumnReader, corrections: list[Correction]
    ) -> str:
        """Return why a stored item is wrong, or empty if no correction affects it."""
        if self._read is None or not corrections:
            return ""
        made = (item.detail, {}) if item.state == "failed" else ("", reader.info(item))
        read = cache(partial(self._read, request.key, request.number))
        old = OldItem(read, *made, item.digest, partial(reader.read, item))
        found = (
            c for c in corrections if c.concerns is None or (old.info and c.concerns(old.info))
        )
        return next((entry.why for entry in found if entry.affects(old)), "")

    def lacks(self, digest: str) -> bool:
        return digest in self.missing and digest not in self._known

    def digests(self) -> set[str]:
        """Return the digests that this receipt holds, or that its earlier copy holds."""
        return {*self._known, *self.corrected}

    def take(self, reader: ColumnReader, item: Item, *, copy: bool) -> None:
        """Reuse an item of another receipt, unless a correction finds it wrong.

        Without `copy`, the item only counts as reused, and its arrays are not copied.
        """
        digest = item.digest
        if self._fault(
            self.missing[digest], item, reader, self._column.unapplied(reader.header.facts)
        ):
            return
        if item.state == "failed":
            self.fail(digest, item.detail)
        elif copy:
            self.extend([digest], [reader.read(item)], [item.detail], reader.info(item))
        del self.missing[digest]

    def has_failed(self, digest: str) -> bool:
        return digest in self._known and self._known[digest].state == "failed"

    def rows(self) -> Rows:
        """Count the computed and the reused samples. Before the work, this is an estimate."""
        live = [r for r in self.requests if not (r.skip or self.has_failed(r.digest))]
        new = [request for request in live if self.missing.get(request.digest) == request]
        computed = {request.key for request in new}
        return Rows(len(computed), len({request.key for request in live} - computed), len(new))

    def add(self, digest: str, arrays: Arrays, remark: str = "") -> None:
        self.extend([digest], [arrays], [remark], self.info)

    def extend(
        self, digests: list[str], items: Sequence[Arrays], remarks: list[str], info: dict[str, Any]
    ) -> None:
        """Add items that share one `info`, such as the device and precision that made them."""
        if not digests:
            return
        if not (segment := next((s for s in self._unpublished if s.info == info), None)):
            name = segment_name(self._shard)
            writer = self.enter_context(SegmentWriter.create(self._store.scratch / name, info))
            self._unpublished.append(segment := _Unpublished(name, info, writer))
        rows = zip(digests, remarks, segment.writer.extend(items), checksums(items), strict=True)
        for digest, remark, row, checksum in rows:
            self._known[digest] = Item("", 0, digest, "done", remark, segment.name, row, checksum)

    def fail(self, digest: str, reason: str) -> None:
        self._known[digest] = Item("", 0, digest, "failed", reason)

    def skip(self, digest: str) -> None:
        """Leave an item uncomputed because an earlier column failed on it."""
        self._known[digest] = Item("", 0, digest, "skipped")

    def _item(self, request: ItemRequest, complete: bool) -> Item:
        key, number, digest, skip = request
        if key in self._erased:
            return Item(key, number, digest, "skipped")
        known = self._known[digest] if complete and not skip else self._known.get(digest)
        if known is not None and not skip:
            return tuple.__new__(Item, (key, number, *known[2:]))
        kept = known[4:] if known is not None and known.segment else ()
        return Item(key, number, digest, "skipped", *kept)

    def commit(self, inputs: str) -> None:
        """Publish the new segments, then the receipt. A crash in between leaves spare segments."""
        self.close()
        store, column, segments = self._store, self._column, self._segments
        for name, info, writer in self._unpublished:
            segments[name] = publish_segment(store, column, name, writer.rows, info)
        items = [self._item(request, complete=bool(inputs)) for request in self.requests]
        keep, erased = self._keeps_earlier, self._erased.values()
        column.write_receipt(
            store, self._shard, items, inputs, segments, self._passed, erased, keep_earlier=keep
        )
        self._unpublished, self._keeps_earlier = [], False  # A later commit only adds to this one.

    def checkpoint(self, *, now: bool = False) -> None:
        """Commit the finished rows, if due. The receipt is stale until the final commit."""
        if self._unpublished and (now or time.monotonic() >= self._due):
            self.commit("")
            self._due = time.monotonic() + _CHECKPOINT_SECONDS

    @contextmanager
    def kept_if_interrupted(self) -> Iterator[None]:
        """Commit the finished rows on Ctrl-C or SIGTERM, or if a device or its server dies."""
        try:
            yield
        except BaseException as error:
            has_died = isinstance(error, DeviceError | ProcessEndedError)
            if has_died or not isinstance(error, Exception):
                self.checkpoint(now=True)
            raise


def segment_name(shard: str) -> str:
    return f"{shard}-{uuid.uuid4().hex}.h5"


def publish_segment(
    store: Store, column: Column, name: str, rows: int, info: dict[str, Any]
) -> SegmentFacts:
    """Move a finished segment from the job's scratch folder into the column."""
    written = store.scratch / name
    facts = SegmentFacts(
        written.stat().st_size, digest_file(written), rows, info, block_of(written)
    )
    (column.folder / name).publish(written, read_soon=True)
    return facts
