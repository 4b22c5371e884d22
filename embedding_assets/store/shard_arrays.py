"""Reads a shard as Arrow and NumPy arrays, for readers that take a million samples at once."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.core.references import ArrayRef, ColumnName
from embedding_assets.core.sample import Array
from embedding_assets.store.columns import Column, ReceiptFacts
from embedding_assets.store.items import PLACE, Items
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import DatasetReader
from embedding_assets.store.samples import samples_table
from embedding_assets.store.segment_reader import Segment
from embedding_assets.store.shard_tables import NotStoredError, ShardTables
from embedding_assets.store.tables import F, Header, LazyTable, NoFacts

_KEPT = pa.scalar("kept")


class BulkReadContext:
    """The state that the `ShardArrays` of one read share: the dataset and its stored columns."""

    def __init__(
        self, dataset: DatasetReader, together: Callable[[str], Mapping[str, str]]
    ) -> None:
        """`together` returns the ids of a shard's tables in some version, by their folders."""
        self.dataset, self.together = dataset, together
        self._columns: dict[ColumnName, Column] = {}

    def column(self, name: ColumnName) -> Column:
        """Return a stored column, under the fingerprint that readers follow."""
        if name not in self._columns:
            home = self.dataset.store.embeddings(name)
            self._columns[name] = Column(home, self.dataset.store.followed(home) or "")
        return self._columns[name]


