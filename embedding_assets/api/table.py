"""Builds the pandas DataFrame that `Dataset.table` returns, with a row for each sample."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.core.errors import unknown
from embedding_assets.core.sample import Sample, Status
from embedding_assets.core.source_columns import ColumnType, as_type, column_called, name_beside
from embedding_assets.pipeline.spec import Spec
from embedding_assets.store.decisions import Decision
from embedding_assets.store.order import keys_in_order
from embedding_assets.store.reader import DatasetReader, NotStoredError
from embedding_assets.store.samples import samples_if_any


def read_table(spec: Spec, dataset: DatasetReader, columns: Sequence[str]) -> pd.DataFrame:
    texts, scores = spec.field_names("text"), [entry.label for entry in spec.filters]
    kinds = dict.fromkeys(["key", "shard", "status", "reason"], pa.large_string())
    kinds |= dict.fromkeys(texts, pa.large_list(pa.large_string()))
    kinds |= dict.fromkeys(scores, pa.float64())
    kinds |= {"split": pa.large_string()} if spec.splits else {}
    own, schema, seen = list(kinds), pa.schema(kinds), dict[str, Any]()
    parts, cells = [schema.empty_table()], {name: list[Any]() for name in columns}
    for shard in dataset.store.shards():
        pairs = list(_samples(dataset, shard))
        parts.append(pa.table(_columns(spec, shard, pairs), schema))
        for row in (sample.row for sample, _ in pairs if columns):
            seen |= row
            for name, found in cells.items():
                found.append(row.get(column_called(name, row) or ""))
    whole = pa.concat_tables(parts)
    keys = [
        c.cast(pa.large_string()) for page, _ in keys_in_order(dataset.store) for c in page.chunks
    ]
    order = (
        pc.index_in(pa.chunked_array(keys, pa.large_string()), whole["key"]).drop_null().to_numpy()
    )
    whole = whole.take(order)
    table: pd.DataFrame = whole.drop_columns(texts).to_pandas()
    for field in texts:
        listed = field in spec.source.text_columns and spec.source.has_candidates(field)
        if (
            listed
            or field in spec.chunks
            or (pc.max(pc.list_value_length(whole[field])).as_py() or 0) > 1
        ):
            values = pd.Series(whole[field].to_pylist(), dtype=object)
        else:
            values = pc.binary_join(whole[field], pa.scalar("", pa.large_string())).to_pandas()
        table.insert(own.index(field), field, values)
    for name in spec.cluster_names:
        table[name] = table[name].astype("Int64")
    for name in dict.fromkeys(columns):
        is_in_source, found = column_called(name, seen) is not None, [cells[name][n] for n in order]
        if name in own and (not is_in_source or _as_text(found) == table[name].tolist()):
            continue
        if len(order) and not is_in_source:
            raise NotStoredError(unknown("source column", name, seen))
        table[name_beside(name, table.columns)] = _series(found)
    return table


def _as_text(values: list[Any]) -> list[str]:
    return ["" if value is None else str(value) for value in values]


def _series(values: list[Any]) -> "pd.Series[Any]":
    """Convert cells to a Series. Integers stay exact beside blanks; numbers among texts become
    text."""
    if any(isinstance(value, list | dict) for value in values):
        return pd.Series(values, dtype=object)
    kind = ColumnType(values).arrow
    nullable = {"int64": "Int64", "bool": "boolean"}.get(str(kind)) if None in values else None
    return pd.Series([as_type(value, kind) for value in values], dtype=nullable)


def _columns(spec: Spec, shard: str, pairs: list[tuple[Sample, Decision]]) -> dict[str, Any]:
    samples, scores = [sample for sample, _ in pairs], [d.best_scores() for _, d in pairs]
    return {
        "key": [sample.key for sample in samples],
        "shard": [shard] * len(pairs),
        "status": [decision.status for _, decision in pairs],
        "reason": [decision.reason for _, decision in pairs],
        **{f: [sample.texts.get(f, []) for sample in samples] for f in spec.field_names("text")},
        **{f.label: [own.get(f.label) for own in scores] for f in spec.filters},
        **(
            {"split": [spec.splits.of_sample(s, d.scores) for s, d in pairs]} if spec.splits else {}
        ),
    }


def _samples(dataset: DatasetReader, name: str) -> Iterator[tuple[Sample, Decision]]:
    store, pending = dataset.store, Decision("", {}, cast(Status, "pending"))
    with dataset.open(name) as shard:
        is_built = store.has(store.manifest(name))
        for sample in samples_if_any(store.listing(name), store.read_table):
            built = shard.samples.get(sample.key) if is_built else None
            if built and built.texts == built.texts | sample.texts:
                yield built, shard.decisions.get(sample.key, pending)
            else:
                yield sample, pending
