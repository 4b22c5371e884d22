"""One shard's stored results, joined by key. Filters, exports and readers all look through this."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from embedding_assets.core.digests import digest_text
from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.core.options import ArrayRef
from embedding_assets.core.sample import Array, Arrays, ImageRef, Sample
from embedding_assets.store import tables
from embedding_assets.store.columns import Column, ColumnReader, Item
from embedding_assets.store.decisions import Decision, read_decisions
from embedding_assets.store.samples import read_samples
from embedding_assets.store.store import Store

HEADERS = "headers"
"""The preprocessed column, per image field, that holds each image's size and format."""


class NotStoredError(EmbeddingAssetsError, KeyError):
    """There is no up-to-date array for what was asked."""

    __str__ = Exception.__str__


class ImageHeader(NamedTuple):
    width: int
    """As stored in the file, before any EXIF rotation."""
    height: int
    orientation: int
    extension: str

    @classmethod
    def of(cls, arrays: Arrays) -> "ImageHeader":
        width, height, orientation = arrays["geometry"].tolist()
        return cls(width, height, orientation, arrays["extension"].tobytes().decode())


class ShardView:
    """Hands out an array only if it was computed from what the manifest now holds."""

    def __init__(self, store: Store, shard: str, read_image: Callable[[ImageRef], bytes]) -> None:
        self.shard = shard
        self.read_image = read_image
        """An image's original bytes, checked against its digest."""
        self._store = store
        samples, self._manifest = read_samples(store.manifest(shard))
        self.samples = {sample.key: sample for sample in samples}
        self._readers: dict[str, ColumnReader] = {}

    @cached_property
    def _selection(self) -> tuple[dict[str, Decision], tables.Header | None]:
        path = self._store.selection(self.shard)
        if path.exists():
            decisions, header = read_decisions(path)
            if header.facts["manifest"] == self._manifest.version:
                return {decision.key: decision for decision in decisions}, header
        return {}, None

    @property
    def selected(self) -> dict[str, Decision]:
        """The shard's own decisions. Empty while `selection` is behind the manifest."""
        return self._selection[0]

    @cached_property
    def judged(self) -> dict[str, Decision]:
        """After every filter. Empty while one is behind."""
        decisions, selection = self._selection
        if selection is None or not selection.facts["dataset_filters"]:
            return decisions
        path = self._store.dataset_selection(self.shard)
        if path.exists():
            final, header = read_decisions(path)
            if header.inputs == selection.version:
                return {decision.key: decision for decision in final}
        return {}

    @cached_property
    def decisions(self) -> dict[str, Decision]:
        """The outcome: `judged`, less the samples on which an `only: kept` encoder then failed."""
        decisions, selection = dict(self.judged), self._selection[1]
        for column in selection.facts["late_columns"] if selection and decisions else ():
            with suppress(NotStoredError):
                for key, reason in self.failures(column).items():
                    if decisions[key].status == "kept":
                        decisions[key] = replace(decisions[key], status="failed", reason=reason)
        return decisions

    def failures(self, column: str, *, preprocessed: bool = False) -> dict[str, str]:
        """The reason of each sample whose present input failed in the column."""
        field = column.partition("/")[2]
        return {
            key: item.note
            for key, items in self.reader(column, preprocessed=preprocessed).by_key.items()
            for item in reversed(items)
            if item.state == "failed" and key in self.samples and self._is_current(item, field)
        }

    def _is_current(self, item: Item, field: str) -> bool:
        sample = self.samples[item.key]
        if field in sample.images:
            return item.digest == sample.images[field].digest
        texts = sample.texts.get(field) or [""]
        return item.number < len(texts) and item.digest == digest_text(texts[item.number])

    def kept(self) -> list["KeptSample"]:
        """The kept samples, in the order of their keys."""
        if len(self.decisions) != len(self.samples):
            raise self._behind("selection")
        return [
            KeptSample(self, self.samples[key], decision)
            for key, decision in self.decisions.items()
            if decision.status == "kept"
        ]

    def _behind(self, what: str) -> NotStoredError:
        return NotStoredError(f"{what} is not up to date in shard {self.shard}. Run the pipeline.")

    def reader(self, name: str, *, preprocessed: bool = False) -> ColumnReader:
        home = (self._store.preprocessed if preprocessed else self._store.embeddings) / name
        place = str(home)
        if place not in self._readers:
            column = Column.current(home)
            if column is None or not column.receipt(self.shard).exists():
                raise self._behind(name)
            self._readers[place] = ColumnReader(column, self.shard)
        return self._readers[place]

    def item(self, key: str, column: str, number: int = 0, *, preprocessed: bool = False) -> Item:
        """A done item of `encoder/field`."""
        items = self.reader(column, preprocessed=preprocessed).by_key.get(key, [])
        if not 0 <= number < len(items) or items[number].state != "done":
            decision = self.decisions.get(key)
            why = f" ({decision.reason})" if decision and decision.reason else ""
            others = ", ".join(str(item.number) for item in items if item.state == "done")
            hint = f" It has the item(s) {others}." if others else ""
            raise NotStoredError(f"{key!r} has no item {number} in {column}{why}.{hint}")
        if not self._is_current(items[number], column.partition("/")[2]):
            raise self._behind(column)
        return items[number]

    def arrays(self, key: str, column: str, number: int = 0) -> Arrays:
        return self.reader(column).read(self.item(key, column, number))

    def array(self, key: str, ref: ArrayRef, number: int = 0) -> Array:
        arrays = self.arrays(key, ref.column, number)
        if ref.array is None:
            return next(iter(arrays.values()))
        if ref.array not in arrays:
            raise NotStoredError(
                f"{ref.column} has no array {ref.array!r}. It has: {', '.join(arrays)}."
            )
        return arrays[ref.array]

    def image_header(self, key: str, field: str) -> ImageHeader:
        column = f"{HEADERS}/{field}"
        item = self.item(key, column, preprocessed=True)
        return ImageHeader.of(self.reader(column, preprocessed=True).read(item))

    def close(self) -> None:
        """Close the open segments. The view stays usable."""
        for reader in self._readers.values():
            reader.close()