class ShardArrays(ShardTables):
    """Reads one shard in bulk, as arrays with no Python object for each sample.

    A sample is identified by its position in the manifest, which is also its position in the
    decisions. Only the requested parts of each table are decoded. Unusual cases, such as a stale
    receipt, are left to `ShardReader`, so both classes give the same answers and errors.
    """

    def __init__(self, shards: BulkReadContext, name: str) -> None:
        super().__init__(shards.dataset.store, name)
        if not self._store.has(self._store.manifest(name)):
            raise NotStoredError(f"Shard {name} has not been built. Run the pipeline.")
        self._whole, self._shards = shards.dataset.open(name), shards

    def _read(self, path: Location, facts: type[F]) -> tuple[LazyTable, Header[F]]:
        return self._store.open_table(path, facts)

    def __len__(self) -> int:
        return len(self._manifest[0])

    def values(self, column: str) -> pa.Array:
        """Return one column of the manifest's table, such as `key` or `text:caption`."""
        table, field = self._manifest[0], self._whole.fields.get(column.partition(":")[2])
        if field and field.column:
            self._whole.column(field.column)  # It raises if the texts are yet to be generated.
            table = samples_table(list(self._whole.samples.values()))
        try:
            return table[column].combine_chunks()
        except KeyError:
            raise self._behind(column.rpartition(":")[2]) from None

    @cached_property
    def _decisions(self) -> LazyTable:
        decisions: LazyTable | None = self._after_filters
        if decisions is None or len(decisions) != len(self):
            raise self._behind("selection")
        return decisions

    def kept(self) -> Array:
        """Return the positions of the kept samples."""
        decisions = self._decisions
        assert self._selection is not None
        for column, _ in map(ArrayRef.parse, self._selection[1].facts.late_columns):
            with suppress(NotStoredError):
                path = self._receipt(column, self._shards.column(column))
                states = self._store.open_table(path, NoFacts)[0]["state"]
                if pc.index(states, "failed").as_py() >= 0:
                    outcomes = self._whole.decisions.values()
                    return np.flatnonzero([outcome.status == "kept" for outcome in outcomes])
        return np.flatnonzero(pc.equal(decisions["status"], _KEPT).to_numpy())

    def survivors(self, field: str, positions: Array, *, every: bool) -> tuple[Array, Array]:
        """Return how many items each of these samples has, and the items' numbers, concatenated.

        The items are a sample's surviving captions, or without `every` only the first. A sample
        with no surviving caption has the item 0.
        """
        ones, decisions = np.ones(len(positions), np.int32), self._decisions
        try:
            lists = decisions[f"captions:{field}"].combine_chunks()
        except KeyError:
            return ones, ones - 1
        offsets, numbers = lists.offsets.to_numpy(), np.append(lists.values.to_numpy(), 0)
        lengths = np.diff(offsets)[positions]
        starts = np.where(lengths > 0, offsets[positions], len(numbers) - 1)
        if not every:
            return ones, numbers[starts]
        counts = np.maximum(lengths, 1)
        return counts, numbers[np.repeat(starts - starts_of(counts), counts) + range(counts.sum())]

    def first_scores(self, name: str) -> list[float | None]:
        """Return each sample's first score under a name, or None if it has none."""
        try:
            return [
                scores and scores[0] for scores in self._decisions[f"scores:{name}"].to_pylist()
            ]
        except KeyError:
            return [None] * len(self)

    def texts(self, field: str) -> tuple[Array, pa.Array]:
        """Return the index of each sample's first text, and all texts of the field.

        A sample with no text has one empty text.
        """
        lists = self.values(f"text:{field}")
        if not (lengths := pc.list_value_length(lists).to_numpy()).all():
            lists = pc.if_else(lengths == 0, pa.scalar([""], lists.type), lists)
        return starts_of(np.maximum(lengths, 1)), lists.flatten()

    def all_items(self, name: ColumnName, checksums: bool = True) -> tuple[Array, Items]:
        """Return the index of each sample's first item, and all items of a stored column.

        An item counts as stored only if it is up to date.
        """
        path = self._receipt(name, column := self._shards.column(name))
        receipt, header = self._store.open_table(path, ReceiptFacts)
        together = self._shards.together(self.name)
        ids = together.get("manifest"), together.get(f"embeddings/{name}/{column.fingerprint}")
        # A version shows that the receipt was made from this manifest, so no digest is compared.
        is_recorded = ids == (self._manifest[1].version, header.version)
        if is_recorded and (texts := self._whole.fields[name.field].column):
            folder = f"embeddings/{texts}/{self._shards.column(texts).fingerprint}"
            is_recorded = together.get(folder, "") == self._version_of(texts)
        if not is_recorded:
            receipt, reader = self._current_rows(name), self._whole.column(name)
            column, header = reader.column, reader.header
        count, facts = len(receipt), header.facts.segments
        places, starts, done = np.zeros(count, PLACE), np.arange(count), None
        if not is_recorded or header.facts.samples != count:
            starts = np.flatnonzero(receipt["number"].to_numpy() == 0)
        if not is_recorded or header.facts.items != count:
            done, places["segment"] = np.flatnonzero(pc.equal(receipt["state"], "done")), -1

        def stored(column: str) -> pa.ChunkedArray:
            return receipt[column] if done is None else receipt[column].take(done)

        at = slice(None) if done is None else done
        several = len(facts) > 1
        places["segment"][at] = pc.index_in(stored("segment"), pa.array(facts)) if several else 0
        places["row"][at] = stored("row").to_numpy()
        if checksums:
            places["checksum"][at] = _from_hex(stored("checksum").combine_chunks())
        segments = [Segment(column.folder / file, facts[file]) for file in facts]
        return starts, Items(places, segments)

    def _current_rows(self, name: ColumnName) -> pa.Table:
        """Return a row for each item of the manifest: the receipt's row, if that is up to date."""
        whole, rows = self._whole, []
        if whole._manifest[1].version != self._manifest[1].version:
            raise self._behind(name)
        for key, sample in whole.samples.items():
            for number in range(len(whole.fields[name.field].digests(sample))):
                rows.append({"number": number, "state": ""})
                with suppress(NotStoredError):
                    rows[-1] = whole.item(key, name, number)._asdict()
        return pa.Table.from_pylist(rows, whole.column(name).items.table.schema)

    def require_stored(
        self, name: ColumnName, items: Items, positions: Array, numbers: Array
    ) -> None:
        """Raise `NotStoredError` if an item is not stored, unless its field is optional and absent.

        `items[i]` is item `numbers[i]` of the sample at `positions[i]`.
        """
        is_optional = self._whole.fields[name.field].is_optional
        for lacking in np.flatnonzero(items.places["segment"] < 0):
            key = self.values("key")[positions[lacking]].as_py()
            if is_optional and not self._whole.kept_sample(key).numbers(ArrayRef(name)):
                continue
            self._whole.item(key, name, int(numbers[lacking]))  # It says why.
            raise self._behind(name)


def starts_of(counts: Array) -> Array:
    starts: Array = counts.cumsum() - counts
    return starts


def _from_hex(texts: pa.Array) -> Array:
    """Parse texts of 16 hex digits as 64-bit numbers."""
    digits = texts.cast(pa.binary(16))
    start = 16 * digits.offset
    data = digits.buffers()[1][start : start + 16 * len(texts)].to_pybytes() if len(texts) else b""
    return np.frombuffer(bytes.fromhex(data.decode()), ">u8")
