"""Columns: something derived for each sample, kept as receipts that point into segments.

Preprocessing and every encoder bring a shard up to date the same way, through `ColumnUpdate`: keep
the items whose digest is known, write the rest into one new segment, and replace the receipt.
"""

import threading
import uuid
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self

import pyarrow as pa

from embedding_assets.core.digests import digest_file, digest_of
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.sample import Arrays
from embedding_assets.store import tables
from embedding_assets.store.locations import Location
from embedding_assets.store.segments import Segment, SegmentWriter, checksum
from embedding_assets.store.store import Store
from embedding_assets.store.tables import Header


class ItemRequest(NamedTuple):
    """An item that a shard should have."""

    key: str
    number: int
    """Which of the sample's items this is: one per candidate caption."""
    digest: str
    skip: bool = False
    """A gate or an earlier failure keeps it from being computed."""


class Item(NamedTuple):
    """A row of a receipt. A skipped item keeps the arrays it had, for when its gate opens again."""

    key: str
    number: int
    digest: str
    state: Literal["done", "failed", "skipped"]
    note: str = ""
    """Why it failed; or a remark on a done item, such as `truncated`."""
    segment: str = ""
    row: int = -1
    checksum: str = ""


_SCHEMA = pa.schema(
    (name, pa.int32() if kind is int else pa.string())
    for name, kind in Item.__annotations__.items()
)


class Column(NamedTuple):
    """The files of one column under one fingerprint."""

    home: Location
    fingerprint: str

    @classmethod
    def current(cls, home: Location) -> "Column | None":
        """The fingerprint that readers follow."""
        fingerprint = tables.read_json(home / "current.json")
        return cls(home, fingerprint) if fingerprint else None

    def is_current(self) -> bool:
        return Column.current(self.home) == self

    def make_current(self, store: Store) -> None:
        if not self.is_current():
            store.write_json(self.home / "current.json", self.fingerprint)

    @property
    def folder(self) -> Location:
        return self.home / self.fingerprint

    def receipt(self, shard: str) -> Location:
        return self.folder / f"{shard}.parquet"

    def whole_segments(self, header: Header) -> dict[str, dict[str, Any]]:
        """The receipt's segments that are there at their full size."""
        return {
            name: facts
            for name, facts in header.facts["segments"].items()
            if (self.folder / name).size() == facts["bytes"]
        }

    def fresh(self, shard: str, inputs: str) -> Header | None:
        """The receipt's header, if it was made from `inputs` and its segments are whole."""
        header = tables.read_header(self.receipt(shard))
        if header is None or header.inputs != inputs:
            return None
        return header if self.whole_segments(header) == header.facts["segments"] else None

    def items(self, shard: str) -> tuple[list[Item], Header]:
        table, header = tables.read_table(self.receipt(shard))
        rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
        return [Item(*row) for row in rows], header


class ColumnReader:
    """One shard of a column, as its receipt stood when this was made."""

    def __init__(self, column: Column, shard: str) -> None:
        self._folder = column.folder
        self._segments: dict[str, Segment] = {}
        self._opening = threading.Lock()
        self.by_key: dict[str, list[Item]] = {}
        items, self.header = column.items(shard)
        for item in items:
            self.by_key.setdefault(item.key, []).append(item)

    def _segment(self, item: Item) -> Segment:
        with self._opening:
            if item.segment not in self._segments:
                self._segments[item.segment] = Segment(self._folder / item.segment)
            return self._segments[item.segment]

    def read(self, item: Item) -> Arrays:
        return self._segment(item).read(item.row, item.checksum)

    def info(self, item: Item) -> dict[str, Any]:
        """What the encoder recorded when it made the item."""
        return dict(self.header.facts["segments"][item.segment]["info"])

    def close(self) -> None:
        while self._segments:
            self._segments.popitem()[1].close()


class Rows(NamedTuple):
    """Samples that need an item computed, and samples whose arrays are all there already."""

    computed: int = 0
    reused: int = 0


