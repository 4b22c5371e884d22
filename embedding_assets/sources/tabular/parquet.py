"""Reads the rows of Parquet and Arrow tables, whose cells may hold images."""

from collections.abc import Iterator
from itertools import count, repeat
from typing import Any

import pyarrow as pa

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import PipelineError, SampleError
from embedding_assets.core.options import Limits
from embedding_assets.core.sample import ImageRef, item_name
from embedding_assets.sources.base import text_too_long
from embedding_assets.sources.image_files import size_problem
from embedding_assets.sources.tabular import huggingface
from embedding_assets.sources.tabular.columnar import (
    ColumnarFile,
    can_hold_images,
    holds_bytes,
    images_in,
)
from embedding_assets.sources.tabular.rows import Request, Row, require_columns, spell


def _python_values(column: pa.Array) -> list[Any]:
    """Convert an Arrow array to a list. A value that Python cannot hold, such as a date past 9999,
    is replaced by its exception."""
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError, LookupError, pa.ArrowException) as error:
        if len(column) == 1:
            return [error]
    return [value for at in range(len(column)) for value in _python_values(column.slice(at, 1))]


def _image_columns(schema: pa.Schema, names: dict[str, str], request: Request) -> list[str]:
    """Return the source columns that hold images, and remove other binary ones from `names`."""
    images = []
    for column in schema:
        if not holds_bytes(column.type) or column.name not in names:
            continue
        name = names[column.name]
        if name in request.images and can_hold_images(column.type):
            images.append(column.name)
        elif request.uses(name):
            raise PipelineError(
                f"The column {column.name!r} of {request.name} holds bytes ({column.type}). If "
                f'each cell is one image, name it alone, as in `images: {{image: "{{{name}}}"}}`.'
            )
        else:
            request.warn(f"{request.name}: the binary column {column.name!r} is left out.")
            del names[column.name]
    return images


def parquet_rows(table: ColumnarFile, request: Request) -> Iterator[Row]:
    schema, labels = table.schema, huggingface.label_names(table.schema)
    is_published = request.split and huggingface.features_of(schema) is not None
    added = {**({"split": request.split} if is_published else {}), **request.added}
    made = [name for name in (*labels, *added) if name not in schema.names]
    spelt = spell([*schema.names, *made], request.wanted)
    require_columns(spelt, request)
    names = dict(zip([*schema.names, *made], spelt, strict=True))
    images, start = _image_columns(schema, names, request), 0
    for batch in table.batches([name for name in dict.fromkeys(schema.names) if name in names]):
        cells: dict[str, list[Any]] = {}
        held: list[dict[str, ImageRef | None]] = [{} for _ in range(len(batch))] if images else []
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            cells[name] = _python_values(column)
            if name in images:
                cells[name] = list(
                    _take_images(cells[name], name, names[name], held, start, request)
                )
            elif names[name] in request.texts and column.nbytes > request.limits.max_text_bytes:
                cells[name] = [
                    _unless_too_long(c, names[name], request.limits) for c in cells[name]
                ]
        for name in made:
            cells[name] = labels[name](cells) if name in labels else [added[name]] * len(batch)
        rows = _rows(
            {names[n]: values for n, values in cells.items() if n in names}, start, request
        )
        if held:
            rows = (row._replace(images=own) for row, own in zip(rows, held, strict=True))
        yield from rows
        start += len(batch)


def _unless_too_long(cell: Any, name: str, limits: Limits) -> Any:
    """Drop a text that is past the limit at once, so that many of them do not pile up."""
    if isinstance(cell, str) and len(cell) > limits.max_text_bytes:
        return SampleError(*text_too_long(name, limits).split(": ", 1))
    return cell


def _take_images(
    cells: list[Any],
    column: str,
    name: str,
    held: list[dict[str, ImageRef | None]],
    start: int,
    request: Request,
) -> Iterator[Any]:
    """Put each row's images into `held`, and yield their paths in place of the cell."""
    for row, (cell, own) in enumerate(zip(cells, held, strict=True), start):
        images, own[name] = images_in(cell), None
        for number, (data, _) in enumerate(images):
            if data is not None:
                problem = size_problem(len(data), request.limits)
                place = row, f"{column}[{number}]" if isinstance(cell, list) else column
                digest = "" if problem else digest_bytes(data)
                own[item_name(name, number)] = ImageRef(
                    request.name, len(data), "", *place, digest, problem
                )
        yield [path for _, path in images] if isinstance(cell, list) else images[0][1]


def _rows(columns: dict[str, list[Any]], start: int, request: Request) -> Iterator[Row]:
    rows = zip(*columns.values(), strict=True)
    kinds = {kind for values in columns.values() for kind in set(map(type, values))}
    if not any(issubclass(kind, Exception) for kind in kinds):
        yield from map(Row, count(start + 1), map(dict, map(zip, repeat(columns), rows)))
        return
    for number, cells in enumerate(rows, start + 1):
        values, problem = dict(zip(columns, cells, strict=True)), ""
        for name, error in values.items():
            if isinstance(error, SampleError):
                values[name], problem = None, str(error)
            elif isinstance(error, Exception):
                values[name], what = None, f"has a value in {name!r} that cannot be read ({error})"
                if request.uses(name):
                    problem = f"bad_row: {request.name} line {number} {what}"
                else:
                    request.warn_once(f"column {name}", number, f"{what}. Such values are null.")
        yield Row(number, values, problem)
