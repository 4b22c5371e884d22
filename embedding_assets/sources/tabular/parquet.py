"""Parquet tables, whose cells may hold images."""

from collections.abc import Iterator
from itertools import count, repeat
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.sample import ImageRef
from embedding_assets.sources.image_files import size_problem
from embedding_assets.sources.tabular import huggingface
from embedding_assets.sources.tabular.rows import Request, Row, require_columns, spell

_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_ROWS_AT_ONCE, _IMAGES_AT_ONCE = 2048, 64


def _holds_bytes(kind: pa.DataType) -> bool:
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return kind in _BYTES or any(map(_holds_bytes, inner))


def can_hold_an_image(kind: pa.DataType) -> bool:
    """Bytes, or `{bytes, path}` as the datasets library writes an image."""
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return kind in _BYTES


def image_parts(column: pa.Array | pa.ChunkedArray) -> dict[str, pa.Array | pa.ChunkedArray]:
    """Its `bytes`, and its `path` if it has one."""
    if not pa.types.is_struct(column.type):
        return {"bytes": column}
    return dict(zip((field.name for field in column.type), column.flatten(), strict=True))


def _python_values(column: pa.Array) -> list[Any]:
    """In place of a value that Python cannot hold, such as a date past 9999, its error."""
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError, LookupError, pa.ArrowException) as error:
        if len(column) == 1:
            return [error]
    return [value for at in range(len(column)) for value in _python_values(column.slice(at, 1))]


def _columns_to_read(schema: pa.Schema, names: dict[str, str], request: Request) -> list[str]:
    """Returns those that hold images, and takes other binary ones out of `names`."""
    images = []
    for column in schema:
        if not _holds_bytes(column.type) or column.name not in names:
            continue
        name = names[column.name]
        if name in request.images and can_hold_an_image(column.type):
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


def parquet_rows(file: IO[bytes], request: Request) -> Iterator[Row]:
    table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    schema = table.schema_arrow
    labels = huggingface.label_names(schema)
    added = {**huggingface.split_column(request.path, schema), **request.added}
    made = [name for name in (*labels, *added) if name not in schema.names]
    spelt = spell([*schema.names, *made], request.wanted)
    require_columns(spelt, request)
    names = dict(zip([*schema.names, *made], spelt, strict=True))
    images, start = _columns_to_read(schema, names, request), 0
    read = [name for name in dict.fromkeys(schema.names) if name in names]
    size = _IMAGES_AT_ONCE if images else _ROWS_AT_ONCE
    for batch in table.iter_batches(size, columns=read, use_threads=False):
        cells, refs = {}, {}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if name in images:
                parts = image_parts(column)
                refs[names[name]] = _refs(parts["bytes"], name, start, request)
                column = parts.get("path", pa.nulls(len(batch)))
            cells[name] = _python_values(column)
        for name in made:
            cells[name] = labels[name](cells) if name in labels else [added[name]] * len(batch)
        rows = _rows(
            {names[n]: values for n, values in cells.items() if n in names}, start, request
        )
        if refs:
            held = (
                dict(zip(refs, found, strict=True)) for found in zip(*refs.values(), strict=True)
            )
            rows = (row._replace(images=own) for row, own in zip(rows, held, strict=True))
        yield from rows
        start += len(batch)


def _refs(cells: pa.Array, column: str, start: int, request: Request) -> list[ImageRef | None]:
    def ref(row: int, data: bytes) -> ImageRef:
        problem = size_problem(len(data), request.limits)
        digest = "" if problem else digest_bytes(data)
        return ImageRef(request.name, len(data), "", row, column, digest, problem)

    found = enumerate(cells.to_pylist(), start)
    return [None if data is None else ref(row, data) for row, data in found]


def _rows(columns: dict[str, list[Any]], start: int, request: Request) -> Iterator[Row]:
    rows = zip(*columns.values(), strict=True)
    kinds = {kind for values in columns.values() for kind in set(map(type, values))}
    if not any(issubclass(kind, Exception) for kind in kinds):
        yield from map(Row, count(start + 1), map(dict, map(zip, repeat(columns), rows)))
        return
    for number, cells in enumerate(rows, start + 1):
        values, problem = dict(zip(columns, cells, strict=True)), ""
        for name, error in values.items():
            if isinstance(error, Exception):
                values[name], what = None, f"has a value in {name!r} that cannot be read ({error})"
                if request.uses(name):
                    problem = f"bad_row: {request.name} line {number} {what}"
                else:
                    request.warn_once(f"column {name}", number, f"{what}. Such values are null.")
        yield Row(number, values, problem)
