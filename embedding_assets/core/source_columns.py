"""Names and Arrow types for source columns.

Each cell has a type of its own, so a column's type is inferred from all of its cells.
"""

import json
from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa

_PREFIX = "source_"
_EXACT_IN_A_FLOAT = 1 << 53
_MOST_PARTS = 1000
"""An object with more keys is a map, which is kept as text."""


def name_beside(column: str, taken: Collection[str]) -> str:
    """Return a source column's name, prefixed with `source_` if it is taken, as `key` may be."""
    return name_beside(_PREFIX + column, taken) if column in taken else column


def column_called(name: str, columns: Collection[str]) -> str | None:
    """Return the source column that a name refers to, or None.

    For example, `source_split` refers to the source's own `split`.
    """
    return next((c for c in (name, name.removeprefix(_PREFIX)) if c in columns), None)


class ColumnType:
    """Infers the Arrow type that holds every added value without loss. The fallback is string."""

    def __init__(self, values: Iterable[Any] = (), *, structs: bool = False) -> None:
        """With `structs`, a JSON object becomes an Arrow struct. Without, it becomes JSON text."""
        self._structs, self._parts = structs, dict[str, ColumnType]()
        self._kinds: set[str] = set()
        self._inner: ColumnType | None = None
        for value in values:
            self.add(value)

    def add(self, value: Any) -> None:
        if type(value) is int and abs(value) > _EXACT_IN_A_FLOAT:
            self._kinds.add("long" if -(1 << 63) <= value < 1 << 63 else "str")
        elif value is not None:
            self._kinds.add(type(value).__name__)
        if isinstance(value, list):
            self._inner = self._inner or ColumnType(structs=self._structs)
            for element in value:
                self._inner.add(element)
        elif self._structs and isinstance(value, dict) and len(self._parts) <= _MOST_PARTS:
            for name, part in value.items():
                self._parts.setdefault(name, ColumnType(structs=True)).add(part)

    def examples(self) -> list[Any]:
        """Return made-up values that give this type, so that types can be stored and joined."""
        inner = self._inner.examples() if self._inner else []
        parts = [{name: v} for name, part in self._parts.items() for v in [None, *part.examples()]]
        usual = {"bool": True, "int": 0, "long": 1 << 60, "float": 0.5, "list": inner, "dict": {}}
        return [*(usual.get(kind, "") for kind in sorted(self._kinds)), *parts]

    @property
    def arrow(self) -> pa.DataType:
        if self._inner and self._kinds == {"list"}:
            return pa.list_(self._inner.arrow)
        if 0 < len(self._parts) <= _MOST_PARTS and self._kinds == {"dict"}:
            return pa.struct({name: part.arrow for name, part in sorted(self._parts.items())})
        for kinds, name in ({"bool"}, "bool"), ({"int", "long"}, "int64"), ({"int", "float"}, "f8"):
            if self._kinds and self._kinds <= kinds:
                return pa.type_for_alias(name)
        return pa.string()


def as_type(value: Any, kind: pa.DataType) -> Any:
    """Convert a value for an Arrow array of type `kind`.

    In a string array, a value that is not text is written as JSON.
    """
    if pa.types.is_list(kind) and isinstance(value, list):
        return [as_type(element, kind.value_type) for element in value]
    if pa.types.is_struct(kind) and isinstance(value, dict):
        return {part.name: as_type(value.get(part.name), part.type) for part in kind}
    if pa.types.is_string(kind) and not isinstance(value, str | None):
        return json.dumps(value, ensure_ascii=False)
    return value
