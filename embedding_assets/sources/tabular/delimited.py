"""Comma, tab, semicolon and bar separated tables."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from typing import IO, NamedTuple, Self

from embedding_assets.core.errors import PipelineError
from embedding_assets.sources.tabular.rows import (
    Request,
    Row,
    bounded_lines,
    fold,
    require_columns,
    spell,
)

_DELIMITERS = ",\t;|"
_RECORDS_TO_SNIFF = 60
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")


class _Record(NamedTuple):
    line: int
    cells: list[str]
    raw: str
    irregular: bool = False
    """Its quotes do not pair up, so its one line was split with no regard to them."""


class _Lines:
    """Lines that can be put back, so that a stray quote swallows no row."""

    def __init__(self, text: IO[str], longest: int) -> None:
        self._lines = bounded_lines(text, longest)
        self._returned: deque[str] = deque()
        self._longest = longest
        self._size = 0
        self.taken: list[str] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        """The next line of the current record, for the csv module."""
        line = self._returned.popleft() if self._returned else next(self._lines)
        self.taken.append(line)
        self._size += len(line)
        if self._size > self._longest:
            raise csv.Error("the record is too long")
        return line

    def first(self) -> str:
        """Begin a record, and return its first line; empty at the end of the file."""
        return self._returned.popleft() if self._returned else next(self._lines, "")

    def begin(self, line: str) -> None:
        self._returned.appendleft(line)
        self.taken, self._size = [], 0

    def keep_only_first(self) -> None:
        self._returned.extendleft(reversed(self.taken[1:]))


def _records(text: IO[str], delimiter: str, quoting: bool, longest: int) -> Iterator[_Record]:
    """Every record that has a cell with something in it. `delimiter` may end in a space."""
    delimiter, spaced = delimiter[0], len(delimiter) > 1
    csv.field_size_limit(max(csv.field_size_limit(), min(longest, 2**31 - 1)))
    lines = _Lines(text, longest)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    number = 1
    while line := lines.first():
        cells = line.rstrip("\r\n").split(delimiter)
        record = _Record(number, [cell.lstrip(" ") for cell in cells] if spaced else cells, line)
        number += 1
        if quoting and '"' in line:
            lines.begin(line)
            try:
                cells = next(reader)
                record = _Record(record.line, cells, "".join(lines.taken))
                number += len(lines.taken) - 1
            except csv.Error:
                lines.keep_only_first()
                record = record._replace(irregular=True)
        if record.cells[0].strip() or any(map(str.strip, record.cells)):
            yield record


class _Layout(NamedTuple):
    merit: tuple[float, ...]
    delimiter: str
    header: _Record
    width: int


def _may_be_stray_quotes(record: _Record, layout: _Layout) -> bool:
    """Whether quotes joined lines or cells that fit the header just as well without them."""
    if '"' not in record.raw or layout.width == 1:
        return False
    lines = [line for line in re.split(r"[\r\n]", record.raw) if line.strip()]
    fit = all(line.count(layout.delimiter[0]) == layout.width - 1 for line in lines)
    return fit and (len(lines) > 1 or len(record.cells) != layout.width)


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _layout(records: list[_Record], delimiter: str, request: Request) -> _Layout:
    """The likeliest header under one delimiter, and how well the rows agree with it."""
    wanted = {fold(name) for name in request.wanted}
    usual = Counter(len(record.cells) for record in reversed(records)).most_common(1)[0][0]
    fullest = max(_filled(record.cells) for record in records if len(record.cells) == usual)

    def likelihood(record: _Record) -> tuple[int, bool]:
        named = len(wanted & {fold(cell) for cell in record.cells})
        # A title has a cell or two. A header has all of them, but for an unnamed index.
        full = _filled(record.cells) >= max(fullest - 1, min(fullest, 2))
        return named, full and len(record.cells) >= usual - 1

    header = max(records, key=likelihood)
    width = len(header.cells)
    body = [record.cells for record in records if record.line > header.line]
    if body and all(len(cells) == width + 1 and not cells[-1] for cells in body):
        width += 1  # Every row ends in a delimiter.
    agreement = sum(len(cells) == width for cells in body) / len(body) if body else 1.0
    merit = likelihood(header)[0], width > 1 and agreement >= 0.5, -header.line, agreement, width
    return _Layout(merit, delimiter, header, width)


def _sniff(text: IO[str], request: Request) -> _Layout | None:
    def first_records(delimiter: str) -> list[_Record]:
        found = _records(text, delimiter, request.dialect.quoting is not False, request.longest_row)
        return list(islice(found, _RECORDS_TO_SNIFF))

    layouts = []
    for delimiter in request.dialect.delimiter or _DELIMITERS:
        records = first_records(delimiter)
        seconds = [record.cells[1] for record in records if any(record.cells[1:2])]
        if delimiter != "\t" and seconds and all(cell.startswith(" ") for cell in seconds):
            delimiter += " "  # Typed by hand: `id, caption`.
            records = first_records(delimiter)
        if records:
            layouts.append(_layout(records, delimiter, request))
    return max(layouts, key=lambda layout: layout.merit, default=None)


def _is_quoted(text: IO[str], layout: _Layout, request: Request) -> bool:
    """Whether `"` encloses cells. Tab-separated files are written both ways, so read it all."""
    if request.dialect.quoting is not None:
        return request.dialect.quoting
    if layout.delimiter != "\t" or '"' in layout.header.raw:
        return True
    stray = False
    doubtful = joined = 0
    for record in _records(text, "\t", True, request.longest_row):
        if '"' not in record.raw:
            continue
        literal = record.raw.rstrip("\r\n").split("\t")
        if record.irregular or any('"' in cell and cell in literal for cell in record.cells):
            stray = True
        elif _may_be_stray_quotes(record, layout):
            joined = joined or record.line
        elif any(mark in cell for cell in record.cells for mark in '"\t\r\n'):
            return True  # Only a writer that quotes gives this.
        else:
            doubtful = doubtful or record.line
    if joined and not stray:
        request.warn(
            f"{request.name}: the quote on line {joined} was read as part of the text. If it opens "
            "a cell that holds tabs or line breaks, set `source.quoting: true`; `false` silences "
            "this."
        )
    elif doubtful and not stray:
        request.warn(
            f"{request.name}: the quotes around a cell on line {doubtful} were removed. If they "
            "are part of the text, set `source.quoting: false`; `true` silences this."
        )
    return not (stray or joined)


def _column_names(layout: _Layout, request: Request) -> list[str]:
    names = spell(layout.header.cells, request.wanted)
    require_columns([name for name in names if name], request)
    seen: Counter[str] = Counter()
    for position, name in enumerate(names):
        seen[name] += 1
        if name and seen[name] > 1:
            names[position] = f"{name}.{seen[name] - 1}"
    return names + [""] * (layout.width - len(names))


class _Doubts:
    """Warns, once for each kind, of rows that could have been meant otherwise."""

    def __init__(self, layout: _Layout, names: list[str], request: Request) -> None:
        self._layout, self._names, self._request = layout, names, request
        self._named = max((at + 1 for at, name in enumerate(names) if name), default=0)
        dialect = request.dialect
        self._open = {"short"}
        if dialect.quoting is None:
            self._open.add("joined")
        if layout.delimiter[0] == ";" and "decimal" not in dialect.model_fields_set:
            self._open.add("thousands")

    def _warn(self, kind: str, record: _Record, doubt: str) -> None:
        self._open.discard(kind)
        self._request.warn(f"{self._request.name} line {record.line}{doubt}")

    def check(self, record: _Record, quoting: bool) -> None:
        if "short" in self._open and len(record.cells) < self._named:
            doubt = (
                f" has {len(record.cells)} cell(s) and the header has {self._named}. The rest are "
                "read as blank, in such rows further on too. Remove a line that is not a row, and "
                "put quotes around a cell that holds a line break."
            )
            self._warn("short", record, doubt)
        if "joined" in self._open and quoting and _may_be_stray_quotes(record, self._layout):
            doubt = (
                ": a quoted cell holds what could be cells or rows of their own. If its quotes are "
                "part of the text, set `source.quoting: false`; `true` silences this."
            )
            self._warn("joined", record, doubt)
        if "thousands" in self._open and "." in record.raw:
            for name, cell in zip(self._names, record.cells, strict=False):
                if name not in self._request.wanted and _THOUSANDS.fullmatch(cell):
                    doubt = (
                        f": the point in {cell!r} is read as a decimal point. If it groups "
                        "thousands, set `source.decimal: ','`; `'.'` silences this."
                    )
                    self._warn("thousands", record, doubt)
                    break


def delimited_rows(text: IO[str], request: Request) -> Iterator[Row]:
    layout = _sniff(text, request)
    if layout is None:
        raise PipelineError(f"{request.name} is empty. It needs a header line and rows.")
    names = _column_names(layout, request)
    unnamed = [position for position, name in enumerate(names) if not name]
    header, width, longest = layout.header.cells, layout.width, request.longest_row
    quoting = _is_quoted(text, layout, request)
    doubts = _Doubts(layout, names, request)
    for record in _records(text, layout.delimiter, quoting, longest):
        line, cells, raw, irregular = record
        if line <= layout.header.line or (width > 1 and _repeats(cells, header)):
            continue
        problem = ""
        if len(raw) > longest:
            cells, problem = cells[:-1], request.too_long(line)
        elif irregular and _has_quoted_cell_or_open_quote(cells):
            problem = (
                f"bad_row: {request.name} line {line} has quotes that do not pair up; double a "
                "quote inside a quoted cell, or set `source.quoting: false`"
            )
        elif len(cells) > width:
            problem = (
                f"bad_row: {request.name} line {line} has {len(cells)} cells and the header has "
                f"{width}; put quotes around a cell that holds {layout.delimiter[0]!r}"
            )
        else:
            doubts.check(record, quoting)
        if len(cells) < width:
            cells = cells + [""] * (width - len(cells))
        values = dict(zip(names, cells, strict=False))
        if unnamed:
            del values[""]
            values |= {f"column_{at + 1}": cells[at] for at in unnamed if cells[at].strip()}
        yield Row(line, values, problem, untyped=True)


def _repeats(cells: list[str], header: list[str]) -> bool:
    """Tables joined end to end repeat the header, and its byte-order mark."""
    return cells[-1] == header[-1] and [cells[0].lstrip("\ufeff"), *cells[1:]] == header


def _has_quoted_cell_or_open_quote(cells: list[str]) -> bool:
    """Whether taking the line literally could misread it. `"Hello" she said` is safe."""
    return any(
        cell.startswith('"') and (cell.rstrip().endswith('"') or cell.count('"') % 2)
        for cell in cells
    )
