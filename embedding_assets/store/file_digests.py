"""The digests of files outside the store, remembered so that only changed files are read."""

from collections.abc import Mapping

from embedding_assets.store import tables
from embedding_assets.store.locations import Location
from embedding_assets.store.store import Store


def digests_of(
    folder: Location, stamps: Mapping[str, str], store: Store | None, record: str
) -> dict[str, str]:
    """Return the digest of each file in `stamps`. The store keeps them at the path `record`."""
    before, now = (store and tables.read_json(store.root / record)) or {}, {}
    for name, stamp in stamps.items():
        known, digest = before.get(name, ("", ""))
        now[name] = [stamp, digest if known == stamp else (folder / name).digest(stamp)]
    if store and store.writable and now != before:
        store.write_json(store.root / record, now)
    return {name: digest for name, (_, digest) in now.items()}
