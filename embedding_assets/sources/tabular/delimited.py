"""Reads comma, tab, semicolon and bar separated tables, detecting delimiter, header and quoting."""

import csv
import json
import re
import threading
from collections import Counter, deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, NamedTuple

from embedding_assets.core.errors import PipelineError
from embedding_assets.sources.tabular import shapes
from embedding_assets.sources.tabular.rows import (
    Request,
    Row,
    bounded_lines,
    fold,
    require_columns,
    spell,
)

_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_NO_HEADER = (
    " If the table has no header, set `source.header: false` and name its columns column_1, "
    "column_2 and so on."
)
_NOT_A_ROW = ", and is read as a sample. If it is not one, remove it from the table."
_TOTALS = f"looks like a line of totals or a footer{_NOT_A_ROW}"
_FIELD_LIMIT = threading.Lock()


class _Record(NamedTuple):
    line: int
    cells: list[str]
    raw: str
    irregular: bool
    """Whether the record's quotes do not pair up, so that its line was split ignoring quotes."""


def _parse(lines: Iterator[str], delimiter: str) -> list[str]:
    """Parse one record. The csv module's cell size limit is process-wide, so it is restored
    after."""
    with _FIELD_LIMIT:
        limit, spaced = csv.field_size_limit(2**31 - 1), len(delimiter) > 1
        try:
            return next(
                csv.reader(lines, delimiter=delimiter[0], skipinitialspace=spaced, strict=True)
            )
        finally:
            csv.field_size_limit(limit)


def _records(text: IO[str], delimiter: str, quoting: bool, longest: int) -> Iterator[_Record]:
    """Yield every record that has a non-blank cell. `delimiter` may end in a space."""
    lines, returned = bounded_lines(text, longest), deque[str]()

    def continuation(taken: list[str]) -> Iterator[str]:
        size = len(taken[0])
        while line := returned.popleft() if returned else next(lines, ""):
            taken.append(line)
            if (size := size + len(line)) > longest:
                return
            yield line

    number = 1
    while line := returned.popleft() if returned else next(lines, ""):
        cells, taken, irregular = line.rstrip("\r\n").split(delimiter[0]), [line], False
        if len(delimiter) > 1:
            cells = [cell.lstrip(" ") for cell in cells]
        if quoting and '"' in line:
            try:
                cells = _parse(chain([line], continuation(taken)), delimiter)
            except csv.Error:  # A stray quote must swallow no row.
                returned.extendleft(reversed(taken[1:]))
                taken, irregular = [line], True
        if any(map(str.strip, cells)):
            yield _Record(number, cells, "".join(taken), irregular)
        number += len(taken)


class _Layout(NamedTuple):
    """One guess at a table's delimiter and header. The guess with the highest `merit` is used."""

    merit: tuple[float, ...]
    delimiter: str
    header: _Record
    """The header record. A table with no header gets generated names, at line 0."""
    width: int
    start: list[_Record]
    """The file's first records, including any above the header."""


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _layout(text: IO[str], delimiter: str, request: Request) -> _Layout:
    """Find the likeliest header for one delimiter, and score how well the first rows fit it."""
    quoting = request.dialect.quoting is not False
    if not (records := list(islice(_records(text, delimiter, quoting, request.longest_row), 60))):
        raise PipelineError(f"{request.name} is empty. It needs a header line and rows.")
    wanted = {fold(name) for name in request.wanted}
    usual = Counter(len(record.cells) for record in reversed(records)).most_common(1)[0][0]
    fullest = max(_filled(record.cells) for record in records if len(record.cells) == usual)

    def likelihood(record: _Record) -> tuple[int, bool]:
        named = len(wanted & {fold(cell) for cell in record.cells})
        # A title has a cell or two. A header has all of them, but for an unnamed index.
        full = _filled(record.cells) >= max(fullest - 1, min(fullest, 2))
        return named, full and len(record.cells) >= usual - 1

    header = max(records, key=likelihood)
    if request.dialect.header is False:
        header = _Record(0, [f"column_{at + 1}" for at in range(usual)], "", False)
    width = len(header.cells)
    body = [record.cells for record in records if record.line > header.line]
    if body and all(len(cells) == width + 1 and not cells[-1] for cells in body):
        width += 1  # Every row ends in a delimiter.
    agreement = sum(len(cells) == width for cells in body) / len(body) if body else 1.0
    merit = likelihood(header)[0], width > 1 and agreement >= 0.5, -header.line, agreement, width
    return _Layout(merit, delimiter, header, width, records)


