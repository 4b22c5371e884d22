"""The `where` filter: a gate on the value of one source column."""

import json
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime
from functools import cached_property, reduce
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeAlias

from pydantic import BeforeValidator, Field, PlainValidator, PrivateAttr, model_validator

from embedding_assets.core.errors import PipelineError, unknown
from embedding_assets.core.list_files import ListFile
from embedding_assets.core.options import OneOrMore, PathText, invalid, locate
from embedding_assets.core.sample import Sample
from embedding_assets.core.splits import group_name
from embedding_assets.filters.base import Gate
from embedding_assets.filters.dates import comparable, date_in, readings
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import ImageHeader

Value: TypeAlias = bool | int | float | str

_NUMBER = re.compile(r"[-+]?([0-9]{1,100}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_TRUTHS = {"true": True, "false": False}
_QUOTES = "YAML reads yes, no, on and off as true and false, unless they are in quotes."
_ABSENT = object()


def _value(given: Any) -> Value:
    if _is_blank(given):
        raise invalid("a blank cannot be compared. Say what becomes of blanks with `blank`.")
    if not isinstance(given, Value):
        raise invalid(f"expected a number, a text, true or false, not {given!r}.")
    return float(given) if isinstance(given, float) else given


def _not_one_text(given: Any) -> Any:
    if isinstance(given, str):
        raise invalid(
            f"expected a list, as in [{given!r}]. To read the values from a file, use `in_file`. "
            "To drop the keys that a file lists, use `overrides`, or `exclude` for a takedown."
        )
    return given


def _two(given: Any) -> Any:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise invalid("give the least and the greatest value, as in [1, 10].")
    return given


_Value = Annotated[Any, PlainValidator(_value)]
_Values = Annotated[OneOrMore[_Value], BeforeValidator(_not_one_text)]


class _Bound(NamedTuple):
    words: str
    holds: Callable[[Any, Any], bool]
    value: Value


class _Choices:
    """Values that a cell may equal, each under every type that it can be read as."""

    def __init__(self, words: str, wanted: bool, values: tuple[Value, ...]) -> None:
        self.words, self.wanted, self.values = words, wanted, values
        self._texts = {value.strip() for value in values if isinstance(value, str)}
        self._truths = {value for value in values if isinstance(value, bool)}
        self._numbers = {number_in(value) for value in values if not isinstance(value, str | bool)}
        self.dates = {day for value in values if (day := date_in(value))}
        self._spelt = {number for text in self._texts if (number := number_in(text)) is not None}

    def hold(self, cell: object) -> bool | None:
        """Whether the cell equals one of the values. None if its type matches none of them."""
        if isinstance(cell, datetime):
            return any(comparable(cell, day) == day for day in self.dates)
        if self._truths:
            return None if (truth := _truth(cell)) is None else truth in self._truths
        if isinstance(cell, str) and self._texts:
            return cell.strip() in self._texts or number_in(cell) in self._numbers
        if (number := number_in(cell)) is None or not (self._numbers or self._spelt):
            return None
        return number in self._numbers or number in self._spelt


class Where(Gate):
    """Keeps the samples whose value in a source column passes every comparison that is given."""

    code_version = 2
    scores_kept_samples = False
    reads_the_row = True

    column: str
    """The source column, in any letter case. A name such as `meta.width` reaches inside a nested
    value."""
    equals: _Value = None
    """Keep the rows that have this value."""
    not_equals: _Value = None
    """Keep the rows that have any other value."""
    among: _Values | None = Field(None, alias="in")
    """Keep the rows that have one of these values."""
    not_in: _Values | None = None
    """Keep the rows that have none of these values."""
    in_file: PathText | None = None
    """Keep the rows whose value is in this text file, which has one value on each line. With
    `column: key`, the file lists the keys of samples."""
    above: _Value = None
    """Keep the rows whose value is greater than this."""
    below: _Value = None
    """Keep the rows whose value is less than this."""
    min: _Value = None
    """Keep the rows whose value is at least this."""
    max: _Value = None
    """Keep the rows whose value is at most this."""
    between: Annotated[tuple[_Value, _Value], BeforeValidator(_two)] | None = None
    """The least and the greatest value to keep, as in `[1, 10]`."""
    blank: Literal["drop", "keep"] = "drop"
    """What becomes of a row whose value is missing, null, NaN or only white space."""
    day_first: bool | None = None
    """Whether `02/03/2024` is in March. Without it, both readings are tried, and the sample fails
    if they give different answers."""

    _file: ListFile | None = PrivateAttr(None)

    def locate_files(self, base: Path) -> None:
        if self.in_file is not None:
            self._file = ListFile(locate(base, self.in_file), f"{self.label}.in_file")

    def list_digests(self) -> list[str]:
        return [self._file.digest()] if self._file else []

    def _is_listed(self, cell: object) -> bool:
        """Whether the cell is in `in_file`, or that is unset. Texts are compared: `007` is not
        7."""
        return self.in_file is None or (
            self._file is not None and group_name(cell) in self._file.lines
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self._bounds and not self._choices and self.in_file is None:
            options = "equals, not_equals, in, not_in, in_file, above, below, min, max or between"
            raise invalid(f"set one or more of {options}.")
        for choices in self._choices:
            if len({isinstance(value, bool) for value in choices.values}) > 1:
                raise invalid(f"a list mixes true or false with other values. {_QUOTES}")
        if any(isinstance(bound.value, bool) for bound in self._bounds):
            raise invalid(f"true and false have no order. Use `equals`. {_QUOTES}")
        if self.between and not ((ends := _alike(*self.between)) and ends[0] <= ends[1]):
            raise invalid("give two numbers or two texts, the least first.", "between")
        return self

    @cached_property
    def _bounds(self) -> list[_Bound]:
        low, high = self.between or (None, None)
        given: list[tuple[str, Callable[[Any, Any], bool], Any]] = [
            ("above", operator.gt, self.above),
            *(("at least", operator.ge, value) for value in (self.min, low)),
            ("below", operator.lt, self.below),
            *(("at most", operator.le, value) for value in (self.max, high)),
        ]
        return [_Bound(*bound) for bound in given if bound[2] is not None]

    @cached_property
    def _choices(self) -> list[_Choices]:
        single = ("equal to", True, self.equals), ("other than", False, self.not_equals)
        listed = ("in", True, self.among), ("not in", False, self.not_in)
        return [
            *(_Choices(words, wanted, (v,)) for words, wanted, v in single if v is not None),
            *(_Choices(words, wanted, values) for words, wanted, values in listed if values),
        ]

    @property
    def _comparisons(self) -> str:
        parts = [f"{c.words} {_shown(*c.values)}" for c in self._choices]
        parts += [f"in the file {self.in_file}"] if self.in_file else []
        return " and ".join([*parts, *(f"{b.words} {_shown(b.value)}" for b in self._bounds)])

    @property
    def rule(self) -> str:
        return f"{self.column} {self._comparisons}" + ", or blank" * (self.blank == "keep")

    def _cell(self, row: Mapping[str, Any], key: str) -> Any:
        """Return the row's value. A dot reaches into a nested value, unless a column has the
        name."""
        if (cell := _part(row, self.column)) is _ABSENT:
            cell = reduce(_part, self.column.split("."), row)
        return key if cell is _ABSENT and self.column == "key" else cell

    def public_options(self) -> dict[str, Any]:
        """Return only the column and numeric bounds, as the values to match are source data."""
        bounds = {b.words: b.value for b in self._bounds if not isinstance(b.value, str)}
        return {"column": self.column, **bounds}

    @cached_property
    def _compares_dates(self) -> bool:
        values = [*(b.value for b in self._bounds), *(v for c in self._choices for v in c.values)]
        return bool(values) and all(map(date_in, values))

    def _readings(self, cell: Any) -> Collection[Any]:
        """Return all that a cell may mean. It is the cell itself, unless dates are compared."""
        if not self._compares_dates or isinstance(cell, list | dict):
            return [cell]
        return readings(str(cell).strip(), self.day_first) or ([] if self._bounds else [cell])

    def _holds(self, cell: Any) -> bool | None:
        """Return whether the cell passes every comparison, or None if it cannot be compared."""
        pairs = [(bound, _alike(cell, bound.value)) for bound in self._bounds]
        if isinstance(cell, list | dict) or not all(pair for _, pair in pairs):
            return None
        return all(pair and bound.holds(*pair) for bound, pair in pairs) and all(
            bool(choices.hold(cell)) == choices.wanted for choices in self._choices
        )

    def admit(self, sample: Sample, headers: Mapping[str, ImageHeader], decision: Decision) -> None:
        if _is_blank(cell := self._cell(sample.row, sample.key)):
            if self.blank == "drop":
                decision.reject("filtered", f"{self.label}: {self.column} is blank")
            return
        answers = set(map(self._holds, self._readings(cell)))
        if answers == {False} or not self._is_listed(cell):
            decision.reject("filtered", f"{self.label}: {self.column} is {_shown(cell)}")
        elif answers != {True}:
            problem = f"{self.column} is {_described(cell)}, which {self.label} cannot compare"
            doubt = (
                "; it may mean several dates, so set `day_first` if its day and month are unclear"
            )
            decision.reject("failed", f"bad_value: {problem}{doubt * (len(answers) > 1)}")

    def check(self, samples: Iterable[Sample]) -> None:
        """Refuse a source column that no row has, or none of whose values can be compared.

        The check ends at the first comparable row, so one odd cell does not stop a run.
        """
        names: dict[str, None] = {}
        found, example = False, ""
        for sample in (sample for sample in samples if sample.status == "kept"):
            cell = self._cell(row := sample.row, sample.key)
            names |= dict.fromkeys(row)
            found |= cell is not _ABSENT
            if _is_blank(cell):
                continue
            for reading in self._readings(cell):
                ordered = all(_alike(reading, bound.value) for bound in self._bounds)
                if ordered and all(choices.hold(reading) is not None for choices in self._choices):
                    return
            example = example or f"{sample.key!r} has {_described(cell)}"
        if example:
            truths = any(isinstance(choices.values[0], bool) for choices in self._choices)
            raise PipelineError(
                f"{self.label}: {self.column} has to be {self._comparisons}, but no row holds a "
                f"value of that type: {example}. Compare numbers with numbers, and texts with "
                f"texts. {_QUOTES * truths}".rstrip()
            )
        if names and not found:
            raise PipelineError(f"{self.label}: {unknown('source column', self.column, names)}")


def _is_blank(cell: object) -> bool:
    absent = cell is None or cell is _ABSENT or cell != cell
    return absent or (isinstance(cell, str) and cell.strip() in ("", "NaN", "nan"))


def _part(value: Any, name: str) -> Any:
    """Return an object's value under a name, which may be in another letter case."""
    if not isinstance(value, Mapping):
        return _ABSENT
    others = (inner for key, inner in value.items() if key.strip().casefold() == name.casefold())
    return value[name] if name in value else next(others, _ABSENT)


def number_in(value: object) -> float | None:
    """Return the number that a value is or spells, or None. Integers stay exact, for long ids."""
    if isinstance(value, str) and _NUMBER.fullmatch(text := value.strip()):
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _truth(cell: object) -> bool | None:
    if isinstance(cell, str):
        return _TRUTHS.get(cell.strip().lower())
    return cell if isinstance(cell, bool) else None


def _alike(cell: object, bound: Value) -> tuple[Any, Any] | None:
    """Convert a cell and a bound to one comparable type: dates, numbers, or else texts.

    Returns None if they cannot be compared.
    """
    if isinstance(cell, datetime) and (day := date_in(bound)):
        return comparable(cell, day), day
    if (limit := number_in(bound)) is not None and (number := number_in(cell)) is not None:
        return number, limit
    return (cell.strip(), bound) if isinstance(cell, str) and isinstance(bound, str) else None


def _shown(*values: object) -> str:
    text = ", ".join(repr(v) if isinstance(v, str) else json.dumps(v) for v in values[:40])
    return text[:100] + "…" * (len(text) > 100)


def _described(cell: object) -> str:
    kinds = {str: "the text ", list: "the list ", dict: "the mapping ", bool: ""}
    return kinds.get(type(cell), "the number ") + _shown(cell)
