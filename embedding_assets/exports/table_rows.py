"""Turns samples into the rows of an Arrow table: one for each sample, or each text or clip."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.references import ArrayRef
from embedding_assets.core.sample import field_and_number
from embedding_assets.core.source_columns import ColumnType, as_type, name_beside
from embedding_assets.exports.base import Origin
from embedding_assets.exports.clips import clip_files, place_of
from embedding_assets.exports.features import as_feature
from embedding_assets.store.fields import clip_captions
from embedding_assets.store.reader import KeptSample

ITEM_COLUMNS = {"item", "start", "end"}
_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


class Row(NamedTuple):
    """The values of one row of an exported table, before conversion to Arrow."""

    key: str
    captions: dict[str, list[str]]
    scores: dict[str, float]
    split: str | None
    cells: list[Any]
    vectors: dict[str, list[Any]]
    images: dict[str, list[bytes]]
    item: tuple[int, float, float] | None = None
    """The item's number, start and end, if the table has a row for each item."""


@dataclass(frozen=True)
class Rows:
    """Reads kept samples as rows, and builds Arrow tables or Parquet files from the rows.

    The table's columns are in this order: images, key, texts, scores, split, source columns and
    vectors.
    """

    origin: Origin
    arrays: Mapping[str, ArrayRef]
    every_caption: bool
    per: str | None
    """The field of texts or clips whose items each get a row."""
    source_columns: Mapping[str, pa.DataType]
    split_of: Callable[[KeptSample], str] | None = None
    read_image: Callable[[KeptSample, str], bytes] | None = None
    group: int = 4096
    """The number of rows in a Parquet row group."""
    features: Mapping[str, Any] = field(default_factory=dict)
    """The source columns' features, as the `datasets` library describes types."""
    widths: Mapping[str, int] = field(default_factory=dict)
    """The width of each vector column that may hold nulls. A column with no width here is written
    as variable-length lists, the only form that all Parquet readers accept."""

    def cells(self, kept: KeptSample) -> list[Any]:
        row = kept.sample.row if self.source_columns else {}
        return [as_feature(row.get(c), self.features.get(c)) for c in self.source_columns]

    def read(self, kept: KeptSample) -> list[Row]:
        read, images = self.read_image, defaultdict[str, list[bytes]](list)
        per, whole = self.per or "", self.origin.clips.get(self.per or "")
        for name, ref in kept.sample.images.items() if read else ():
            assert read is not None
            if (field := field_and_number(name)[0]) != whole:
                images[field] += [read(kept, name)] if ref.digest else []
        rows = self._rows(kept, kept.shard.array, dict(images))
        if not (read and whole):
            return rows
        files = map(clip_files(kept, per), kept.decision.captions[per])
        return [r._replace(images={per: [f], **r.images}) for r, f in zip(rows, files, strict=True)]

    @cached_property
    def _item_fields(self) -> list[str]:
        """The fields that have a value for each row: `per`, and the texts written for its clips."""
        return [self.per, *clip_captions(self.origin.fields).get(self.per, ())] if self.per else []

    @cached_property
    def _lists(self) -> set[str]:
        """The fields of images or clips for which a row has every item's vector."""
        return {*self.origin.source.lists, *self.origin.clips} - {self.per}

    def digests(self, kept: KeptSample) -> list[str]:
        """Return a digest of each of the sample's rows, without its images. Reads no array."""

        def checksum(key: str, ref: ArrayRef, number: int) -> str:
            return kept.shard.item(key, ref.column, number).checksum

        return list(map(digest_of, self._rows(kept, checksum, {})))

    def _rows(
        self,
        kept: KeptSample,
        vector: Callable[[str, ArrayRef, int], Any],
        images: dict[str, list[bytes]],
    ) -> list[Row]:
        key, per, vectors = kept.key, self.per, {}
        for name, ref in self.arrays.items():
            has_all = (
                self.every_caption or ref.field in self._item_fields or ref.field in self._lists
            )
            vectors[name] = [
                vector(key, ref, n) for n in kept.numbers(ref)[: None if has_all else 1]
            ]
        # A row for each chunk must not repeat the whole document.
        whole = (
            {*self.origin.chunks, *self.origin.chunks.values()} if per in self.origin.chunks else ()
        )
        texts = {f: kept.captions(f) for f in kept.sample.texts if f == per or f not in whole}
        split = self.split_of(kept) if self.split_of else None
        row = Row(key, texts, kept.decision.best_scores(), split, self.cells(kept), vectors, images)
        if per is None:
            return [row]
        own = [name for name, ref in self.arrays.items() if ref.field in self._item_fields]
        scored = {
            name.partition("/")[0]: scores
            for name, scores in kept.decision.scores.items()
            if name.partition("/")[2] in self._item_fields
        }
        return [
            row._replace(
                captions=texts
                | {f: texts[f][place : place + 1] for f in self._item_fields if f in texts},
                scores=row.scores
                | {n: s[number] or 0.0 for n, s in scored.items() if number < len(s)},
                vectors=vectors | {name: vectors[name][place : place + 1] for name in own},
                item=place_of(kept.sample, per, number),
            )
            for place, number in enumerate(kept.decision.captions[per])
        ]

    def write(self, samples: Iterator[list[Row]], file: BinaryIO) -> None:
        rows = chain.from_iterable(samples)
        tables = map(self.table, iter(lambda: list(islice(rows, self.group)), []))
        first = next(tables)
        with pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
            for table in chain([first], tables):
                writer.write_table(table)

    def table(self, rows: list[Row]) -> pa.Table:
        first = rows[0]
        own, features = [], dict[str, Any]()
        for name in first.images:
            images = [[{"bytes": data} for data in row.images[name]] for row in rows]
            own.append((name, pa.array([next(iter(every), None) for every in images], _IMAGE)))
            features[name] = {"_type": "Video" if name in self.origin.videos else "Image"}
            if name in self.origin.source.lists:
                own.append((f"{name}_all", pa.array(images, pa.list_(_IMAGE))))
                features[f"{name}_all"] = [features[name]]
        own.append(("key", pa.array([row.key for row in rows], pa.string())))
        own += self._texts(rows)
        for name in dict.fromkeys([*self.origin.sparse_scores, *first.scores]):
            scores = pa.array([row.scores.get(name) for row in rows], pa.float64())
            own.append((name, scores.cast(pa.int64()) if name in self.origin.clusters else scores))
        if self.split_of:
            own.append(("split", pa.array([row.split or None for row in rows], pa.string())))
        vectors = list(self._vectors(rows))
        taken = [name for name, _ in own]
        for name, _ in vectors:
            if name in taken:
                raise PipelineError(
                    f"The export already has a column named {name!r}, for a key, text or score. "
                    "Give that entry of `arrays` another name."
                )
            taken.append(name)
        for number, (column, kind) in enumerate(self.source_columns.items()):
            taken.append(name_beside(column, taken))
            own.append((taken[-1], _typed(rows, number, column, kind)))
            features |= {taken[-1]: self.features[column]} if column in self.features else {}
        names, values = zip(*own, *vectors, strict=True)
        metadata = (
            {"huggingface": json.dumps({"info": {"features": features}})} if features else None
        )
        return pa.table(list(values), list(names), metadata=metadata)

    def _texts(self, rows: list[Row]) -> Iterator[tuple[str, pa.Array]]:
        def of_the_item(part: int, kind: pa.DataType) -> pa.Array:
            return pa.array([row.item and row.item[part] for row in rows], kind)

        if self.per is not None:
            yield "item", of_the_item(0, pa.int64())
            for name in (name for name in self._item_fields if name in rows[0].captions):
                yield (
                    name,
                    pa.array([next(iter(r.captions[name]), None) for r in rows], pa.string()),
                )
            unit = pa.float64() if self.per in self.origin.clips else pa.int64()
            yield from (("start", of_the_item(1, unit)), ("end", of_the_item(2, unit)))
        for name in (name for name in rows[0].captions if name not in self._item_fields):
            captions = [row.captions[name] for row in rows]
            yield name, pa.array([c[0] if c else None for c in captions], pa.string())
            yield f"{name}_all", pa.array(captions, pa.list_(pa.string()))

    def _vectors(self, rows: list[Row]) -> Iterator[tuple[str, pa.Array]]:
        for name, ref in self.arrays.items():
            each, stacked = [row.vectors[name] for row in rows], _fixed
            if ref.field in self.origin.optional:
                stacked = partial(_nullable, width=self.widths.get(name, -1))
            yield name, stacked([vectors[0] if vectors else None for vectors in each])
            has_captions = ref.field in rows[0].captions and ref.field not in self._item_fields
            if (self.every_caption and has_captions) or ref.field in self._lists:
                ends = pa.array(np.cumsum([0, *map(len, each)]), pa.int32())
                every = stacked([vector for vectors in each for vector in vectors])
                yield f"{name}_all", pa.ListArray.from_arrays(ends, every)


def _nullable(vectors: list[Any], width: int) -> pa.Array:
    cells = [None if vector is None else vector.astype(np.float32) for vector in vectors]
    return pa.array(cells, pa.list_(pa.float32(), width))


def _fixed(vectors: list[Any]) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(np.stack(vectors).ravel(), len(vectors[0]))


def _typed(rows: list[Row], number: int, column: str, kind: pa.DataType) -> pa.Array:
    def converted(cells: list[Any]) -> pa.Array:
        """Convert cells with a cast, which refuses to cut 1.5 to 1 as `pa.array` would."""
        own = ColumnType(cells).arrow if pa.types.is_primitive(kind) else kind
        return pa.array([as_type(cell, own) for cell in cells], own).cast(kind)

    try:
        return converted([row.cells[number] for row in rows])
    except pa.ArrowException:
        parts = []
    for row in rows:
        try:
            parts.append(converted([row.cells[number]]))
        except pa.ArrowException:
            raise PipelineError(
                f"The sample {row.key!r} has {row.cells[number]!r} in the column {column!r}, which "
                f"is not {kind}. Give the export's `columns` as a list, to have the types found."
            ) from None
    return pa.concat_arrays(parts)