def _spaced_or_not(text: IO[str], delimiter: str, request: Request) -> _Layout:
    """Return the layout for a delimiter, with or without a space after it, as in `id, caption`. The
    header decides, or else the first row."""
    if len(delimiter) == 1 and delimiter not in "\t ":
        spaced = _layout(text, delimiter + " ", request)
        unquoted = re.sub(r'"[^"]*"', "", spaced.header.raw or spaced.start[0].raw)
        if unquoted.partition(delimiter)[2].startswith(" "):
            return spaced
    return _layout(text, delimiter, request)


def _may_be_stray_quotes(record: _Record, layout: _Layout) -> bool:
    """Return whether quotes joined lines or cells that would fit the header without them."""
    if '"' not in record.raw or layout.width == 1:
        return False
    if len(record.cells) == layout.width and len(record.raw.strip().splitlines()) == 1:
        return False
    lines = [line for line in re.split(r"[\r\n]", record.raw) if line.strip()]
    fit = all(line.count(layout.delimiter[0]) == layout.width - 1 for line in lines)
    return fit and (len(lines) > 1 or len(record.cells) != layout.width)


def _is_quoted(text: IO[str], layout: _Layout, request: Request) -> bool:
    """Return whether `"` encloses cells. Tab-separated files are written both ways, so such a file
    is read in full to decide."""
    if request.dialect.quoting is not None:
        return request.dialect.quoting
    if layout.delimiter != "\t" or '"' in layout.header.raw:
        return True
    first: dict[str, int] = {}
    for record in _records(text, "\t", True, request.longest_row):
        if '"' not in record.raw:
            continue
        literal = record.raw.rstrip("\r\n").split("\t")
        if record.irregular or any('"' in cell and cell in literal for cell in record.cells):
            first.setdefault("stray", record.line)
        elif _may_be_stray_quotes(record, layout):
            first.setdefault("joining", record.line)
        elif any(mark in cell for cell in record.cells for mark in '"\t\r\n'):
            first.setdefault("escaping", record.line)  # Only a writer that quotes gives this.
        else:
            first.setdefault("enclosing", record.line)
    quoted = "escaping" in first or first.keys() <= {"enclosing"}
    stray = first.pop("stray", None)
    if first and (stray or "escaping" not in first):
        request.warn(
            f"{request.name} line {min(first.values())}: its quotes were "
            f"{'removed' if quoted else 'read as part of the text'}"
            f"{f', and line {stray} has a quote that encloses nothing' if stray else ''}. Set "
            "`source.quoting: true` if quotes enclose cells, or `false` if they are text."
        )
    return quoted


def _body(layout: _Layout) -> list[_Record]:
    return [record for record in layout.start if record.line > layout.header.line]


def _header_is_like_a_row(layout: _Layout) -> bool:
    return shapes.row_evidence(layout.header.cells, [row.cells for row in _body(layout)]) > 0


def _warn_of_first_lines(layout: _Layout, request: Request) -> None:
    header, body = layout.header, _body(layout)
    if request.dialect.header is None and _header_is_like_a_row(layout):
        doubt = f"is read as the header, but looks like a row.{_NO_HEADER} `true` silences this."
        request.warn_once("header", header.line, doubt)
    rows = [record.cells for record in body]
    for record in layout.start:
        if (
            record.line < header.line
            and len(record.cells) == layout.width
            and shapes.row_evidence(record.cells, rows) > 1
        ):
            doubt = f"is left out as a title. If it is a row, move it below line {header.line}."
            request.warn_once("title", record.line, doubt)
    if rows and shapes.is_units(rows[0], rows[1:]):
        request.warn_once("units", body[0].line, f"looks like a line of units or names{_NOT_A_ROW}")


def _column_names(layout: _Layout, request: Request) -> list[str]:
    names = spell(layout.header.cells, request.wanted)
    advice = _NO_HEADER if layout.header.line and _header_is_like_a_row(layout) else ""
    require_columns([name for name in names if name], request, advice)
    seen: Counter[str] = Counter()
    for position, name in enumerate(names):
        seen[name] += 1
        if name and seen[name] > 1:
            names[position] = f"{name}.{seen[name] - 1}"
    return names + [""] * (layout.width - len(names))


