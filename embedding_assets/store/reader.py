"""The one reader of stored results. Stages, filters, exports and users all read through it."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.core.digests import digest_of
from embedding_assets.core.large_file import Content, LargeFile
from embedding_assets.core.references import ArrayRef, ColumnName
from embedding_assets.core.sample import (
    MICROSECONDS,
    Array,
    Arrays,
    ImageRef,
    Sample,
    field_and_number,
)
from embedding_assets.store.columns import Column, ColumnReader, Item
from embedding_assets.store.decisions import Decision, decisions_of
from embedding_assets.store.fields import Field, ReadImage
from embedding_assets.store.locations import Location
from embedding_assets.store.order import keys_in_order
from embedding_assets.store.rows import KeyedRows
from embedding_assets.store.samples import samples_of
from embedding_assets.store.shard_tables import NotStoredError as NotStoredError
from embedding_assets.store.shard_tables import ShardTables
from embedding_assets.store.store import Store, shard_name
from embedding_assets.store.tables import F, Header

_MOST_OPEN_SHARDS = 64


def array_in(arrays: Arrays, ref: ArrayRef) -> Array:
    """Return the array that `ref` names from an item's arrays, by default the first."""
    if ref.array is None:
        return next(iter(arrays.values()))
    if ref.array not in arrays:
        raise NotStoredError(
            f"{ref.column} has no array {ref.array!r}. It has: {', '.join(arrays)}."
        )
    return arrays[ref.array]


class ImageHeader(NamedTuple):
    """The size, orientation, format and length of an image or a video, known without decoding."""

    width: int
    """The width as stored in the file, before any EXIF rotation."""
    height: int
    orientation: int
    extension: str
    seconds: float = 0
    frames: int = 0
    """The number of frames: at least 1 for a video, and 0 for an image."""

    @classmethod
    def of(cls, arrays: Arrays) -> "ImageHeader":
        width, height, orientation = arrays["geometry"].tolist()
        duration, frames = arrays["timing"].tolist() if "timing" in arrays else (0, 0)
        extension = arrays["extension"].tobytes().decode()
        return cls(width, height, orientation, extension, duration / MICROSECONDS, frames)


