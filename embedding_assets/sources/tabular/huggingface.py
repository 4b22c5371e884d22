"""What a Hugging Face dataset says outside its rows: a file's split, and a label's names."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa

_NUMBERED = re.compile(r"(?:.*/)?(?!(?:data|part|shard)-)(\w+)-[0-9]{5}-of-[0-9]{5}[^/]*")
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}


def split_of(path: str) -> str | None:
    """From a file's name or else its folder's, by the conventions of the datasets library."""
    if numbered := _NUMBERED.fullmatch(path):
        return numbered[1]
    for part in path.split("/")[:-3:-1]:
        for split, words in _SPLIT_WORDS.items():
            if {*re.split(r"[-._ 0-9]", part)} & {*words.split("|")}:
                return split
    return None


def _features(schema: pa.Schema) -> dict[str, Any] | None:
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return None


def split_column(path: str, schema: pa.Schema) -> dict[str, str]:
    """Only for a file that the datasets library wrote."""
    split = split_of(path) if _features(schema) is not None else None
    return {"split": split} if split else {}


def label_names(schema: pa.Schema) -> dict[str, Callable[[Mapping[str, list[Any]]], list[Any]]]:
    """For each class label, or list of them, how the column `<label>_name` is made."""
    columns = {}
    for name, feature in (_features(schema) or {}).items():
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
