"""Ledgers: the files that an export wrote, which are the only ones it may replace or remove."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec
import pyarrow as pa

from embedding_assets.core.errors import DamagedFileError
from embedding_assets.store import tables
from embedding_assets.store.locations import Location


class Entry(msgspec.Struct, frozen=True):
    """A ledger's record of one exported file."""

    path: str
    """The file's path, relative to the export's folder."""
    content: str = ""
    """The digest of what the file was made from. Empty while it is only claimed, or damaged."""
    size: int = -1
    digest: str = ""
    samples: int = 0
    basis: str = ""
    """The file is rewritten when this value changes. While the value stays, the file may carry over
    what it held. An empty value matches any."""
    parts: list[str] = []
    """What the export owns inside the file: datasets of a shared file, or a repacked file's
    page."""
    stamp: str = ""
    """The file's stamp when the file was last known to have `digest`."""


class LedgerFacts(msgspec.Struct):
    """The summary in a ledger's header: the number of files and their total size."""

    files: int
    bytes: int


_SCHEMA = tables.schema_of(Entry)


def ledger_table(entries: Iterable[Entry]) -> pa.Table:
    return pa.Table.from_pylist([msgspec.structs.asdict(entry) for entry in entries], _SCHEMA)


def read_ledger(path: Location) -> dict[str, Entry]:
    """Return a ledger's entries by path, or no entries if the ledger is missing or damaged."""
    try:
        table, _ = tables.read_table(path, LedgerFacts)
    except DamagedFileError:
        return {}
    return {row["path"]: Entry(**row) for row in table.to_pylist()}


_PAGE = "\0\0"
"""The prefix that tells a page's name from a key, as no key holds a NUL."""


def page_parts(page: str) -> list[str]:
    """Return the `parts` of a repacked file, whose keys are in that page of the store."""
    return [_PAGE + page]


def page_in(parts: Sequence[str]) -> str:
    """Return the page that `page_parts` recorded. Empty in format 1, where `parts` has the keys."""
    return parts[0].removeprefix(_PAGE) if parts and parts[0].startswith(_PAGE) else ""


def pages_of(ledger: Mapping[str, Entry]) -> list[str]:
    return [page for entry in ledger.values() if (page := page_in(entry.parts))]
