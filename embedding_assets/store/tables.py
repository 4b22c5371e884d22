"""The store's small files: Parquet tables with a header, and JSON values. Both carry a checksum.

A header says what the table was made from, so freshness is known from the footer alone.
"""

from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.store.locations import Location

_HEADER_KEY = b"embedding_assets"
_MARK = b'"checksum":"'
_USUAL_FOOTER = 1 << 14
_BLANK = b"0" * 32


class Header(msgspec.Struct, frozen=True):
    inputs: str
    """The digest of all that the table was made from."""
    version: str
    """The digest of its content, which is the data version."""
    facts: dict[str, Any] = {}
    """Counts and the like, for summaries that must not read every row."""
    checksum: str = _BLANK.decode()


def _with_checksum(data: bytes) -> bytes:
    """`data` with its last checksum field set to the digest of the file with that field blank."""
    start = data.rfind(_MARK) + len(_MARK)
    before, after = data[:start], data[start + len(_BLANK) :]
    return before + digest_bytes(before + _BLANK + after).encode() + after


def _checked_bytes(path: Location) -> bytes:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise DamagedFileError(path) from None
    if data != _with_checksum(data):
        raise DamagedFileError(path)
    return data


def is_intact(path: Location) -> bool:
    try:
        _checked_bytes(path)
    except DamagedFileError:
        return False
    return True


def encode_table(table: pa.Table, header: Header) -> bytes:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink, table.schema, compression="zstd", write_statistics=False, store_schema=False
    ) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({_HEADER_KEY: msgspec.json.encode(header)})
    return _with_checksum(sink.getvalue().to_pybytes())


def _header(metadata: pq.FileMetaData) -> Header:
    return msgspec.json.decode((metadata.metadata or {})[_HEADER_KEY], type=Header)


def _footer(path: Location) -> pa.BufferReader:
    end = path.read_bytes(last=_USUAL_FOOTER)
    if (size := int.from_bytes(end[-8:-4], "little") + 8) > len(end) == _USUAL_FOOTER:
        end = path.read_bytes(last=size)
    return pa.BufferReader(b"PAR1" + end)


def read_header(path: Location) -> Header | None:
    """The header, or None if the file is missing or cut short."""
    try:
        return _header(pq.read_metadata(_footer(path)))
    except (FileNotFoundError, KeyError, ValueError, msgspec.DecodeError):
        return None
    except OSError as error:
        if error.errno is None:  # Arrow reports a malformed footer this way.
            return None
        raise


def read_table(path: Location, columns: list[str] | None = None) -> tuple[pa.Table, Header]:
    """The table, after checking every byte of its file."""
    file = pq.ParquetFile(pa.BufferReader(_checked_bytes(path)))
    return file.read(columns, use_threads=False), _header(file.metadata)


def encode_json(value: object) -> bytes:
    return _with_checksum(msgspec.json.encode({"value": value, "checksum": _BLANK.decode()}))


def read_json(path: Location) -> Any:
    """The value, or None if it is missing or damaged. Every such file can be made again."""
    try:
        return msgspec.json.decode(_checked_bytes(path))["value"]
    except DamagedFileError:
        return None
