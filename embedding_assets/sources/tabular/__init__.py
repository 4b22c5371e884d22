"""Reads the rows of CSV, JSON, Parquet and Arrow tables, including untidy ones.

The format is detected from the file's content.
"""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.parquet as pq

from embedding_assets.core.decoding import open_text
from embedding_assets.core.errors import PipelineError
from embedding_assets.sources.archives import refuse_other_than_a_table
from embedding_assets.sources.base import as_texts
from embedding_assets.sources.tabular import delimited, huggingface, parquet, structured
from embedding_assets.sources.tabular.columnar import ColumnarFile, is_columnar
from embedding_assets.sources.tabular.rows import Request, Row
from embedding_assets.store.locations import Location

_FORMATS = "csv", "tsv", "tab", "jsonl", "ndjson", "json", "parquet"
SUFFIXES = (*(f".{name}{packing}" for name in _FORMATS for packing in ("", ".gz")), ".arrow")
_NO_TABLE = re.compile(
    r"(.*/)?(dataset_infos?\.json|dataset_dict\.json|state\.json|cache-\w+\.arrow"
    r"|(_temporary|_delta_log|_spark_metadata)/.*)"
)
_DAMAGED = (EOFError, gzip.BadGzipFile, zlib.error, pa.ArrowInvalid)


def is_no_table(path: str) -> bool:
    """Return whether this is a file that the datasets library or Spark keeps beside its tables."""
    return bool(_NO_TABLE.fullmatch(path))


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file for binary reading, and decompress it if it is gzipped."""
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if packed else path.open("rb")


def count_rows(path: Location) -> int:
    """Estimate a table's row count, from its Parquet footer or the lines in its first 4 MiB."""
    with path.open() as raw:
        magic = raw.read(4)
        raw.seek(0)
        try:
            if magic == b"PAR1":
                return int(pq.read_metadata(raw).num_rows)
            if path.name.endswith(".arrow"):
                return sum(ColumnarFile(raw).group_sizes())
            start = (gzip.GzipFile(fileobj=raw) if magic.startswith(b"\x1f\x8b") else raw).read(
                4 << 20
            )
        except _DAMAGED:
            return 0
        return start.count(b"\n") * path.stat().size // max(raw.tell(), 1)


def features_in(path: Location) -> dict[str, Any]:
    """Return the types of a table's columns, if the datasets library wrote it."""
    if path.name.endswith((".parquet", ".arrow")):
        with suppress(pa.ArrowException), path.open() as file:  # `read_rows` names the damage.
            return huggingface.features_of(ColumnarFile(file).schema) or {}
    return {}


def read_rows(path: Location, request: Request) -> Iterator[Row]:
    """Yield a table's rows, with the wanted source columns spelt as the request spells them."""
    try:
        yield from _read_rows(path, replace(request, path=path.text))
    except UnicodeError as error:
        raise PipelineError(
            f"{request.name} cannot be decoded: {error}. Set `source.encoding` (`--encoding` for "
            "`init`), or save the file as UTF-8."
        ) from None
    except _DAMAGED as error:
        raise PipelineError(
            f"{request.name} is cut short or damaged ({error}). Copy or download it again."
        ) from None


def _read_rows(path: Location, request: Request) -> Iterator[Row]:
    with path.on_disk() as local, open_bytes(local) as file:
        refuse_other_than_a_table(file, request.name)
        if is_columnar(file):
            yield from parquet.parquet_rows(ColumnarFile(file), request)
            return
        text, guessed = open_text(file, request.dialect.encoding, newline="")
        if guessed:
            request.warn(
                f"{request.name} is not UTF-8 and was read as windows-1252. If that is wrong, "
                "set `source.encoding`."
            )
        is_json = structured.looks_like_json(text.read(4096))
        rows = (structured.json_rows if is_json else delimited.delimited_rows)(text, request)
        if request.added:
            as_cells = {name: "".join(as_texts(value)) for name, value in request.added.items()}
            added = request.added if is_json else as_cells
            rows = (row._replace(values={**added, **row.values}) for row in rows)
        yield from rows
