"""Interprets the `datasets` library's features, which describe the types of source columns."""

import re
from typing import Any

import pyarrow as pa

_LISTS = ("List", "LargeList", "Sequence")
_PLAIN = re.compile(r"bool|u?int(8|16|32|64)|float(32|64)|(large_)?string")


def _inner(feature: Any) -> Any:
    """Return the feature of a list's elements, or None if this is no list."""
    if isinstance(feature, list):
        return feature[0]
    return feature["feature"] if feature.get("_type") in _LISTS else None


def is_class_label(feature: Any) -> bool:
    """Whether a feature is a class label, or a list of class labels."""
    inner = _inner(feature)
    return is_class_label(inner) if inner else feature.get("_type") == "ClassLabel"


def arrow_type(feature: Any) -> pa.DataType | None:
    """Return a feature's Arrow type, or None if source rows do not keep its values, as for
    audio."""
    name = feature.get("_type") if isinstance(feature, dict) else None
    if inner := _inner(feature):
        if (kind := arrow_type(inner)) is None:
            return None
        if name == "Sequence" and pa.types.is_struct(kind):  # It is stored as a struct of lists.
            return pa.struct({part.name: pa.list_(part.type) for part in kind})
        return (
            pa.large_list(kind)
            if name == "LargeList"
            else pa.list_(kind, feature.get("length", -1) if name else -1)
        )
    if name == "ClassLabel":
        return pa.int64()
    if isinstance(name, str):
        is_plain = name == "Value" and _PLAIN.fullmatch(feature["dtype"])
        return pa.type_for_alias(feature["dtype"]) if is_plain else None
    kinds = {part: arrow_type(inside) for part, inside in feature.items()}
    return pa.struct(kinds) if kinds and all(k is not None for k in kinds.values()) else None


def as_feature(value: Any, feature: Any) -> Any:
    """Convert a class name, such as a class folder's, to its number. Other values are unchanged."""
    if (
        isinstance(value, str)
        and isinstance(feature, dict)
        and feature.get("_type") == "ClassLabel"
    ):
        return feature["names"].index(value) if value in feature["names"] else None
    return value
