"""The store's small files: Parquet tables with a header, and JSON values. Both carry a checksum.

A header says what the table was made from, so freshness is known from the footer alone.
"""

import re
from contextlib import suppress
from functools import cache
from typing import Any, Generic, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.store.locations import Location

_HEADER_KEY = b"embedding_assets"
_MARK = b'"checksum":"'
_IN_FOOTER = re.compile(_HEADER_KEY + rb'\x18[\x80-\xff]*[\0-\x7f](\{.*"checksum":"\w{32}"\})')
"""Matches the header in a Parquet footer: its key, Thrift's tag and length, and the JSON value."""
_USUAL_FOOTER = 1 << 14
_BLANK = b"0" * 32


F = TypeVar("F")


class NoFacts(msgspec.Struct):
    """The facts type for a reader that needs none of a header's facts."""


class Header(msgspec.Struct, Generic[F], frozen=True):
    """The metadata that every stored table carries in its Parquet footer."""

    inputs: str
    """The digest of all that the table was made from."""
    version: str
    """The digest of the table's content, which is the data version."""
    facts: F
    """Counts and the like, for summaries that must not read every row."""
    checksum: str = _BLANK.decode()


def _with_checksum(data: bytes) -> bytes:
    """Set the last checksum field in `data` to the digest of `data` with that field blank."""
    start = data.rfind(_MARK) + len(_MARK)
    before, after = data[:start], data[start + len(_BLANK) :]
    return before + digest_bytes(before + _BLANK + after).encode() + after


def checked_bytes(path: Location) -> bytes:
    """Read a file. Raise `DamagedFileError` if it is missing or fails its checksum."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise DamagedFileError(path) from None
    if data != _with_checksum(data):
        raise DamagedFileError(path)
    return data


def is_intact(path: Location) -> bool:
    try:
        checked_bytes(path)
    except DamagedFileError:
        return False
    return True


def encode_table(table: pa.Table, header: Header[Any]) -> bytes:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink, table.schema, compression="zstd", write_statistics=False, store_schema=False
    ) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({_HEADER_KEY: msgspec.json.encode(header)})
    return _with_checksum(sink.getvalue().to_pybytes())


@cache
def _decoder(facts: type[F]) -> "msgspec.json.Decoder[Header[F]]":
    return msgspec.json.Decoder(Header[facts])  # type: ignore[valid-type]


def _footer_size(end: bytes) -> int:
    return int.from_bytes(end[-8:-4], "little") + 8


def header_in(end: bytes, facts: type[F]) -> Header[F] | None:
    """Extract the header from the last bytes of a Parquet file, or return None.

    A regular expression takes a tenth of the time that Arrow needs to parse the footer.
    """
    found = _IN_FOOTER.search(end[-_footer_size(end) :]) if end.endswith(b"PAR1") else None
    with suppress(ValueError, msgspec.DecodeError):
        return _decoder(facts).decode(found[1]) if found else None  # type: ignore[arg-type]
    return None


def read_header(path: Location, facts: type[F]) -> Header[F] | None:
    """Return a table's header, or None if the file is missing or cut short."""
    try:
        end = path.read_bytes(last=_USUAL_FOOTER)
        if _footer_size(end) > len(end) == _USUAL_FOOTER:
            end = path.read_bytes(last=_footer_size(end))
    except FileNotFoundError:
        return None
    return header_in(end, facts)


def header_of(path: Location, facts: type[F]) -> Header[F]:
    if (header := read_header(path, facts)) is None:
        raise DamagedFileError(path)
    return header


def facts_of(path: Location, facts: type[F]) -> F:
    return header_of(path, facts).facts


def version_of(path: Location, inputs: str | None = None) -> str | None:
    """Return a table's version, or None if it is missing or was not made from a given `inputs`."""
    header = read_header(path, NoFacts)
    return header.version if header and inputs in (None, header.inputs) else None


class LazyTable:
    """A Parquet table that decodes each column on first use, as bulk readers need few columns."""

    def __init__(self, data: bytes) -> None:
        self._file = pq.ParquetFile(pa.BufferReader(data), pre_buffer=False)
        self._decoded: dict[str, pa.ChunkedArray] = {}

    def __len__(self) -> int:
        return int(self._file.metadata.num_rows)

    @property
    def column_names(self) -> list[str]:
        return list(self._file.schema_arrow.names)

    def __getitem__(self, name: str) -> pa.ChunkedArray:
        if name not in self._decoded:
            self._decoded[name] = self._file.read([name], use_threads=False)[name]
        return self._decoded[name]

    def __setitem__(self, name: str, values: pa.ChunkedArray) -> None:
        self._decoded[name] = values

    def read(self, columns: list[str] | None = None) -> pa.Table:
        table = self._file.read(columns, use_threads=False)
        for name, values in self._decoded.items():
            if (position := table.schema.get_field_index(name)) >= 0:
                table = table.set_column(position, name, values)
        return table


def open_table(path: Location, facts: type[F]) -> tuple[LazyTable, Header[F]]:
    """Return a lazy table and its header, after checking every byte of the file."""
    if (header := header_in(data := checked_bytes(path), facts)) is None:
        raise DamagedFileError(path)
    return LazyTable(data), header


def read_table(
    path: Location, facts: type[F], columns: list[str] | None = None
) -> tuple[pa.Table, Header[F]]:
    table, header = open_table(path, facts)
    return table.read(columns), header


def encode_json(value: object) -> bytes:
    return _with_checksum(msgspec.json.encode({"value": value, "checksum": _BLANK.decode()}))


def read_json(path: Location) -> Any:
    """Return a JSON file's value, or None if it is missing or damaged. Each can be made again."""
    try:
        return msgspec.json.decode(checked_bytes(path))["value"]
    except DamagedFileError:
        return None


def schema_of(record: type) -> pa.Schema:
    """Return the columns for a struct whose fields are texts, whole numbers or lists of texts."""
    types = {int: pa.int64(), str: pa.string(), list[str]: pa.list_(pa.string())}
    return pa.schema((field.name, types[field.type]) for field in msgspec.structs.fields(record))
