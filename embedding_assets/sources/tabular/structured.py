"""Reads the rows of JSON Lines and JSON tables, whose values carry their own types."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import IO, Any, Self

from embedding_assets.core.errors import PipelineError, SampleError
from embedding_assets.sources.captions import turns
from embedding_assets.sources.tabular.annotations import coco_rows, kohya_rows
from embedding_assets.sources.tabular.rows import (
    Request,
    Row,
    bounded_lines,
    require_columns,
    spell,
)


class WrittenFloat(float):
    """A number that remembers its spelling, so that the id `1e3` is not `1000.0`."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


parse_json = json.JSONDecoder(parse_float=WrittenFloat, strict=False).decode


def looks_like_json(start: str) -> bool:
    """Return whether a file starts with JSON. JSON below a comment or a Markdown fence counts too,
    so that the parser's error points at that line."""
    return bool(re.match(r'\ufeff?\s*((//|# |```).*\n\s*)*(\{\s*["}]|\[\s*[{\]])', start))


def json_rows(text: IO[str], request: Request) -> Iterator[Row]:
    lines = (
        (number, line)
        for number, line in enumerate(bounded_lines(text, request.longest_row), start=1)
        if line.strip()
    )
    first = next(lines)
    second = next(lines, None)
    start = [first, second] if second else [first]
    alone = [_parse_line(*entry, request) for entry in start]
    if second is None:
        one_a_line = not alone[0].problem and _rows_in(alone[0].values, request) is None
    else:
        one_a_line = first[1].lstrip().startswith("{") and not all(row.problem for row in alone)
    if one_a_line:
        rows: Iterable[Row] = (_parse_line(*entry, request) for entry in chain(start, lines))
    else:
        rows = _document_rows(text, request)
    return _with_wanted_columns(rows, request)


def _row(number: int, value: object, where: str) -> Row:
    if isinstance(value, dict):
        if isinstance(error := value.get("captions"), SampleError):
            return Row(number, value | {"captions": []}, str(error))
        return Row(number, value)
    return Row(number, {}, f"bad_row: {where} {number} is not a JSON object")


def _parse_line(number: int, line: str, request: Request) -> Row:
    if len(line) > request.longest_row:
        return Row(number, {}, request.too_long(number))
    try:
        return _row(number, parse_json(line.lstrip("\ufeff")), f"{request.name} line")
    except (ValueError, RecursionError) as error:
        return Row(number, {}, f"bad_row: {request.name} line {number} is not JSON ({error})")


def _rows_in(document: dict[str, Any], request: Request) -> list[Any] | None:
    """Return the rows inside a JSON object, or None if it holds no table.

    The object may be `{"data": [{...}, ...]}`, a COCO or kohya file, or a table that is saved by
    column, as pandas saves it.
    """
    if not any(map(request.uses, spell(document, request.wanted))) and (
        rows := coco_rows(document, request.path) or kohya_rows(document)
    ):
        return rows
    columns = [dict(enumerate(v)) if isinstance(v, list) else v for v in document.values()]
    if len(columns) > 1 and all(
        isinstance(column, dict) and column and column.keys() == columns[0].keys()
        for column in columns
    ):
        return [dict(zip(document, (c[at] for c in columns), strict=True)) for at in columns[0]]
    names = spell(document, request.wanted)
    if request.wanted and all(w in names or w.partition(".")[0] in names for w in request.wanted):
        return None  # It is itself a row.
    lists = [v for v in document.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    return lists[0] if len(lists) == 1 and turns(lists[0]) is None else None


def _document_rows(text: IO[str], request: Request) -> Iterator[Row]:
    """Parse the whole file as one JSON document, and return its rows, numbered from 1."""
    text.buffer.seek(limit := request.limits.max_file_bytes)  # type: ignore[attr-defined]
    if text.buffer.read(1):  # type: ignore[attr-defined]
        raise PipelineError(
            f"{request.name} is one JSON document of over {limit:,} bytes, which would have to be "
            "read whole. Save it as JSON Lines, or raise `limits.max_file_bytes`."
        )
    text.seek(0)
    try:
        document = parse_json(text.read().lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise PipelineError(f"{request.name} is not valid JSON: {error}. Fix it there.") from None
    values = _rows_in(document, request) if isinstance(document, dict) else document
    if values is None:
        raise PipelineError(
            f"{request.name} does not hold one list of rows. Save it as a list of objects, or as "
            "JSON Lines."
        )
    return (_row(n, value, f"{request.name} entry") for n, value in enumerate(values, start=1))


def _with_wanted_columns(rows: Iterable[Row], request: Request) -> Iterator[Row]:
    """Yield the rows with their source columns respelt, and then check for the wanted ones. A JSON
    row may omit a column, so a column is missing only if no row has it."""
    seen: dict[str, None] = {}

    @lru_cache(256)
    def names_for(keys: tuple[str, ...]) -> list[str]:
        names = spell(keys, request.wanted)
        seen.update(dict.fromkeys(names))
        return names

    for row in rows:
        names = names_for(tuple(row.values))
        yield row._replace(values=dict(zip(names, row.values.values(), strict=True)))
    if seen:
        require_columns(list(seen), request)
