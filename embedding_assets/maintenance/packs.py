"""Runs `gc` and `verify` on the packs, which hold the images that the store keeps.

A URL may be dead by now, so neither command removes intact bytes that a current sample or a kept
version has.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from embedding_assets.core.sample import ImageRef
from embedding_assets.store import tables
from embedding_assets.store.digest_map import DigestMap
from embedding_assets.store.downloads import (
    UNFINISHED,
    Download,
    DownloadFacts,
    address_keys,
    read_downloads,
    write_downloads,
)
from embedding_assets.store.erasure import Erased
from embedding_assets.store.locations import Location
from embedding_assets.store.packs import PackReader, keep_only, pack_of, spare_bytes
from embedding_assets.store.reader import DatasetReader
from embedding_assets.store.samples import samples_if_any, samples_of
from embedding_assets.store.store import Store, shards_in
from embedding_assets.versions.snapshot import Snapshot


@dataclass
class PackCollection:
    """The result of `collect_packs`."""

    spare: set[Location] = field(default_factory=set)
    """The packs that hold nothing of use. The caller removes them."""
    cleared: list[Location] = field(default_factory=list)
    """The packs that lose some of their images, and keep the others."""
    freed_bytes: int = 0


def _refs(store: Store, table: Location) -> Iterator[ImageRef]:
    """Return a table's images. A damaged table raises, as it may be some bytes' only record."""
    samples = samples_of(store.read_table(table, tables.NoFacts)[0]) if store.has(table) else []
    return (ref for sample in samples for ref in sample.images.values())


def collect_packs(
    store: Store, versions: Iterable[Snapshot], erased: Erased, *, dry_run: bool
) -> PackCollection:
    """Clear from the packs the images that are erased, or that no sample or kept version needs."""
    result, packs = PackCollection(), [p for p in store.own_files() if p.is_inside(store.packs)]
    if not packs:
        return result
    members: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
    """Per pack, the offset and the size of each image that stays."""
    addresses = DigestMap()

    def keep(refs: Iterable[ImageRef]) -> None:
        for ref in (ref for ref in refs if ref.is_packed):
            members[pack_of(ref)].extend((ref.offset, ref.size))

    for state, shard in ((s, name) for s in (store, *versions) for name in s.shards()):
        refs = list(_refs(state, state.manifest(shard)))
        keep(ref for ref in refs if not erased.mark_of(ref))
        if state is store:  # What a source still gives is no more erased than its files are.
            keep(listed := list(_refs(store, store.listing(shard))))
            refs += listed
        addresses.add(address_keys([ref.address for ref in refs if ref.address]), "")
        if addresses.is_full:
            addresses.turn_page()
    for shard in shards_in(store.download_receipts):
        before = list(read_downloads(store, shard).values())
        wanted = addresses.holds(address_keys([item.url for item in before]))
        items = [
            _erased(i, erased) for i, is_wanted in zip(before, wanted, strict=True) if is_wanted
        ]
        keep(item.ref for item in items if item.is_stored)
        if items != before and not dry_run:
            write_downloads(
                store, shard, items, tables.header_of(store.downloads(shard), DownloadFacts)
            )
    for pack in packs:
        own = dict(zip(members[pack.name][::2], members[pack.name][1::2], strict=True))
        if not own:
            result.spare.add(pack)
        elif spare := spare_bytes(pack, own):
            result.cleared.append(pack)
            result.freed_bytes += spare
            if not dry_run:
                keep_only(store, pack, own)
    return result


def _erased(item: Download, erased: Erased) -> Download:
    return msgspec.structs.replace(item, erased=erased.mark_of(item.ref) or item.erased)


def verify_packs(store: Store) -> dict[Location, bool]:
    """Check every packed image, and return whether each pack is intact.

    A damaged image is dropped from its download receipt, or its listing is removed, so the next run
    fetches the image again. The pack stays, for its other images.
    """
    reader, sound = PackReader(store.packs), dict[Location, bool]()

    def is_sound(ref: ImageRef) -> bool:
        pack, found = store.packs / pack_of(ref), reader.read(ref) is not None
        sound[pack] = sound.get(pack, True) and found
        return found

    for shard in shards_in(store.download_receipts):
        before = read_downloads(store, shard).values()
        items = [item for item in before if not item.is_stored or is_sound(item.ref)]
        if len(items) < len(before) and store.writable:
            write_downloads(store, shard, items, UNFINISHED)
    for listing in map(store.listing, store.shards() if store.packs.names() else ()):
        refs = (ref for sample in samples_if_any(listing) for ref in sample.images.values())
        if not all([is_sound(ref) for ref in refs if ref.is_packed]) and store.writable:  # noqa: C419
            listing.unlink()
    return sound


def has_its_images(snapshot: Snapshot) -> bool:
    """Return whether the packs still hold the images of a version's kept samples."""
    if not snapshot.packs.names():
        return True
    reader = PackReader(snapshot.packs)
    with DatasetReader(snapshot, snapshot.fields, lambda ref: b"") as dataset:
        refs = (ref for kept in dataset.kept() for ref in kept.sample.images.values())
        return all(reader.read(ref) is not None for ref in refs if ref.is_packed)
