"""Stores the images that a source gives as bytes, because they cannot be fetched from it again."""

from functools import cached_property

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.sample import PACKED, ImageRef
from embedding_assets.sources.base import ScanContext
from embedding_assets.sources.image_files import size_problem
from embedding_assets.store.packs import PackWriter, pack_of
from embedding_assets.store.samples import samples_if_any

_PACK_BYTES = 256 << 20


class HeldImages:
    """Writes images that a scan gets as bytes into the store's packs, once for each digest."""

    def __init__(self, scan: ScanContext) -> None:
        self._limits, self._store = scan.limits, scan.store
        self._pack: PackWriter | None = None

    @cached_property
    def _known(self) -> dict[str, ImageRef]:
        """The packed images that the last scan listed and that still exist, by digest."""
        if (store := self._store) is None:
            return {}
        samples = (s for shard in store.shards() for s in samples_if_any(store.listing(shard)))
        refs = [ref for sample in samples for ref in sample.images.values() if ref.is_packed]
        sizes = {name: (store.packs / name).size() or 0 for name in set(map(pack_of, refs))}
        return {ref.digest: ref for ref in refs if ref.offset + ref.size <= sizes[pack_of(ref)]}

    def ref(self, data: bytes) -> ImageRef:
        """Return a reference to an image's bytes, adding them to a pack if needed and allowed."""
        if problem := size_problem(len(data), self._limits):
            return ImageRef("", len(data), problem=problem)
        if (digest := digest_bytes(data)) in self._known:
            return self._known[digest]
        if self._store is None or not self._store.writable or digest in self._store.erased:
            return ImageRef(PACKED, len(data), digest=digest)
        self._pack = self._pack or PackWriter(self._store)
        ref = self._known[digest] = self._pack.add(data)
        if self._pack.size > _PACK_BYTES:
            self.commit()
        return ref

    def commit(self) -> None:
        if self._pack is not None:
            self._pack.publish()
            self._pack = None