def _problem(record: _Record, layout: _Layout, request: Request) -> str:
    if len(record.raw) > request.longest_row:
        record.cells.pop()
        return request.too_long(record.line)
    # Taken literally, `"Hello" she said` is safe. A quoted cell or an open quote is not.
    if record.irregular and any(
        cell.startswith('"') and (cell.rstrip().endswith('"') or cell.count('"') % 2)
        for cell in record.cells
    ):
        return (
            f"bad_row: {request.name} line {record.line} has quotes that do not pair up; double a "
            "quote inside a quoted cell, or set `source.quoting: false`"
        )
    if len(record.cells) > layout.width:
        return (
            f"bad_row: {request.name} line {record.line} has {len(record.cells)} cells and the "
            f"header has {layout.width}; put quotes around a cell that holds {layout.delimiter!r}"
        )
    return ""


def _warn_of_ambiguities(
    record: _Record, layout: _Layout, names: list[str], request: Request
) -> None:
    if any(names[len(record.cells) :]):
        doubt = (
            f"has {len(record.cells)} cell(s), fewer than the header. The rest are read as blank, "
            "in such rows further on too. Remove a line that is not a row, and put quotes around "
            "a cell that holds a line break."
        )
        request.warn_once("short", record.line, doubt)
    if request.dialect.quoting is None and _may_be_stray_quotes(record, layout):
        doubt = (
            "has a quoted cell that holds what could be cells or rows of their own. If its quotes "
            "are part of the text, set `source.quoting: false`; `true` silences this."
        )
        request.warn_once("joined", record.line, doubt)
    if shapes.is_total(record.cells):
        request.warn_once("totals", record.line, _TOTALS)
    rest = [] if record.cells[-1][:1].strip() else [c for c in record.cells[1:] if c.strip()]
    if not request.dialect.delimiter and rest and all(cell[0] == " " for cell in rest):
        doubt = (
            "has a space after each delimiter, which is kept. To drop such spaces, set "
            f"`source.delimiter: {json.dumps(layout.delimiter[0] + ' ')}`; without the space, that "
            "silences this."
        )
        request.warn_once("spaces", record.line, doubt)
    if layout.delimiter[0] == ";" and "decimal" not in request.dialect.model_fields_set:
        for name, cell in zip(names, record.cells, strict=False):
            if name not in request.wanted and _THOUSANDS.fullmatch(cell):
                doubt = (
                    f"has {cell!r}, whose point is read as a decimal point. If it groups "
                    "thousands, set `source.decimal: ','`; `'.'` silences this."
                )
                request.warn_once("thousands", record.line, doubt)


def delimited_rows(text: IO[str], request: Request) -> Iterator[Row]:
    delimiters = [request.dialect.delimiter] if request.dialect.delimiter else list(",\t;|")
    layouts = (_spaced_or_not(text, delimiter, request) for delimiter in delimiters)
    layout = max(layouts, key=lambda layout: layout.merit)
    names, header = _column_names(layout, request), layout.header.cells
    unnamed = [position for position, name in enumerate(names) if not name]
    quoting = _is_quoted(text, layout, request)
    _warn_of_first_lines(layout, request)
    last = None
    for record in _records(text, layout.delimiter, quoting, request.longest_row):
        line, cells = record.line, record.cells
        # Tables joined end to end repeat the header, and its byte-order mark.
        repeats = layout.width > 1 and cells[-1:] == header[-1:]
        repeats = repeats and [cells[0].lstrip("\ufeff"), *cells[1:]] == header
        if line <= layout.header.line or repeats:
            continue
        if not (problem := _problem(record, layout, request)):
            _warn_of_ambiguities(record, layout, names, request)
        last = None if problem else record
        cells = cells + [""] * (layout.width - len(cells))
        values = dict(zip(names, cells, strict=False))
        if unnamed:
            del values[""]
            values |= {f"column_{at + 1}": cells[at] for at in unnamed if cells[at].strip()}
        yield Row(line, values, problem, untyped=True)
    if last and shapes.is_total(last.cells, [r.cells for r in _body(layout) if r.line < last.line]):
        request.warn_once("totals", last.line, _TOTALS)