class ColumnUpdate:
    """Brings one shard of a column up to date. Nothing is visible until `commit`.

    `missing` lists what must be given to `add`, `fail` or `skip`: one item for each unknown digest.
    """

    def __init__(
        self, store: Store, column: Column, shard: str, requests: Iterable[ItemRequest]
    ) -> None:
        self._store, self._column, self._shard = store, column, shard
        self._requests = list(requests)
        self._known: dict[str, Item] = {}
        self._segments: dict[str, dict[str, Any]] = {}
        try:
            self.previous, header = column.items(shard)
            self._segments = column.whole_segments(header)
        except DamagedFileError:
            self.previous = []
        for item in self.previous:
            if item.segment in self._segments:
                self._known[item.digest] = item._replace(state="done")
            elif item.state == "failed":
                self._known[item.digest] = item
        self.missing: dict[str, ItemRequest] = {}
        for request in self._requests:
            if not request.skip and request.digest not in self._known:
                self.missing.setdefault(request.digest, request)
        self.info: dict[str, Any] = {}
        """Recorded in the new segment."""
        self._name = segment_name(shard)
        self._writing = ExitStack()
        self._writer: SegmentWriter | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._writing.__exit__(kind, error, traceback)

    def has_failed(self, digest: str) -> bool:
        return digest in self._known and self._known[digest].state == "failed"

    def rows(self) -> Rows:
        """What the update will do, as far as is known; after the work, what it did."""
        live = [
            request
            for request in self._requests
            if not (request.skip or self.has_failed(request.digest))
        ]
        computed = {request.key for request in live if self.missing.get(request.digest) == request}
        return Rows(len(computed), len({request.key for request in live} - computed))

    def add(self, digest: str, arrays: Arrays, note: str = "") -> None:
        if self._writer is None:
            segment = SegmentWriter.create(self._store.scratch / self._name, self.info)
            self._writer = self._writing.enter_context(segment)
        row = self._writer.add(arrays)
        self._known[digest] = Item("", 0, digest, "done", note, self._name, row, checksum(arrays))

    def fail(self, digest: str, reason: str) -> None:
        self._known[digest] = Item("", 0, digest, "failed", reason)

    def skip(self, digest: str) -> None:
        """Leave an item uncomputed because an earlier column failed on it."""
        self._known[digest] = Item("", 0, digest, "skipped")

    def _item(self, request: ItemRequest) -> Item:
        key, number, digest, skip = request
        if not skip:
            return Item(key, number, *self._known[digest][2:])
        known = self._known.get(digest)
        kept = known[4:] if known is not None and known.segment else ()
        return Item(key, number, digest, "skipped", *kept)

    def commit(self, inputs: str) -> None:
        """Publish the new segment, then the receipt. A crash between leaves a spare segment."""
        self._writing.close()
        if self._writer is not None:
            written = self._store.scratch / self._name
            self._segments[self._name] = describe_segment(written, self._writer.rows, self.info)
            (self._column.folder / self._name).publish(written, read_soon=True)
        items = [self._item(request) for request in self._requests]
        write_receipt(self._store, self._column, self._shard, items, inputs, self._segments)


def segment_name(shard: str) -> str:
    return f"{shard}-{uuid.uuid4().hex}.h5"


def describe_segment(path: Path, rows: int, info: dict[str, Any]) -> dict[str, Any]:
    """What a receipt says of a segment."""
    return {"bytes": path.stat().st_size, "digest": digest_file(path), "rows": rows, "info": info}


def write_receipt(
    store: Store,
    column: Column,
    shard: str,
    items: list[Item],
    inputs: str,
    segments: dict[str, dict[str, Any]],
) -> None:
    """Replace a receipt. Its version follows the items' values, not where they are stored."""
    done = [item for item in items if item.state == "done"]
    content = [
        item[:4] if item.state == "skipped" else (*item[:5], item.checksum) for item in items
    ]
    facts = {
        "segments": {name: segments[name] for name in sorted({i.segment for i in items} - {""})},
        "samples": len({item.key for item in done}),
        "items": len(done),
        "notes": Counter(item.note for item in done if item.note),
    }
    columns = zip(*items, strict=True) if items else [()] * len(_SCHEMA)
    table = pa.table([list(values) for values in columns], schema=_SCHEMA)
    header = Header(inputs, digest_of(column.fingerprint, content), facts)
    store.write_table(column.receipt(shard), table, header)
