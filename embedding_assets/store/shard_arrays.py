"""A shard as Arrow and NumPy arrays, for readers that take a million samples at once."""

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.references import ArrayRef, ColumnName
from embedding_assets.core.sample import Array
from embedding_assets.store.columns import ReceiptFacts
from embedding_assets.store.items import PLACE, Items
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import DatasetReader
from embedding_assets.store.samples import samples_table
from embedding_assets.store.segments import ClosedSegment
from embedding_assets.store.shard_tables import NotStoredError, ShardTables
from embedding_assets.store.tables import F, Header, NoFacts

_OF_A_RECEIPT = ["digest", "state", "segment", "row", "checksum"]


class ShardArrays(ShardTables):
    """A sample is known by its position in the manifest, which the decisions share.

    Only the parts of each table that are asked for are decoded. What is unusual, such as a receipt
    that is behind, is left to `ShardReader`, so the two give the same answers and errors.
    """

    def __init__(
        self,
        dataset: DatasetReader,
        name: str,
        fields: Collection[str],
        others: Collection[str] = (),
    ) -> None:
        """`fields` are those whose items are wanted, and `others` further manifest columns."""
        super().__init__(dataset.store, name)
        if not self._store.has(self._store.manifest(name)):
            raise NotStoredError(f"Shard {name} has not been built. Run the pipeline.")
        self._whole = dataset.open(name)
        parts = (part for f in fields for part in (f"text:{f}", f"image:{f}.digest"))
        self._of_manifest = ["key", *parts, *others]
        self._of_decisions = ["status", *(f"captions:{field}" for field in fields)]

    def _read(self, path: Location, facts: type[F]) -> tuple[pa.Table, Header[F]]:
        is_manifest = path.parent == self._store.manifests
        columns = self._of_manifest if is_manifest else self._of_decisions
        return self._store.read_table(path, facts, columns)

    def __len__(self) -> int:
        return len(self._manifest[0])

    def values(self, column: str) -> pa.Array:
        """A column of the manifest."""
        table, field = self._manifest[0], self._whole.fields.get(column.partition(":")[2])
        if field and field.column:
            table = samples_table(list(self._whole.samples.values()))
        if column not in table.column_names:
            raise self._behind(column.rpartition(":")[2])
        return table[column].combine_chunks()

    @cached_property
    def _decisions(self) -> pa.Table:
        if self._after_filters is None or len(self._after_filters) != len(self):
            raise self._behind("selection")
        return self._after_filters

    def kept(self) -> Array:
        """Their positions."""
        decisions = self._decisions
        assert self._selection is not None
        for column, _ in map(ArrayRef.parse, self._selection[1].facts.late_columns):
            with suppress(NotStoredError):
                path = self._followed_column(column, self._store.embeddings(column)).receipt
                states = self._store.read_table(path(self.name), NoFacts, ["state"])[0]["state"]
                if pc.index(states, "failed").as_py() >= 0:
                    outcomes = self._whole.decisions.values()
                    return np.flatnonzero([outcome.status == "kept" for outcome in outcomes])
        return np.flatnonzero(pc.equal(decisions["status"], "kept"))

    def survivors(self, field: str, positions: Array, *, every: bool) -> tuple[Array, Array]:
        """How many items each of these samples has, and their numbers end to end.

        They are its surviving captions, or only the first. Without any, it has the item 0.
        """
        ones, column = np.ones(len(positions), np.int32), f"captions:{field}"
        if column not in self._decisions.column_names:
            return ones, ones - 1
        lists = self._decisions[column].combine_chunks()
        offsets, numbers = lists.offsets.to_numpy(), np.append(lists.values, np.int32(0))
        lengths = np.diff(offsets)[positions]
        starts = np.where(lengths > 0, offsets[positions], len(numbers) - 1)
        if not every:
            return ones, numbers[starts]
        counts = np.maximum(lengths, 1)
        return counts, numbers[np.repeat(starts - starts_of(counts), counts) + range(counts.sum())]

    def texts(self, field: str) -> tuple[Array, pa.Array]:
        """Where each sample's items start, and every item. A sample with no text has one."""
        lists = self.values(f"text:{field}")
        if not (lengths := pc.list_value_length(lists).to_numpy()).all():
            lists = pc.if_else(lengths == 0, pa.scalar([""], lists.type), lists)
        return starts_of(np.maximum(lengths, 1)), lists.flatten()

    def _digests(self, field: str) -> tuple[Array, pa.Array]:
        if self._whole.fields[field].modality == "image":
            return np.arange(len(self)), self.values(f"image:{field}").field("digest")
        starts, texts = self.texts(field)
        encoded = texts.cast(pa.binary()).to_numpy(zero_copy_only=False).tolist()
        return starts, pa.array(list(map(digest_bytes, encoded)), pa.string())

    def all_items(self, name: ColumnName) -> tuple[Array, Items]:
        """Where each sample's items start, and every item; stored only if it is up to date."""
        column = self._followed_column(name, self._store.embeddings(name))
        starts, digests = self._digests(name.field)
        path = column.receipt(self.name)
        receipt, header = self._store.read_table(path, ReceiptFacts, _OF_A_RECEIPT)
        facts = header.facts.segments
        if not receipt["digest"].equals(pa.chunked_array([digests])):
            receipt = self._current_rows(name, starts, digests)
            facts = self._whole.column(name).header.facts.segments
        done = np.flatnonzero(pc.equal(receipt["state"], "done"))
        receipt = receipt if len(done) == len(receipt) else receipt.take(done)
        places = np.zeros(len(digests), PLACE)
        places["segment"] = -1
        places["segment"][done] = pc.index_in(receipt["segment"], pa.array(facts, pa.string()))
        places["row"][done] = receipt["row"]
        places["checksum"][done] = _from_hex(receipt["checksum"].combine_chunks())
        segments = [
            ClosedSegment(column.folder / n, s.bytes, s.digest, s.info) for n, s in facts.items()
        ]
        return starts, Items(places, segments)

    def _current_rows(self, name: ColumnName, starts: Array, digests: pa.Array) -> pa.Table:
        """A receipt's rows in the order of the manifest's items, where the two differ."""
        rows: list[dict[str, object]] = []
        counts = np.diff(starts, append=len(digests))
        for key, count in zip(self.values("key").to_pylist(), counts.tolist(), strict=True):
            for number in range(count):
                digest = digests[len(rows)].as_py()
                rows.append({"state": ""})
                with suppress(KeyError):
                    if (item := self._whole.item(key, name, number)).digest == digest:
                        rows[-1] = item._asdict()
        return pa.Table.from_pylist(rows, self._whole.column(name).items.table.schema)

    def items(self, name: ColumnName, positions: Array, numbers: Array) -> Items:
        """Item `numbers[i]` of the sample at `positions[i]`, each of which must be stored."""
        starts, items = self.all_items(name)
        items = items.take(starts[positions] + numbers)
        for lacking in np.flatnonzero(items.places["segment"] < 0)[:1]:
            key = self.values("key")[positions[lacking]].as_py()
            self._whole.item(key, name, int(numbers[lacking]))  # It says why.
            raise self._behind(name)
        return items


def starts_of(counts: Array) -> Array:
    starts: Array = counts.cumsum() - counts
    return starts


def _from_hex(texts: pa.Array) -> Array:
    """64-bit numbers, from 16 digits each."""
    digits = texts.cast(pa.binary(16))
    start = 16 * digits.offset
    data = digits.buffers()[1][start : start + 16 * len(texts)].to_pybytes() if len(texts) else b""
    return np.frombuffer(bytes.fromhex(data.decode()), ">u8")
