"""Every sample as a row of a pandas table."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from embedding_assets.core.errors import unknown
from embedding_assets.core.sample import Sample
from embedding_assets.core.source_columns import ColumnType, as_type, column_called, name_beside
from embedding_assets.pipeline.spec import Spec
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import DatasetReader, NotStoredError
from embedding_assets.store.samples import samples_if_any


def read_table(
    spec: Spec, dataset: DatasetReader, order: Iterable[str], columns: Sequence[str]
) -> pd.DataFrame:
    texts, scores = spec.field_names("text"), [entry.label for entry in spec.filters]
    own = ["key", "shard", "status", "reason", *texts, *scores, *["split"] * bool(spec.splits)]
    rows: dict[str, dict[Any, Any]] = {}
    seen: dict[str, Any] = {}
    for shard, sample, decision in _samples(dataset):
        source = sample.row if columns else {}
        seen |= source
        rows[sample.key] = {
            "key": sample.key,
            "shard": shard,
            "status": decision.status if decision else "pending",
            "reason": decision.reason if decision else "",
            **{field: list(sample.texts.get(field, [])) for field in texts},
            **(decision.best_scores() if decision else {}),
            **({"split": spec.splits.of_sample(sample)} if spec.splits else {}),
            **{(name,): source.get(column_called(name, source) or "") for name in columns},
        }
    ordered = [rows[key] for key in order if key in rows]
    for field in texts:
        listed = field in spec.source.text_columns and spec.source.has_candidates(field)
        if not listed and all(len(row[field]) < 2 for row in ordered):
            for row in ordered:
                row[field] = "".join(row[field])
    table = pd.DataFrame(ordered, columns=own).astype(dict.fromkeys(scores, "float64"))
    for name in dict.fromkeys(columns):
        is_in_source, values = column_called(name, seen) is not None, [r[name,] for r in ordered]
        if name in own and (not is_in_source or _as_text(values) == table[name].tolist()):
            continue
        if ordered and not is_in_source:
            raise NotStoredError(unknown("source column", name, seen))
        table[name_beside(name, table.columns)] = _series(values)
    return table


def _as_text(values: list[Any]) -> list[str]:
    return ["" if value is None else str(value) for value in values]


def _series(values: list[Any]) -> "pd.Series[Any]":
    """Whole numbers stay whole beside blanks, and numbers among texts become text."""
    if any(isinstance(value, list | dict) for value in values):
        return pd.Series(values, dtype=object)
    kind = ColumnType(values).arrow
    nullable = {"int64": "Int64", "bool": "boolean"}.get(str(kind)) if None in values else None
    return pd.Series([as_type(value, kind) for value in values], dtype=nullable)


def _samples(dataset: DatasetReader) -> Iterator[tuple[str, Sample, Decision | None]]:
    store = dataset.store
    for name in store.shards():
        shard = dataset.shard(name) if store.has(store.manifest(name)) else None
        for sample in samples_if_any(store.listing(name), store.read_table):
            built = shard.samples.get(sample.key) if shard else None
            if shard and built and built.texts == built.texts | sample.texts:
                yield name, built, shard.decisions.get(sample.key)
            else:
                yield name, sample, None
