"""The `raw_manifest` stage: adds a digest for every image to the scan's listing."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import msgspec

from embedding_assets.core.digests import digest_bytes, digest_of, unsorted_orders
from embedding_assets.core.sample import ImageRef, Sample
from embedding_assets.core.threads import in_chunks
from embedding_assets.sources.base import Source
from embedding_assets.sources.listing import PERMANENT_ERRNOS
from embedding_assets.sources.source_images import SourceImages, is_a_large_file
from embedding_assets.stages.base import BuildStats, Stage, Table
from embedding_assets.stages.chunking import Chunker
from embedding_assets.stages.clipping import Clipper
from embedding_assets.stages.download import DownloadStage
from embedding_assets.stages.shard import Shard
from embedding_assets.stages.spool import Spool
from embedding_assets.store import tables
from embedding_assets.store.erasure import erased_mark
from embedding_assets.store.reader import DatasetReader
from embedding_assets.store.samples import (
    ListingFacts,
    ManifestFacts,
    read_samples,
    samples_if_any,
    samples_table,
)
from embedding_assets.store.tables import Header


class ManifestStage(Stage):
    """Writes a shard's manifest: its samples, with their image digests, chunks and clips."""

    formats = ("parquet",)
    description = (
        "One row for each sample of the shard: its key, texts, image locations, source row, and "
        "a digest of each image. Only files whose size or times changed are read."
    )

    def __init__(
        self,
        source: Source,
        dataset: DatasetReader,
        images: SourceImages,
        downloads: DownloadStage | None,
        chunker: Chunker,
        clipper: Clipper,
    ) -> None:
        reads = downloads.writes if downloads else []
        super().__init__("raw_manifest", dataset, reads, [Table.MANIFEST])
        self._downloads, self._chunker, self._clipper = downloads, chunker, clipper
        self._source, self._images = source, images

    def settings(self) -> object:
        return self._source.settings("path", "image_root")

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str | None:
        listing = tables.version_of(self.store.listing(partition))
        return listing and self._inputs(listing, upstream_versions)

    def _inputs(self, listing: str, upstream_versions: Sequence[str]) -> str:
        if chunks := self._span_rules():
            listing = digest_of(listing, list(chunks.items()))
        return digest_of(listing, upstream_versions) if upstream_versions else listing

    def version(self, partition: str, inputs: str) -> str | None:
        header = tables.read_header(self.store.manifest(partition), ManifestFacts)
        if header is None or header.inputs != inputs:
            return None
        retried = (self.hashed(ImageRef(path)) for path in header.facts.unreadable)
        return None if any(ref.digest for ref in retried) else header.version

    def build(self, shard: Shard, inputs: str, stats: BuildStats) -> None:
        partition = shard.name
        samples, listing = read_samples(self.store.listing(partition), ListingFacts)
        with stats.clock.timing("read"):
            if self._downloads:
                self._downloads.fill(partition, samples)
            self.add_digests(shard, samples, stats, partial(self.hashed, spool=shard.images))
        with stats.clock.timing("decode"):
            self.add_spans(shard, samples, stats, decode=True)
        refs = (ref for sample in samples for ref in sample.images.values() if ref.stamp)
        unreadable = [ref.path for ref in refs if ref.problem.startswith("image_unreadable")]
        facts = ManifestFacts(len(samples), unreadable, self._span_rules())
        made_from = inputs if self._downloads else self._inputs(listing.version, ())
        header = Header(made_from, content_version(samples), facts)
        with stats.clock.timing("write"):
            self.store.supersede(self.store.manifest(partition), samples_table(samples), header)
        shard.samples = {sample.key: sample for sample in samples}

    def _span_rules(self) -> dict[str, str]:
        return self._chunker.fingerprints() | self._clipper.fingerprints

    def add_spans(
        self, shard: Shard, samples: list[Sample], stats: BuildStats, *, decode: bool
    ) -> None:
        """Give the samples their chunks and clips. Without `decode`, a new video is one clip."""
        if self._span_rules():
            header = tables.read_header(path := self.store.manifest(shard.name), ManifestFacts)
            earlier, rules = samples_if_any(path), header.facts.chunks if header else {}
            self._chunker.add(samples, earlier, rules, stats.check)
            self._clipper.add(shard if decode else None, samples, earlier, rules, stats.check)

    def add_digests(
        self,
        shard: Shard,
        samples: list[Sample],
        stats: BuildStats,
        hashed: Callable[[ImageRef], ImageRef],
    ) -> None:
        """Give each image a digest: the last manifest's, unless its stamp has changed."""
        before = (
            samples_if_any(self.store.manifest(shard.name)) if self._source.media_fields else []
        )
        known = {
            (ref.path, ref.stamp): ref
            for sample in before
            for ref in sample.images.values()
            if ref.digest
        }
        lacking = [
            (sample, field, ref)
            for sample in samples
            if sample.status == "kept" or erased_mark(sample)
            for field, ref in sample.images.items()
            if ref.path and not (ref.digest or ref.problem or ref.address)
        ]
        new = list(dict.fromkeys(ref for *_, ref in lacking if (ref.path, ref.stamp) not in known))
        with closing(in_chunks(lambda some: [*map(hashed, some)], new, shard.threads)) as results:
            for ref in results:
                known[ref.path, ref.stamp] = ref
                stats.done += 1
                stats.progress(stats.done, len(new))
        for sample, field, ref in lacking:
            sample.images[field] = known[ref.path, ref.stamp]

    def hashed(self, ref: ImageRef, spool: Spool | None = None) -> ImageRef:
        """Return the reference with its digest. `spool` keeps the bytes for the later stages."""
        try:
            if is_a_large_file(ref):
                return msgspec.structs.replace(ref, digest=self._images.reader.digest(ref))
            digest = digest_bytes(data := self._images.reader.read(ref))
            if spool is not None:
                spool.put(digest, data)
            return msgspec.structs.replace(ref, digest=digest)
        except FileNotFoundError:
            return msgspec.structs.replace(ref, problem=f"image_missing: {ref.path}")
        except OSError as error:
            if error.errno not in PERMANENT_ERRNOS:
                raise
            return msgspec.structs.replace(ref, problem=f"image_unreadable: {error.strerror}")

    def forget_stamps(self, shard: str) -> None:
        """Make the next build hash every file. The digests stay, for following renames."""
        samples, header = read_samples(self.store.manifest(shard), ManifestFacts)
        for sample in samples:
            sample.images = {
                f: msgspec.structs.replace(r, stamp=r.original) for f, r in sample.images.items()
            }
        stale = Header("", header.version, header.facts)
        self.store.write_table(self.store.manifest(shard), samples_table(samples), stale)

    def metadata(self, partition: str) -> dict[str, Any]:
        path = self.store.manifest(partition)
        return {
            "samples": tables.facts_of(path, ManifestFacts).samples,
            "bytes": path.size(),
            "path": path,
        }


def content_version(samples: Sequence[Sample]) -> str:
    """Return a digest of the samples' content.

    The order of the fields counts, because the first field has a special meaning.
    """
    orders = (fields for sample in samples[:1] for fields in (sample.texts, sample.images))
    return digest_of([sample.content() for sample in samples], *unsorted_orders(*orders))
