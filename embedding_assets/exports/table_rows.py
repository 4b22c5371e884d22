"""Samples as the rows of a Parquet file."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedding_assets.core.errors import PipelineError
from embedding_assets.core.references import ArrayRef
from embedding_assets.core.sample import Array, field_and_number
from embedding_assets.core.source_columns import ColumnType, as_type, name_beside
from embedding_assets.exports.features import as_feature
from embedding_assets.store.reader import KeptSample

_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


class Row(NamedTuple):
    key: str
    captions: dict[str, list[str]]
    scores: dict[str, float]
    split: str | None
    cells: list[Any]
    vectors: dict[str, list[Array]]
    images: dict[str, list[bytes]]


@dataclass(frozen=True)
class Rows:
    """Images, key, texts, scores, split, source columns and vectors, in this order."""

    arrays: Mapping[str, ArrayRef]
    every_caption: bool
    source_columns: Mapping[str, pa.DataType]
    lists: Sequence[str]
    """The image fields in which a sample may have several images."""
    split_of: Callable[[KeptSample], str] | None = None
    read_image: Callable[[KeptSample, str], bytes] | None = None
    group: int = 4096
    """The rows in a row group."""
    features: Mapping[str, Any] = field(default_factory=dict)
    """Of source columns, for the datasets library."""

    def cells(self, kept: KeptSample) -> list[Any]:
        row = kept.sample.row if self.source_columns else {}
        return [as_feature(row.get(c), self.features.get(c)) for c in self.source_columns]

    def read(self, kept: KeptSample) -> Row:
        read, images = self.read_image, defaultdict[str, list[bytes]](list)
        for name in kept.sample.images if read else ():
            assert read is not None
            images[field_and_number(name)[0]].append(read(kept, name))
        return Row(
            kept.key,
            {name: kept.captions(name) for name in kept.sample.texts},
            kept.decision.best_scores(),
            self.split_of(kept) if self.split_of else None,
            self.cells(kept),
            {
                name: kept.each_array(ref)
                if self.every_caption or ref.field in self.lists
                else [kept.array(ref)]
                for name, ref in self.arrays.items()
            },
            dict(images),
        )

    def write(self, rows: Iterator[Row], file: BinaryIO) -> None:
        tables = map(self._table, iter(lambda: list(islice(rows, self.group)), []))
        first = next(tables)
        with pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
            for table in chain([first], tables):
                writer.write_table(table)

    def _table(self, rows: list[Row]) -> pa.Table:
        first = rows[0]
        own, features = [], dict[str, Any]()
        for name in first.images:
            images = [[{"bytes": data} for data in row.images[name]] for row in rows]
            own.append((name, pa.array([every[0] for every in images], _IMAGE)))
            features[name] = {"_type": "Image"}
            if name in self.lists:
                own.append((f"{name}_all", pa.array(images, pa.list_(_IMAGE))))
                features[f"{name}_all"] = [features[name]]
        own.append(("key", pa.array([row.key for row in rows], pa.string())))
        for name in first.captions:
            captions = [row.captions[name] for row in rows]
            own.append((name, pa.array([c[0] if c else None for c in captions], pa.string())))
            own.append((f"{name}_all", pa.array(captions, pa.list_(pa.string()))))
        own += [(name, pa.array([row.scores[name] for row in rows])) for name in first.scores]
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

    def _vectors(self, rows: list[Row]) -> Iterator[tuple[str, pa.Array]]:
        for name, ref in self.arrays.items():
            each = [row.vectors[name] for row in rows]
            yield name, _fixed([vectors[0] for vectors in each])
            if (self.every_caption and ref.field in rows[0].captions) or ref.field in self.lists:
                ends = pa.array(np.cumsum([0, *map(len, each)]), pa.int32())
                every = _fixed([vector for vectors in each for vector in vectors])
                yield f"{name}_all", pa.ListArray.from_arrays(ends, every)


def _fixed(vectors: list[Array]) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(np.stack(vectors).ravel(), len(vectors[0]))


def _typed(rows: list[Row], number: int, column: str, kind: pa.DataType) -> pa.Array:
    def converted(cells: list[Any]) -> pa.Array:
        """A cast refuses to cut 1.5 to 1, which making an array of that type would not."""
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
