"""Selects samples across shards, and gathers their requested data into a few large arrays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.core.errors import PipelineError, unknown
from embedding_assets.core.references import ColumnName
from embedding_assets.core.sample import Array
from embedding_assets.core.source_columns import column_called
from embedding_assets.core.splits import Splits, split_problem
from embedding_assets.core.threads import in_order
from embedding_assets.store.fields import Field
from embedding_assets.store.items import Items
from embedding_assets.store.order import shards_of
from embedding_assets.store.reader import NotStoredError
from embedding_assets.store.shard_arrays import BulkReadContext, ShardArrays

_decode_row = msgspec.json.Decoder(dict[str, Any]).decode


@dataclass(frozen=True)
class Request:
    """The data to read for each sample: stored columns, fields, source columns and clusters."""

    columns: Sequence[ColumnName] = ()
    texts: Sequence[str] = ()
    media: Sequence[Field] = ()
    source_columns: Sequence[str] = ()
    clusters: Sequence[str] = ()
    splits: bool = False
    """Whether to read each sample's split."""
    every_caption: bool = False
    """Whether to read every surviving caption, rather than only the first."""
    checksums: bool = True
    """Whether to load the items' checksums. Without them, only whole segments can be read."""


@dataclass
class Part:
    """The requested data of the selected samples in one shard.

    A text field has one entry for each caption, ordered by sample.
    """

    keys: pa.Array
    counts: dict[str, Array] = field(default_factory=dict)
    """For each field, the number of entries that each sample has."""
    items: dict[ColumnName, Items] = field(default_factory=dict)
    values: dict[str, pa.Array] = field(default_factory=dict)
    """For each field, the texts or the locations of the media files."""
    spans: dict[str, pa.Array] = field(default_factory=dict)
    """For each field of clips, the start and the end of each entry."""
    cells: dict[str, list[Any]] = field(default_factory=dict)
    splits: Sequence[str] = ()


class Samples(NamedTuple):
    """A selection of samples: all kept samples, or the samples with the given `keys`.

    `split` narrows either selection to one split.
    """

    shards: BulkReadContext
    splits: Splits | None
    split: str | None = None
    keys: pa.Array | None = None

    def parts(self, request: Request) -> Iterator[Part]:
        """Yield the requested data shard by shard. Within a shard, samples are in key order."""
        if self.split is not None and (problem := split_problem(self.splits, self.split)):
            raise PipelineError(f"There is no split {self.split!r}: {problem}")
        seen_splits: set[str] = set()
        seen_columns: set[str] = set()

        def gather(shard: tuple[str, pa.Array | None]) -> Part | None:
            return self._part(*shard, request, seen_splits.update, seen_columns.update)

        threads = self.shards.dataset.store.root.readers
        with closing(in_order(gather, self._keys_by_shard(), threads)) as parts:
            yield from (part for part in parts if part is not None)
        if self.splits and seen_splits and self.keys is None:
            if (column := self.splits.source_column) not in (None, *seen_columns):
                raise PipelineError(f"splits: {unknown('source column', column, seen_columns)}")
            if not self.splits.names and self.split not in (None, *seen_splits):
                raise PipelineError(unknown("split", self.split, sorted(seen_splits - {""})))
        for name in request.source_columns:
            if column_called(name, seen_columns) is None:
                raise MissingColumnError(name, sorted(seen_columns))

    def _keys_by_shard(self) -> Iterator[tuple[str, pa.Array | None]]:
        store = self.shards.dataset.store
        if self.keys is None:
            yield from ((name, None) for name in store.shards())
            return
        found = shards_of(store, self.keys)
        known = pa.array([key for keys in found.values() for key in keys], self.keys.type)
        for key in self.keys.filter(pc.invert(pc.is_in(self.keys, known)))[:1].to_pylist():
            raise NotStoredError(f"There is no sample with the key {key!r}. Keys are strings.")
        yield from ((name, pa.array(keys, pa.string())) for name, keys in found.items())

    def _part(
        self,
        name: str,
        keys: pa.Array | None,
        request: Request,
        saw_splits: Callable[[Sequence[str]], None],
        saw_columns: Callable[[Any], None],
    ) -> Part | None:
        splits = self.splits if request.splits or self.split is not None else None
        needs_rows = request.source_columns or (splits and splits.source_column is not None)
        clips = [f.name for f in request.media if f.file_field != f.name]
        fields = dict.fromkeys([*(c.field for c in request.columns), *request.texts, *clips])
        shard = ShardArrays(self.shards, name)
        if not len(shard):
            return None
        positions = shard.kept() if keys is None else _positions(shard, keys)
        rows: list[dict[str, Any]] = [{}] * len(shard)
        if needs_rows:
            rows = list(map(_decode_row, strings(shard.values("row"))))
            saw_columns(set().union(*rows))
        names: list[str] = []
        if splits:
            every_key = strings(shard.values("key"))
            if splits.is_by_cluster:
                every = list(map(splits.of_cluster, every_key, shard.first_scores(f"{splits.by}/")))
            else:
                every = list(map(splits.of, every_key, rows))
            saw_splits(every)
            if self.split is not None:
                positions = positions[np.array(every, object)[positions] == self.split]
            names = [every[position] for position in positions.tolist()] if request.splits else []
        found = shard.values("key")
        part = Part(found if len(found) == len(positions) else found.take(positions), splits=names)
        for column in request.clusters:
            found_in = shard.first_scores(f"{column}/")
            part.cells[column] = [None if (c := found_in[p]) is None else int(c) for p in positions]
        for column in request.source_columns:
            part.cells[column] = [
                (row := rows[position]).get(column_called(column, row) or "")
                for position in positions.tolist()
            ]
        for media in request.media:
            part.values[media.name] = shard.values(f"image:{media.file_field}").take(positions)
        for name in fields if len(positions) else ():
            _add_field(part, shard, name, positions, request)
        return part if len(positions) else None


