"""The types and helpers that all table readers use: `Request`, `Row`, and column name matching."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, Literal, NamedTuple

from pydantic import field_validator

from embedding_assets.core.decoding import Encoded
from embedding_assets.core.errors import PipelineError, unknown
from embedding_assets.core.options import Limits, invalid
from embedding_assets.core.sample import ImageRef
from embedding_assets.sources.captions import is_inside


class Dialect(Encoded):
    """The options that say how a CSV or TSV file is written. Each is detected unless it is set."""

    header: bool | None = None
    """With `false`, the first line is a row, and the source columns are named `column_1`,
    `column_2` and so on."""
    delimiter: str | None = None
    """The character between cells. By default a comma, tab, semicolon or bar is detected. With a
    space after it, as in `", "`, spaces at the start of a cell are dropped."""
    quoting: bool | None = None
    """With `false`, `"` is an ordinary character. By default this is detected for tabs, and
    otherwise `true`."""
    decimal: Literal[".", ","] = "."
    """The decimal mark of numbers."""

    @field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, text: str | None) -> str | None:
        if text is not None and not re.fullmatch(r'[^"\r\n] ?', text):
            raise invalid('write one character, such as ";". A tab is "\\t", in double quotes.')
        return text


@dataclass(frozen=True)
class Request:
    """Tells a table reader which source columns are needed, how to parse, and where to warn."""

    name: str
    """The table's name in messages."""
    wanted: Sequence[str]
    """The source columns that the table must have."""
    dialect: Dialect
    limits: Limits
    warn: Callable[[str], None]
    texts: Sequence[str] = ()
    """The names in `wanted` that may be dotted paths into a source column, such as
    `caption.raw`."""
    images: Sequence[str] = ()
    """The names in `wanted` whose cells may hold images."""
    path: str = ""
    added: Mapping[str, Any] = field(default_factory=dict)
    """Source columns to add to every row. A row's own value takes precedence."""
    split: str | None = None
    """The file's split. The rows get it as a source column if the datasets library wrote the
    file."""
    _warned: set[str] = field(default_factory=set)

    def uses(self, column: str) -> bool:
        return any(name == column or is_inside(name, column) for name in self.wanted)

    def warn_once(self, kind: str, line: int, doubt: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self.warn(f"{self.name} line {line} {doubt}")

    @property
    def longest_row(self) -> int:
        """The most characters in a row. This bounds memory, and fits several texts at their
        limit."""
        return max(8 * self.limits.max_text_bytes, 1 << 20)

    def too_long(self, line: int) -> str:
        return (
            f"text_too_long: {self.name} line {line} is over {self.longest_row} characters; raise "
            "limits.max_text_bytes to allow it"
        )


class Row(NamedTuple):
    """One row of a table, with its line number and any problem in reading it."""

    line: int
    values: dict[str, Any]
    problem: str = ""
    untyped: bool = False
    """Whether all values are still text, as in a CSV file."""
    images: Mapping[str, ImageRef | None] = {}
    """The images held in the row's cells, by `item_name` of their source column. `values` has their
    paths."""


def fold(name: str) -> str:
    return name.strip().casefold()


def spell(columns: Iterable[str], wanted: Sequence[str]) -> list[str]:
    """Strip spaces from source column names, and give them the letter case used in `wanted`."""
    names = [name.strip() for name in columns]
    present, asked = set(names), set(wanted)
    spelling = {fold(name): name for name in wanted if name not in present}
    return [name if name in asked else spelling.get(fold(name), name) for name in names]


def require_columns(columns: Sequence[str], request: Request, advice: str = "") -> None:
    for name in request.wanted:
        inside = name in request.texts and any(is_inside(name, column) for column in columns)
        if name not in columns and not inside and name not in request.added:
            raise PipelineError(
                f"{request.name}: {unknown('column', name, columns)} Correct the name under "
                f"`source:` in the pipeline file.{advice}"
            )
        if columns.count(name) > 1:
            raise PipelineError(f"{request.name} has two columns named {name!r}. Rename one.")


def bounded_lines(text: IO[str], longest: int) -> Iterator[str]:
    """Yield the file's lines from its start. An overlong line is cut to `longest + 1`
    characters."""
    text.seek(0)
    if text.read(1) != "\ufeff":
        text.seek(0)
    while line := text.readline(longest + 1):
        rest = line
        while len(rest) > longest and rest[-1] not in "\r\n":
            rest = text.readline(longest + 1)
        yield line


_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
# `12e45` is more often a piece of a hash than a number, so an exponent needs a sign or a point.
_DECIMAL = re.compile(
    r"-?(?:(?:0|[1-9][0-9]*)?\.[0-9]{1,20}(?:[eE][-+]?[0-9]+)?|[1-9][0-9]*[eE][-+][0-9]+)"
)
LOCAL_NUMBER = re.compile(r"-?([0-9]+,[0-9]+|[0-9]{1,3}([., \xa0\u202f'][0-9]{3})+([.,][0-9]+)?)")


def typed(cell: str, decimal: str) -> str | int | float | None:
    """Convert a text cell to an int, a float or None where it fits. Each cell is typed on its own,
    so that editing one row never changes another."""
    number = cell.strip()
    if not number:
        return None
    if number[-1] > "9":
        return cell
    if _INTEGER.fullmatch(number):
        return int(number)
    if decimal == ",":
        number = "" if "." in number else number.replace(",", ".")
    if _DECIMAL.fullmatch(number) and math.isfinite(value := float(number)):
        return value
    return cell