class KeptSample(NamedTuple):
    """A kept sample, as an export sees it: only the captions that survived."""

    view: ShardView
    sample: Sample
    decision: Decision

    @property
    def key(self) -> str:
        return self.sample.key

    def captions(self, field: str) -> list[str]:
        return [self.sample.texts[field][number] for number in self.decision.captions[field]]

    def numbers(self, ref: ArrayRef) -> list[int]:
        """The items of a column that belong in an export."""
        return self.decision.captions.get(ref.field) or [0]

    def array(self, ref: ArrayRef) -> Array:
        """The image's array, or that of the first surviving caption."""
        return self.view.array(self.key, ref, self.numbers(ref)[0])

    def arrays(self, ref: ArrayRef) -> tuple[Arrays, dict[str, Any]]:
        """All arrays of that same item, and what its encoder recorded."""
        item = self.view.item(self.key, ref.column, self.numbers(ref)[0])
        reader = self.view.reader(ref.column)
        return reader.read(item), reader.info(item)

    def checksums(self, ref: ArrayRef) -> list[str]:
        """Stands for the arrays' values without reading them."""
        return [self.view.item(self.key, ref.column, n).checksum for n in self.numbers(ref)]


class DatasetView:
    """Every shard, with only the most recently used in memory."""

    def __init__(self, store: Store, read_image: Callable[[ImageRef], bytes]) -> None:
        self._store, self._read_image = store, read_image
        self._views: OrderedDict[str, ShardView] = OrderedDict()

    def shard(self, shard: str) -> ShardView:
        if shard not in self._views:
            if not self._store.manifest(shard).exists():
                raise NotStoredError(f"Shard {shard} has not been built. Run the pipeline.")
            self._views[shard] = ShardView(self._store, shard, self._read_image)
            if len(self._views) > 64:
                self._views.popitem(last=False)[1].close()
        self._views.move_to_end(shard)
        return self._views[shard]

    def kept(self) -> Iterator[KeptSample]:
        """The kept samples, shard by shard."""
        for shard in self._store.shards():
            yield from self.shard(shard).kept()

    def sample(self, shard: str, key: str) -> KeptSample:
        view = self.shard(shard)
        return KeptSample(view, view.samples[key], view.decisions[key])

    def order(self) -> dict[str, str]:
        """Each key's shard, in the order of the source."""
        table, _ = tables.read_table(self._store.order)
        return dict(zip(table["key"].to_pylist(), table["shard"].to_pylist(), strict=True))

    def close(self) -> None:
        while self._views:
            self._views.popitem()[1].close()