class ShardReader(ShardTables):
    """Reads one shard's samples, decisions and arrays.

    It returns an array only if the array was computed from what its field now holds.
    """

    def __init__(self, dataset: "DatasetReader", name: str) -> None:
        super().__init__(dataset.store, name)
        self.fields, self.read_image = dataset.fields, dataset.read_image
        self._open_large = dataset.open_large
        self.in_bulk = False
        """Whether to read small vectors a file at a time. Stages set this, as they read most
        rows."""
        self.only_keys: pa.Array | None = None
        """The only keys to read, so that other samples cost no time. Set it before any read."""
        self._current: dict[object, ColumnReader] = {}
        self._columns: dict[Column, ColumnReader] = {}
        self._firsts: dict[ColumnName, dict[str, Item]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for reader in self._columns.values():
            reader.close()
        # These refer to the reader, so they would stay until the garbage collector's next pass.
        for name in ("samples", "selected", "filtered", "decisions"):
            vars(self).pop(name, None)
        for known in (self._current, self._columns, self._firsts):
            known.clear()

    def _read(self, path: Location, facts: type[F]) -> tuple[pa.Table, Header[F]]:
        table, header = super()._read(path, facts)
        if self.only_keys is not None:
            table = table.filter(pc.is_in(table["key"], self.only_keys))
        return table, header

    @cached_property
    def samples(self) -> Mapping[str, Sample]:
        return KeyedRows(self._manifest[0], lambda rows: self._filled(samples_of(rows)))

    def _filled(self, samples: list[Sample]) -> dict[str, Sample]:
        for field in (field for field in self.fields.values() if field.column):
            filling: dict[str, list[Arrays]] = {}
            with suppress(NotStoredError):
                filling = {sample.key: self._backing(field, sample) for sample in samples}
            for sample in samples:
                field.fill(sample, filling.get(sample.key, []))
        return {sample.key: sample for sample in samples}

    def _backing(self, field: Field, sample: Sample) -> list[Arrays]:
        assert field.column is not None
        reader = self.column(field.column)
        items = self._current_items(reader, field.origin, sample)
        if not items and self._selection and str(field.column) in self._selection[1].facts.texts:
            items = reader.items.get(sample.key, [])  # The prompt was edited after the last run.
        return [reader.read(item) if item.state == "done" else {} for item in items]

    def value(self, key: str, field: Field, number: int = 0) -> Any:
        """Return the input of one item: a text, or an image's bytes."""
        return field.read(self.samples[key], number, self.read_image)

    def content_of(self, ref: ImageRef) -> Content:
        """Return a file's content for a reader that takes it in pieces, as that of videos does."""
        return (self._open_large and self._open_large(ref)) or self.read_image(ref)

    def inputs_of(self, field: Field) -> Callable[[str, int], Any] | None:
        """Return a function that reads an input by key and number, for corrections to check."""
        return lambda key, number: self.value(key, field, number)

    def undecodable(self, field: str) -> set[str]:
        """Return the digests of the images that failed in preprocessing."""
        return self.headers(self.fields[field].file_field).failed_digests()

    def reader(self, column: Column, *, missing_ok: bool = False) -> ColumnReader:
        if column not in self._columns:
            receipt, read = column.receipt(self.name), self._read
            self._columns[column] = ColumnReader(column, receipt, read, missing_ok=missing_ok)
            self._columns[column].in_bulk = self.in_bulk
        return self._columns[column]

    def _followed(self, name: object, home: Location) -> ColumnReader:
        self._receipt(name, column := Column(home, self._store.followed(home) or ""))
        return self._current.setdefault(name, self.reader(column))

    def column(self, name: ColumnName) -> ColumnReader:
        return self._current.get(name) or self._followed(name, self._store.embeddings(name))

    def headers(self, field: str) -> ColumnReader:
        """Return the column that holds each image's size and format, or its decoding error."""
        name = f"headers/{field}"
        return self._current.get(name) or self._followed(name, self._store.headers(field))

    def _current_items(self, reader: ColumnReader, field: Field, sample: Sample) -> list[Item]:
        digests = dict(enumerate(field.digests(sample)))
        return [i for i in reader.items.get(sample.key, ()) if i.digest == digests.get(i.number)]

    def failures(self, reader: ColumnReader, field: str | Field) -> dict[str, str]:
        """Return the reason, by key, of each sample whose present input failed in the column."""
        field = self.fields[field] if isinstance(field, str) else field
        return {
            key: item.detail
            for key in reader.items.where("state", "failed")
            if key in self.samples
            for item in reversed(self._current_items(reader, field, self.samples[key]))
            if item.state == "failed"
        }

    def _first_items(self, column: ColumnName) -> dict[str, Item]:
        """Return each sample's first item, if it is done and made from the present input."""
        if column not in self._firsts:
            digest, samples = self.fields[column.field].digest, self.samples
            self._firsts[column] = {
                key: first
                for key, (first, *_) in self.column(column).items.items()
                if first.state == "done"
                and key in samples
                and first.digest == digest(samples[key], 0)
            }
        return self._firsts[column]

    def item(self, key: str, column: ColumnName, number: int = 0) -> Item:
        """Return an item that is done and up to date, or raise `NotStoredError`."""
        if self.in_bulk and not number and (item := self._first_items(column).get(key)):
            return item
        items = self.column(column).items.get(key, [])
        if not 0 <= number < len(items) or items[number].state != "done":
            decision = self.decisions.get(key)
            why = f" ({decision.reason})" if decision and decision.reason else ""
            others = ", ".join(str(item.number) for item in items if item.state == "done")
            hint = f" It has the item(s) {others}." if others else ""
            raise NotStoredError(f"{key!r} has no item {number} in {column}{why}.{hint}")
        if items[number].digest != self.fields[column.field].digest(self.samples[key], number):
            raise self._behind(column)
        return items[number]

    def array(self, key: str, ref: ArrayRef, number: int = 0) -> Array:
        return array_in(self.column(ref.column).read(self.item(key, ref.column, number)), ref)

    def image_header(self, key: str, name: str) -> ImageHeader:
        """Return the header of the image that the sample holds under this `item_name`."""
        return ImageHeader.of(self.header_arrays(key, name))

    def header_arrays(self, key: str, name: str) -> Arrays:
        field, number = field_and_number(name)
        reader = self.headers(field)
        for item in self._current_items(reader, self.fields[field], self.samples[key]):
            if item.state == "done" and item.number == number:
                return reader.read(item)
        raise self._behind(f"The header of {key!r}")

    @cached_property
    def selected(self) -> Mapping[str, Decision]:
        """The decisions before the dataset filters. Empty while `selection` is stale."""
        return KeyedRows(self._selection[0], decisions_of) if self._selection else {}

    @cached_property
    def filtered(self) -> Mapping[str, Decision]:
        """The decisions after every filter. Empty while any filter is stale."""
        return {} if self._after_filters is None else KeyedRows(self._after_filters, decisions_of)

    @cached_property
    def decisions(self) -> Mapping[str, Decision]:
        """The final decisions: `filtered`, plus the failures of `only: kept` encoders."""
        if self._selection is None or self._after_filters is None:
            return {}
        failures: dict[str, str] = {}
        for column, _ in map(ArrayRef.parse, self._selection[1].facts.late_columns):
            with suppress(NotStoredError):
                if column.field in self.fields:
                    failures = self.failures(self.column(column), column.field) | failures

        def convert(rows: pa.Table) -> dict[str, Decision]:
            decisions = decisions_of(rows)
            for key in decisions.keys() & failures.keys():
                decisions[key].reject("failed", failures[key])
            return decisions

        return KeyedRows(self._after_filters, convert)

    def kept_sample(self, key: str) -> "KeptSample":
        return KeptSample(self, self.samples[key], self.decisions[key])

    def kept(self) -> list["KeptSample"]:
        """Return the kept samples, in the order of their keys."""
        if len(self.decisions) != len(self.samples):
            raise self._behind("selection")
        samples, kept = self.samples, (d for d in self.decisions.values() if d.status == "kept")
        return [KeptSample(self, samples[decision.key], decision) for decision in kept]


class KeptSample(NamedTuple):
    """A kept sample, as an export sees it: only the captions that survived."""

    shard: ShardReader
    sample: Sample
    decision: Decision

    @property
    def key(self) -> str:
        return self.sample.key

    def captions(self, field: str) -> list[str]:
        return [self.sample.texts[field][number] for number in self.decision.captions[field]]

    def order(self) -> str:
        """Return a digest of the order of the fields and scores, which other digests ignore."""
        return digest_of([*self.sample.texts], [*self.sample.images], [*self.decision.scores])

    def numbers(self, ref: ArrayRef) -> Sequence[int]:
        """Return the numbers of a column's items to export. An optional field may have none."""
        if self.shard.fields[ref.field].is_optional:
            items = self.shard.column(ref.column).items.get(self.key, ())
            if items and all(item.state == "skipped" for item in items):
                return ()
        return self.decision.captions.get(ref.field) or range(len(self.sample.refs(ref.field)) or 1)

    def _first_item(self, ref: ArrayRef) -> Item:
        return self.shard.item(self.key, ref.column, self.numbers(ref)[0])

    def array(self, ref: ArrayRef) -> Array:
        """Return the array of the first image, or of the first surviving caption."""
        return self.shard.array(self.key, ref, self.numbers(ref)[0])

    def each_array(self, ref: ArrayRef) -> list[Array]:
        """Return the array of every image, or of every surviving caption."""
        return [self.shard.array(self.key, ref, number) for number in self.numbers(ref)]

    def arrays(self, ref: ArrayRef) -> Arrays:
        """Return all named arrays of the first image, or of the first surviving caption."""
        return self.shard.column(ref.column).read(self._first_item(ref))

    def info(self, ref: ArrayRef) -> dict[str, Any]:
        """Return what the encoder recorded when it made the first exported item."""
        return self.shard.column(ref.column).info(self._first_item(ref))

    def checksums(self, ref: ArrayRef) -> list[str]:
        """Return each exported item's checksum, which identifies its values without a read."""
        return [self.shard.item(self.key, ref.column, n).checksum for n in self.numbers(ref)]


class DatasetReader:
    """Reads all shards of a store. Within a `with` block, the most recently used stay open."""

    def __init__(
        self,
        store: Store,
        fields: Iterable[Field],
        read_image: ReadImage,
        open_large: Callable[[ImageRef], LargeFile | None] | None = None,
    ) -> None:
        self.store, self.read_image, self.open_large = store, read_image, open_large
        self.fields = {field.name: field for field in fields}
        self._open: OrderedDict[str, ShardReader] = OrderedDict()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._open:
            self._open.popitem()[1].__exit__()

    def open(self, name: str) -> ShardReader:
        """Return a new reader of the shard as it is now, for a `with` block of its own."""
        return ShardReader(self, name)

    def hold(self, shard: ShardReader) -> None:
        """Make the `shard` method return this reader, for the rest of the `with` block."""
        self._open[shard.name] = shard

    def shard(self, name: str) -> ShardReader:
        if name not in self._open:
            if not self.store.has(self.store.manifest(name)):
                raise NotStoredError(f"Shard {name} has not been built. Run the pipeline.")
            self._open[name] = self.open(name)
            if len(self._open) > _MOST_OPEN_SHARDS:
                self._open.popitem(last=False)[1].__exit__()
        self._open.move_to_end(name)
        return self._open[name]

    def only(self, name: str) -> ShardReader:
        """Return the shard and close all others, for a reader that takes them in order."""
        if name not in self._open:
            self.__exit__()
        return self.shard(name)

    def shards(self) -> Sequence[str]:
        return self.store.shards()

    def kept(self) -> Iterator[KeptSample]:
        """Yield the kept samples, shard by shard."""
        for name in self.shards():
            yield from self.only(name).kept()

    def order(self) -> dict[str, str]:
        """Return each key's shard, in the order of the source."""
        return {
            key: shard_name(number)
            for keys, shards in keys_in_order(self.store)
            for key, number in zip(keys.to_pylist(), shards.tolist(), strict=True)
        }
