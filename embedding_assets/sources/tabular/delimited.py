"""Comma, tab, semicolon and bar separated tables."""

import csv
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from typing import IO, NamedTuple, Self

from embedding_assets.errors import PipelineError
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
        """The next line of the record in hand, for the csv module."""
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
    """Every record that has a cell with something in it."""
    csv.field_size_limit(max(csv.field_size_limit(), min(longest, 2**31 - 1)))
    lines = _Lines(text, longest)
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    number = 1
    while line := lines.first():
        record = _Record(number, line.rstrip("\r\n").split(delimiter), line)
        number += 1
        if quoting and '"' in line:
            lines.begin(line)
            try:
                cells = next(reader)
                if delimiter == "\t" and _are_whole_rows(lines.taken):
                    raise csv.Error("two stray quotes happen to pair up")
                record = _Record(record.line, cells, "".join(lines.taken))
                number += len(lines.taken) - 1
            except csv.Error:
                lines.keep_only_first()
                record = record._replace(irregular=True)
        if record.cells[0].strip() or any(map(str.strip, record.cells)):
            yield record


def _are_whole_rows(lines: list[str]) -> bool:
    tabs = {line.count("\t") for line in lines if line.strip()}
    return len(lines) > 1 and len(tabs) == 1 and tabs != {0}


class _Layout(NamedTuple):
    merit: tuple[float, ...]
    delimiter: str
    header: _Record
    width: int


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
    layouts = []
    for delimiter in request.dialect.delimiter or _DELIMITERS:
        found = _records(text, delimiter, request.dialect.quoting is not False, request.longest_row)
        if records := list(islice(found, _RECORDS_TO_SNIFF)):
            layouts.append(_layout(records, delimiter, request))
    return max(layouts, key=lambda layout: layout.merit, default=None)


def _is_quoted(text: IO[str], layout: _Layout, request: Request) -> bool:
    """Whether `"` encloses cells. Tab-separated files are written both ways, so read it all."""
    if request.dialect.quoting is not None:
        return request.dialect.quoting
    if layout.delimiter != "\t" or '"' in layout.header.raw:
        return True
    stray = False
    doubtful = 0
    for record in _records(text, "\t", True, request.longest_row):
        if '"' not in record.raw:
            continue
        literal = record.raw.rstrip("\r\n").split("\t")
        if record.irregular or any('"' in cell and cell in literal for cell in record.cells):
            stray = True
        elif any(mark in cell for cell in record.cells for mark in '"\t\r\n'):
            return True  # Only a writer that quotes gives this.
        else:
            doubtful = doubtful or record.line
    if doubtful and not stray:
        request.warn(
            f"{request.name}: the quotes round a cell on line {doubtful} were removed. If they are "
            "part of the text, set `source.quoting: false`; `true` silences this."
        )
    return not stray


def _column_names(layout: _Layout, request: Request) -> list[str]:
    names = spell(layout.header.cells, request.wanted)
    require_columns([name for name in names if name], request)
    seen: Counter[str] = Counter()
    for position, name in enumerate(names):
        seen[name] += 1
        if name and seen[name] > 1:
            names[position] = f"{name}.{seen[name] - 1}"
    return names + [""] * (layout.width - len(names))


def delimited_rows(text: IO[str], request: Request) -> Iterator[Row]:
    layout = _sniff(text, request)
    if layout is None:
        raise PipelineError(f"{request.name} is empty. It needs a header line and rows.")
    names = _column_names(layout, request)
    unnamed = [position for position, name in enumerate(names) if not name]
    header, width, longest = layout.header.cells, layout.width, request.longest_row
    quoting = _is_quoted(text, layout, request)
    for line, cells, raw, irregular in _records(text, layout.delimiter, quoting, longest):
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
                f"{width}; put quotes round a cell that holds {layout.delimiter!r}"
            )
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
