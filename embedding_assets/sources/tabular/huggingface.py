"""Reads a Hugging Face dataset's features and class label names from an Arrow schema."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa


def features_of(schema: pa.Schema) -> dict[str, Any] | None:
    """Return a schema's `features`, or None if the datasets library did not write the file."""
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return None


def label_names(schema: pa.Schema) -> dict[str, Callable[[Mapping[str, list[Any]]], list[Any]]]:
    """Return a function that builds the source column `<label>_name`, for each source column of
    class labels or lists of them."""
    columns = {}
    for name, feature in (features_of(schema) or {}).items():
        while isinstance(feature, list) or (isinstance(feature, dict) and "feature" in feature):
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
        if name in schema.names and feature.get("_type") == "ClassLabel" and feature.get("names"):
            columns[f"{name}_name"] = partial(_named_column, name, feature["names"])
    return dict(columns)


def _named_column(column: str, names: Sequence[str], cells: Mapping[str, list[Any]]) -> list[Any]:
    def named(label: object) -> object:
        if isinstance(label, list):
            return list(map(named, label))
        return names[label] if isinstance(label, int) and 0 <= label < len(names) else None

    return list(map(named, cells[column]))