class MissingColumnError(NotStoredError):
    """Raised when a requested source column is in no row of the source."""

    def __init__(self, name: str, source_columns: list[str]) -> None:
        super().__init__(unknown("column", name, source_columns))
        self.name, self.source_columns = name, source_columns


def _add_field(
    part: Part, shard: ShardArrays, name: str, positions: Array, request: Request
) -> None:
    stored = {c: shard.all_items(c, request.checksums) for c in request.columns if c.field == name}
    if any(len(items.places) == len(shard) for _, items in stored.values()):  # One for each sample.
        part.counts[name], numbers = np.ones(len(positions), np.int32), np.zeros_like(positions)
    else:
        part.counts[name], numbers = shard.survivors(name, positions, every=request.every_caption)
    owners = np.repeat(positions, part.counts[name]) if request.every_caption else positions
    for column, (starts, items) in stored.items():
        part.items[column] = items.take(starts[owners] + numbers)
        shard.require_stored(column, part.items[column], owners, numbers)
    if name in request.texts:
        starts, texts = shard.texts(name)
        part.values[name] = texts.take(starts[owners] + numbers)
    if any(media.name == name != media.file_field for media in request.media):
        spans = shard.values(f"spans:{name}").to_pylist()
        chosen = zip(owners.tolist(), numbers.tolist(), strict=True)
        found = [spans[owner][number] if spans[owner] else None for owner, number in chosen]
        part.spans[name] = pa.array(found, pa.list_(pa.int64()))


def _positions(shard: ShardArrays, keys: pa.Array) -> Array:
    found = pc.index_in(keys, shard.values("key"))
    for key in keys.filter(found.is_null())[:1].to_pylist():
        raise NotStoredError(f"The sample {key!r} has not been built yet. Run the pipeline.")
    return np.sort(found.to_numpy())


def strings(values: pa.Array) -> list[str]:
    """Convert an Arrow array of strings to a list, faster than `to_pylist`."""
    return values.to_numpy(zero_copy_only=False).tolist()  # type: ignore[no-any-return]
