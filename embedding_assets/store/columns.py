"""Stored columns: values derived for each sample, kept as receipts that point into segments."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.core.corrections import Correction
from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import DamagedFileError, reason_code
from embedding_assets.core.sample import Array, Arrays
from embedding_assets.store import tables
from embedding_assets.store.erasure import NOTHING_ERASED, Erased
from embedding_assets.store.locations import Location
from embedding_assets.store.rows import KeyedRows
from embedding_assets.store.segment_reader import Segment
from embedding_assets.store.segments import SegmentFacts
from embedding_assets.store.store import Store
from embedding_assets.store.tables import Header


class Item(NamedTuple):
    """A row of a receipt. A skipped item keeps the arrays it had, for when its gate opens again."""

    key: str
    number: int
    digest: str
    state: Literal["done", "failed", "skipped"]
    detail: str = ""
    """The failure reason, or a remark on a done item, such as `truncated`. Stored as `note`."""
    segment: str = ""
    row: int = -1
    checksum: str = ""


def is_encoder_error(item: Item) -> bool:
    return item.state == "failed" and reason_code(item.detail) == "encoder_error"


_SCHEMA = pa.schema(
    ("note" if name == "detail" else name, pa.int32() if kind is int else pa.string())
    for name, kind in Item.__annotations__.items()
)


class ReceiptFacts(msgspec.Struct):
    """The summary in a receipt's header: its segments, counts and passed corrections."""

    segments: dict[str, SegmentFacts] = {}
    samples: int = 0
    items: int = 0
    remarks: dict[str, int] = msgspec.field(default_factory=dict, name="notes")
    corrections: list[str] = []
    erased: list[str] = []
    """The marks of the excluded samples whose arrays the receipt lacks."""

    @property
    def bytes(self) -> int:
        return sum(segment.bytes for segment in self.segments.values())


ReadReceipt = Callable[[Location, type[ReceiptFacts]], tuple[pa.Table, Header[ReceiptFacts]]]


@dataclass(frozen=True)
class Column:
    """The files of one column under one fingerprint."""

    home: Location
    fingerprint: str
    corrections: Sequence[Correction] = field(default=(), compare=False)
    """The corrections to apply. A receipt is stale until its items have passed each one."""
    erased: Erased = field(default=NOTHING_ERASED, compare=False)
    """The marks that are still excluded. A receipt that lists any other erased mark is stale."""

    @classmethod
    def current(cls, home: Location) -> "Column | None":
        """Return the column under the fingerprint that readers follow, or None if there is none."""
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

    def facts(self, shard: str) -> ReceiptFacts:
        return tables.facts_of(self.receipt(shard), ReceiptFacts)

    def unapplied(self, facts: ReceiptFacts) -> list[Correction]:
        """Return the corrections that a receipt has not passed, and that may affect its items."""
        infos = [segment.info for segment in facts.segments.values()]
        new = (entry for entry in self.corrections if entry.name not in facts.corrections)
        return [entry for entry in new if entry.concerns is None or any(map(entry.concerns, infos))]

    def whole_segments(self, facts: ReceiptFacts) -> dict[str, SegmentFacts]:
        """Return the receipt's segments whose files exist at their full size."""
        return {n: s for n, s in facts.segments.items() if (self.folder / n).size() == s.bytes}

    def version(self, shard: str, inputs: str, *, followed: bool = True) -> str | None:
        """Return the version of a shard's receipt if it is fresh, or else None.

        A fresh receipt was made from `inputs`, has whole segments, needs no correction and lacks
        only samples that are still excluded. With `followed`, readers must also follow this
        fingerprint.
        """
        header = tables.read_header(self.receipt(shard), ReceiptFacts)
        if header is None or header.inputs != inputs or (followed and not self.is_current()):
            return None
        whole = self.whole_segments(header.facts) == header.facts.segments
        whole = whole and self.erased.covers(header.facts.erased)
        return header.version if whole and not self.unapplied(header.facts) else None

    def write_receipt(
        self,
        store: Store,
        shard: str,
        items: list[Item],
        inputs: str,
        segments: Mapping[str, SegmentFacts],
        corrections: list[str],
        erased: Iterable[str] = (),
        *,
        keep_earlier: bool = False,
    ) -> None:
        """Write a shard's receipt. Its version follows the items' values, not their location."""
        content = [i[:4] if i.state == "skipped" else (*i[:5], i.checksum) for i in items]
        table, facts = _receipt(items, segments, corrections, erased)
        header = Header(inputs, digest_of(self.fingerprint, content), facts)
        (store.supersede if keep_earlier else store.write_table)(self.receipt(shard), table, header)


