"""Reads the export ledgers that commit 102f107 wrote. Their entries have no stamp."""

from contextlib import suppress

from msgspec.structs import replace

from embedding_assets.core.digests import digest_of
from embedding_assets.exports import sample_h5
from embedding_assets.exports.base import Export
from embedding_assets.store.ledger import Entry
from embedding_assets.store.locations import Location
from embedding_assets.store.segment_reader import UNREADABLE


def upgraded_entry(export: Export, path: Location, entry: Entry) -> Entry:
    """Return a ledger's entry as it would be written now.

    For `sample_h5`, that release claimed the whole dataset of texts, and we now claim single
    slots. The entry's digest shows how many slots it had filled.
    """
    if not isinstance(export, sample_h5.SampleH5) or entry.stamp or not entry.digest:
        return entry
    with suppress(*UNREADABLE), sample_h5.opened(path) as hdf5:
        *arrays, texts = entry.parts
        ours = [(name, sample_h5.digest_part(hdf5, name)) for name in arrays]
        slots = sample_h5.slots_of(hdf5[texts]) or []
        for count in range(len(slots) + 1):
            written = slots[:count] + [b""] * (len(slots) - count)
            if digest_of([*ours, (texts, written)]) == entry.digest:
                parts = [*arrays, *(f"{texts}/{slot}" for slot in range(count))]
                return replace(entry, parts=parts, digest=export.digest(path, parts))
    return entry
