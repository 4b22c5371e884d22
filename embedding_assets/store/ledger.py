"""Ledgers: the files that an export wrote, which are the only ones it may replace or remove."""

from collections.abc import Iterable

import msgspec
import pyarrow as pa

from embedding_assets.core.errors import DamagedFileError
from embedding_assets.store import tables
from embedding_assets.store.locations import Location


class Entry(msgspec.Struct, frozen=True):
    path: str
    """From the export's folder."""
    content: str = ""
    """The digest of what the file was made from. Empty while it is only claimed, or damaged."""
    size: int = -1
    digest: str = ""
    samples: int = 0
    basis: str = ""
    """A file is rewritten when this changes, and may carry over what it held while it does not.
    Empty stands for any."""
    parts: list[str] = []
    """What is ours inside the file: datasets of a shared file, or the keys of a repacked tar."""
    stamp: str = ""
    """The file's, when it was last known to have `digest`."""


class LedgerFacts(msgspec.Struct):
    files: int
    bytes: int


_SCHEMA = tables.schema_of(Entry)


def ledger_table(entries: Iterable[Entry]) -> pa.Table:
    return pa.Table.from_pylist([msgspec.structs.asdict(entry) for entry in entries], _SCHEMA)


def read_ledger(path: Location) -> dict[str, Entry]:
    """The entries by path; none if the ledger is missing or damaged."""
    try:
        table, _ = tables.read_table(path, LedgerFacts)
    except DamagedFileError:
        return {}
    return {row["path"]: Entry(**row) for row in table.to_pylist()}
