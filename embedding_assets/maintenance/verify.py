"""Reads every stored and exported byte, and marks what is damaged for the next run to rebuild."""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

from embedding_assets.core.errors import DamagedFileError
from embedding_assets.execution.graph import Graph
from embedding_assets.maintenance.gc import columns_in_use, require_store
from embedding_assets.maintenance.packs import has_its_images, verify_packs
from embedding_assets.store import tables
from embedding_assets.store.columns import Column, ReceiptFacts
from embedding_assets.store.locations import Location
from embedding_assets.store.order import page_files
from embedding_assets.store.store import Store, is_earlier_copy
from embedding_assets.versions.history import History, Version
from embedding_assets.versions.snapshot import LostVersionError, Snapshot


@dataclass
class Verification:
    """The result of `verify`: the number of files checked, the damaged ones, and broken tags."""

    checked: int = 0
    damaged: list[Location] = field(default_factory=list)
    broken_tags: list[str] = field(default_factory=list)

    def record(self, path: Location, sound: bool) -> bool:
        self.checked += 1
        if not sound:
            self.damaged.append(path)
        return sound


def verify(graph: Graph) -> Verification:
    """Check every stored and exported file against its checksum.

    A damaged file of the store is removed. A damaged export is only marked in its ledger. A store
    that cannot be written is only read.
    """
    store, result = graph.store, Verification()
    require_store(store)
    may_write = not store.root.is_local or os.access(store.root, os.W_OK)
    remove: Callable[[Location], None] = Location.unlink if may_write else lambda path: None
    with store.alone() if may_write else nullcontext():
        segments: dict[Location, tuple[str, Location]] = {}
        for path in [path for path in store.own_files() if not path.name.endswith((".h5", ".tar"))]:
            is_page = path.name.endswith((".arrow", ".faiss"))  # These are named by their digests.
            intact = path.name.startswith(path.digest()) if is_page else tables.is_intact(path)
            if not result.record(path, intact):
                remove(path)
            elif path.name.endswith(".parquet") and (
                header := tables.read_header(path, ReceiptFacts)
            ):
                for name, facts in header.facts.segments.items():
                    if not is_earlier_copy(path):
                        segments[path.parent / name] = facts.digest, path
                    elif (segment := path.parent.parent.parent / name).exists():
                        segments.setdefault(segment, (facts.digest, path))
        broken = set()
        for path, (digest, receipt) in segments.items():
            if not result.record(path, path.exists() and path.digest() == digest):
                remove(path)
                broken.add(receipt)
        in_use = {column.folder for column in columns_in_use(graph)} if broken else set()
        for receipt in broken:
            # No run would fix it.
            if receipt.parent not in in_use and not is_earlier_copy(receipt):
                remove(receipt)
        for path in _expected_files(graph):
            if not path.exists() and path not in result.damaged:
                result.record(path, False)
        for path, sound in verify_packs(store).items():
            result.record(path, sound)
        for stage in graph.exports:
            destination = stage.destination
            if destination.remove_damaged_index(remove):
                result.record(destination.folder / str(stage.export.index), False)
            for partition in destination.partitions():
                for name, sound in destination.check(partition).items():
                    result.record(destination.folder / name, sound)
        tagged = (version for version in History(graph.pipeline, store) if version.tags)
        result.broken_tags = [tag for v in tagged if not _is_whole(store, v) for tag in v.tags]
    return result


def _is_whole(store: Store, version: Version) -> bool:
    try:
        snapshot = Snapshot(store, version)
        paths = (path for table, segments in snapshot.files() for path in (table, *segments))
        return all(path.exists() for path in paths) and has_its_images(snapshot)
    except LostVersionError:
        return False


def _expected_files(graph: Graph) -> Iterator[Location]:
    """Yield the files that must exist: the scan's, and those of each selected or exported shard."""
    store, spec = graph.store, graph.spec
    homes = [
        *map(store.texts, spec.source.text_columns),
        *map(store.headers, spec.source.media_fields),
        *map(store.embeddings, spec.stored_columns),
    ]
    columns = [column for home in homes if (column := Column.current(home))]
    yield store.order
    with suppress(DamagedFileError):
        yield from page_files(store)
    for shard in store.shards():
        yield store.listing(shard)
        exported = any(stage.destination.ledger(shard).exists() for stage in graph.exports)
        if exported or store.selection(shard).exists():
            yield from (store.manifest(shard), store.selection(shard))
            yield from (column.receipt(shard) for column in columns)
