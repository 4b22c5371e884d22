"""The `lance` export, which lists the rows that a table should hold for `lance_table.py`."""

import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, BinaryIO, Self

import numpy as np
import pyarrow as pa
from pydantic import model_validator

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import PipelineError, install_hint
from embedding_assets.core.hashes import hashes_of
from embedding_assets.core.options import OneOrMore, PathText, invalid
from embedding_assets.core.sample import Array
from embedding_assets.core.source_columns import ColumnType
from embedding_assets.exports.base import Output, Scope, TableRows
from embedding_assets.exports.ordering import VectorTable
from embedding_assets.exports.table_rows import Row, Rows
from embedding_assets.store.census import Census, Counted

DIGEST = "row_digest"
"""The table's column of row digests, from which a run knows the rows already written."""
_ROWS_AT_ONCE, _FEW_ROWS = 32_768, 256


class LanceExport(VectorTable):
    """Keeps one Lance table up to date. It needs the `lance` extra."""

    summary = "A Lance table of the kept samples, which LanceDB opens."
    file_format = "lance"

    path: PathText
    """The table's local folder. LanceDB opens it if its name ends in `.lance`."""
    columns: OneOrMore[str] | None = None
    """The source columns to add."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.shuffle:
            raise invalid("a Lance table keeps its rows in no order. Remove it.", "shuffle")
        if not importlib.util.find_spec("lance"):
            raise invalid(f"to write a Lance table, {install_hint('lance')}.", "kind")
        return self

    @property
    def spans_shards(self) -> bool:
        return True

    @property
    def has_a_census(self) -> bool:
        return True

    @property
    def source_columns(self) -> tuple[str, ...]:
        return self.columns or ()

    def outputs(self, scope: Scope) -> Iterator[Output]:
        scope, splits = replace(scope, per=self.per), scope.origin.splits
        columns = [c for c in self.source_columns if not (splits and c == splits.column == "split")]
        split_of = scope.split_of if splits else None
        rows = self.rows(scope, dict.fromkeys(columns, pa.null()), split_of=split_of)
        inputs = {name: scope.shard_inputs.get(name, "") for name in scope.dataset.shards()}
        count = partial(self._count, scope, rows)
        census = Census(
            scope.dataset.store, self.ledger_name, inputs, count, lambda *_: scope.check()
        )
        types = {
            column: ColumnType(v for facts in census.facts for v in facts["examples"][column]).arrow
            for column in columns
        }
        widths = {name: width for facts in census.facts for name, width in facts["widths"].items()}
        rows = replace(rows, source_columns=types, widths=widths)
        at, [digests] = partial(_tables_at, scope, rows, census), census.columns(digest=np.int64)
        schema = pa.schema({"key": pa.string(), DIGEST: pa.int64()})
        schema = next(at(np.arange(1))).schema if len(digests) else schema
        content = self.content(digest_bytes(np.sort(digests).tobytes()), str(schema))
        yield Output("", content, _no_file, len(digests), rows=TableRows(schema, digests, at))

    def _count(self, scope: Scope, rows: Rows, name: str) -> Counted:
        """Return each row of one shard as its key, its place among that key's, and its digest."""
        with scope.dataset.open(name) as shard:
            shard.in_bulk, samples = True, scope.kept_in(shard)
            found = [(k.key, n, d) for k in samples for n, d in enumerate(rows.digests(k))]
            cells = list(map(rows.cells, samples))
            facts: dict[str, Any] = {"examples": {}, "widths": {}}
            for number, column in enumerate(rows.source_columns):
                facts["examples"][column] = ColumnType(own[number] for own in cells).examples()
            for label, ref in self.arrays.items():
                if example := next((kept for kept in samples if kept.numbers(ref)), None):
                    facts["widths"][label] = len(example.array(ref))
        table = {
            "key": pa.array([key for key, _, _ in found], pa.string()),
            "place": np.array([place for _, place, _ in found], np.int32),
            "digest": hashes_of(f"{self.code_version}/{digest}" for *_, digest in found).view(
                np.int64
            ),
        }
        return pa.table(table), facts


def _tables_at(scope: Scope, rows: Rows, census: Census, positions: Array) -> Iterator[pa.Table]:
    found = _rows_at(scope, rows, census, positions)
    while some := list(islice(found, _ROWS_AT_ONCE)):
        table = rows.table([row for row, _ in some])
        if DIGEST in table.column_names:
            raise PipelineError(f"A Lance table has its own column {DIGEST!r}. Rename yours.")
        yield table.append_column(DIGEST, pa.array([digest for _, digest in some], pa.int64()))


def _rows_at(
    scope: Scope, rows: Rows, census: Census, positions: Array
) -> Iterator[tuple[Row, int]]:
    for name, wanted in census.by_shard(positions, "key", "place", "digest"):
        with scope.dataset.open(name) as shard:
            shard.only_keys, shard.in_bulk = wanted["key"].unique(), len(wanted) > _FEW_ROWS
            for key, entries in groupby(wanted.to_pylist(), itemgetter("key")):
                scope.check()
                own = rows.read(shard.kept_sample(key))
                yield from ((own[entry["place"]], entry["digest"]) for entry in entries)


def _no_file(file: BinaryIO, _: object) -> None:
    raise AssertionError("A table is changed in place.")
