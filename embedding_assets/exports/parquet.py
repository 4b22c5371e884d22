"""The `parquet` export: a file for each shard, with keys, texts, scores, columns and vectors."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import BinaryIO, Literal

import pyarrow as pa

from embedding_assets.core.options import OneOrMore
from embedding_assets.core.source_columns import ColumnType
from embedding_assets.exports.base import Output, Scope
from embedding_assets.exports.ordering import VectorTable
from embedding_assets.exports.table_rows import Rows
from embedding_assets.store.reader import KeptSample

_Type = Literal["string", "bool", "int64", "int32", "float32", "float64"]


class ParquetExport(VectorTable):
    """Writes a Parquet file for each shard, with the key, texts, scores, split and vectors of each
    kept sample."""

    summary = "Parquet files of the kept samples: key, texts, scores and vectors."

    columns: dict[str, _Type] | OneOrMore[str] = {}
    """The source columns to add. With a list, the export waits for every shard to find their types.
    A mapping such as `{label: int64}` names the types, so each shard is written as soon as it is
    ready."""

    @property
    def spans_shards(self) -> bool:
        return not isinstance(self.columns, dict)

    @property
    def source_columns(self) -> tuple[str, ...]:
        return tuple(self.columns)

    def _types(self, scope: Scope) -> dict[str, pa.DataType]:
        if isinstance(self.columns, dict):
            return {column: pa.type_for_alias(kind) for column, kind in self.columns.items()}
        types = {column: ColumnType() for column in self.columns}
        for row in (kept.sample.row for kept in scope.dataset.kept()):  # Every split has the same.
            for column, found in types.items():
                found.add(row.get(column))
        return {column: found.arrow for column, found in types.items()}

    def outputs(self, scope: Scope) -> Iterator[Output]:
        types, splits = self._types(scope), scope.origin.splits
        if splits and splits.column == "split":
            types.pop("split", None)
        scope = replace(scope, per=self.per)
        rows = self.rows(scope, types, split_of=scope.split_of if splits else None)
        for shard in scope.dataset.shards() if self.spans_shards else [scope.shard]:
            # A shard with nothing kept has no file: its vectors' width is unknown.
            if samples := scope.kept(shard):
                content = self.content(*self._values(scope, rows, samples))
                write = partial(self._write, rows, samples)
                yield Output(f"{shard}.parquet", content, write, len(samples), samples[0].order())

    def _write(self, rows: Rows, samples: list[KeptSample], file: BinaryIO, _: object) -> None:
        by_key = {kept.key: kept for kept in samples}
        rows.write((rows.read(by_key[key]) for key in self.in_order(by_key)), file)

    def _values(self, scope: Scope, rows: Rows, samples: list[KeptSample]) -> Iterator[object]:
        refs = self.arrays.values()
        yield [(plain_values(kept), [kept.checksums(ref) for ref in refs]) for kept in samples]
        yield from scope.origin.source.lists
        # A column that the first sample has a score in is there in any case.
        yield from (
            name
            for name in scope.origin.sparse_scores
            if name not in samples[0].decision.best_scores()
        )
        if self.per or scope.origin.optional:
            yield [rows.digests(kept) for kept in samples], scope.origin.optional
        if rows.source_columns or rows.split_of:
            yield [(column, str(kind)) for column, kind in rows.source_columns.items()]
            yield [(rows.cells(kept), scope.split_of(kept)) for kept in samples]


def plain_values(kept: KeptSample) -> tuple[object, ...]:
    """Return a sample's key, surviving captions and best scores, for a digest."""
    captions = {field: kept.captions(field) for field in kept.sample.texts}
    return kept.key, captions, kept.decision.best_scores()
