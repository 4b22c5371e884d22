"""raw_manifest: the scan's listing, with a digest for every image."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import msgspec

from embedding_assets.compute.threads import in_order
from embedding_assets.core.digests import digest_of
from embedding_assets.core.sample import ImageRef, Sample
from embedding_assets.sources.listing import LASTING
from embedding_assets.stages.base import BuildStats, Stage, header_of, version_of
from embedding_assets.store import tables
from embedding_assets.store.samples import read_samples, samples_if_any, samples_table
from embedding_assets.store.tables import Header


class ManifestStage(Stage):
    formats = ("parquet",)
    description = (
        "One row for each sample of the shard: its key, texts, image locations, source row, and "
        "a digest of each image. Only files whose size or times changed are read."
    )

    def settings(self) -> object:
        return self.spec.source.settings("path", "image_root")

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str | None:
        listing = tables.read_header(self.store.listing(partition))
        return listing.version if listing else None

    def version(self, partition: str, inputs: str) -> str | None:
        return version_of(self.store.manifest(partition), inputs)

    def build(self, partition: str, inputs: str, work: BuildStats) -> None:
        samples, listing = read_samples(self.store.listing(partition))
        with work.clock.timing("read"):
            self.add_digests(partition, samples, work, self.hashed)
        header = Header(listing.version, content_version(samples), {"samples": len(samples)})
        with work.clock.timing("write"):
            self.store.write_table(self.store.manifest(partition), samples_table(samples), header)

    def add_digests(
        self,
        shard: str,
        samples: list[Sample],
        work: BuildStats,
        hashed: Callable[[ImageRef], ImageRef],
    ) -> None:
        """Give each image a digest: the last manifest's, unless its stamp has changed."""
        before = samples_if_any(self.store.manifest(shard)) if self.spec.source.image_fields else []
        known = {
            (ref.path, ref.stamp): ref
            for sample in before
            for ref in sample.images.values()
            if ref.digest
        }
        wanting = [
            (sample, field, ref)
            for sample in samples
            if sample.status == "kept"
            for field, ref in sample.images.items()
            if not ref.digest and not ref.problem
        ]
        new = list(dict.fromkeys(ref for *_, ref in wanting if (ref.path, ref.stamp) not in known))
        with closing(in_order(hashed, new, self.workspace.compute.threads)) as results:
            for ref in results:
                known[ref.path, ref.stamp] = ref
                work.done += 1
                work.progress(work.done, len(new))
        for sample, field, ref in wanting:
            sample.images[field] = known[ref.path, ref.stamp]

    def hashed(self, ref: ImageRef) -> ImageRef:
        try:
            return msgspec.structs.replace(ref, digest=self.workspace.images.digest(ref))
        except FileNotFoundError:
            return msgspec.structs.replace(ref, problem=f"image_missing: {ref.path}")
        except OSError as error:
            if error.errno not in LASTING:
                raise
            return msgspec.structs.replace(ref, problem=f"image_unreadable: {error.strerror}")

    def distrust(self, shard: str) -> None:
        """Make the next build hash every file. The digests stay, for following renames."""
        samples, header = read_samples(self.store.manifest(shard))
        for sample in samples:
            sample.images = {
                f: msgspec.structs.replace(r, stamp="") for f, r in sample.images.items()
            }
        stale = Header("", header.version, header.facts)
        self.store.write_table(self.store.manifest(shard), samples_table(samples), stale)

    def facts(self, partition: str) -> dict[str, Any]:
        path = self.store.manifest(partition)
        return {**header_of(path).facts, "bytes": path.size(), "path": path}


def content_version(samples: Sequence[Sample]) -> str:
    return digest_of([sample.content() for sample in samples])