def _receipt(
    items: list[Item],
    segments: Mapping[str, SegmentFacts],
    corrections: list[str],
    erased: Iterable[str],
) -> tuple[pa.Table, ReceiptFacts]:
    done = [item for item in items if item.state == "done"]
    facts = ReceiptFacts(
        {name: segments[name] for name in sorted({item.segment for item in items} - {""})},
        len({item.key for item in done}),
        len(done),
        Counter(item.detail for item in done if item.detail),
        corrections,
        sorted(set(erased)),
    )
    columns = zip(*items, strict=True) if items else [()] * len(_SCHEMA)
    return pa.table([list(values) for values in columns], schema=_SCHEMA), facts


def _items_of(rows: pa.Table) -> dict[str, list[Item]]:
    items: dict[str, list[Item]] = {}
    for row in zip(*(column.to_pylist() for column in rows.columns), strict=True):
        items.setdefault(row[0], []).append(tuple.__new__(Item, row))
    return items


class ColumnReader:
    """Reads one shard of a stored column, as its receipt was when the reader was made.

    `ShardReader` hands out these readers.
    """

    def __init__(
        self,
        column: Column,
        receipt: Location,
        read_table: ReadReceipt = tables.read_table,
        *,
        missing_ok: bool = False,
    ) -> None:
        self.column, self._opening = column, threading.Lock()
        self._segments: dict[str, Segment] = {}
        self.in_bulk = False
        try:
            table, self.header = read_table(receipt, ReceiptFacts)
        except DamagedFileError:
            if not missing_ok:
                raise
            table, self.header = _SCHEMA.empty_table(), Header("", "", ReceiptFacts())
        self.items = KeyedRows(table, _items_of)

    def all_items(self) -> list[Item]:
        return [item for items in self.items.values() for item in items]

    def with_digests(self, digests: list[str]) -> list[Item]:
        table = self.items.table
        rows = table.filter(pc.is_in(table["digest"], pa.array(digests, pa.string())))
        return [item for items in _items_of(rows).values() for item in items]

    def failed_digests(self) -> set[str]:
        return {i.digest for items in self.items.where("state", "failed").values() for i in items}

    def read(self, item: Item) -> Arrays:
        if (name := item.segment) not in self._segments:
            with self._opening:
                segment = Segment(self.column.folder / name, self.header.facts.segments[name])
                self._segments[name] = self._segments.get(name) or segment.held(self.in_bulk)
        return self._segments[name].read(item.row, item.checksum)

    def vectors(self, keys: pa.ChunkedArray, numbers: Array) -> Iterator[Array]:
        """Yield the pooled vectors of these items, which must be done, in blocks and in order."""
        table = self.items.table
        firsts = pc.index_in(keys.cast(pa.string()), table["key"].combine_chunks())
        wanted = table.take(pc.add(firsts, pa.array(numbers, pa.int32())))
        if not pc.all(pc.equal(wanted["state"], "done"), skip_nulls=False).as_py():
            raise DamagedFileError(self.column.folder)
        self.in_bulk = len(wanted) > len(table) // 8
        for batch in wanted.to_batches(1024):
            places = (batch[name].to_pylist() for name in ("segment", "row", "checksum"))
            items = (Item("", 0, "", "done", "", *place) for place in zip(*places, strict=True))
            yield np.stack([self.read(item)["embedding"] for item in items])

    def info(self, item: Item) -> dict[str, Any]:
        return self.header.facts.segments[item.segment].info

    def rewrite(
        self,
        store: Store,
        receipt: Location,
        items: list[Item],
        new_segments: Mapping[str, SegmentFacts],
        erased: Iterable[str] = (),
    ) -> None:
        """Rewrite the receipt after `gc` has moved or erased rows, keeping its id and inputs."""
        old = self.header.facts
        segments, marks = {**old.segments, **new_segments}, [*old.erased, *erased]
        table, facts = _receipt(items, segments, old.corrections, marks)
        store.write_table(receipt, table, Header(self.header.inputs, self.header.version, facts))

    def close(self) -> None:
        while self._segments:
            self._segments.popitem()[1].close()
