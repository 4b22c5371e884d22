"""Stores the vectors of reference images (excluded ones or examples), and finds near copies."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from embedding_assets.core.references import ColumnName
from embedding_assets.core.sample import Array, Arrays
from embedding_assets.core.threads import in_chunks
from embedding_assets.filters.base import unit_length
from embedding_assets.images.preparation import Original, chunk_size
from embedding_assets.images.transform import resize_info
from embedding_assets.media import MEDIA
from embedding_assets.serving.models import Models
from embedding_assets.stages.base import BuildStats
from embedding_assets.stages.encoding import Sink, encode_into
from embedding_assets.stages.shard import Shard
from embedding_assets.stages.video_feed import VideoFeed, VideoItem
from embedding_assets.store.column_update import ColumnUpdate
from embedding_assets.store.columns import Column, ColumnReader, Item
from embedding_assets.store.fields import ItemRequest
from embedding_assets.store.reader import DatasetReader
from embedding_assets.store.reuse import Reuse
from embedding_assets.store.reuse_index import ReuseIndex
from embedding_assets.store.store import shard_name
from embedding_assets.video import open_video
from embedding_assets.video.base import Video

SHARD = shard_name(0)
"""The only shard of a column of reference vectors."""

_BLOCK = 4096

Read = Callable[[str], bytes | None]
"""Returns an image's bytes by its digest, or None if the bytes are not available."""


class NearCopy(NamedTuple):
    """Says which excluded image a stored item is near, and how near."""

    reference: str
    """The digest of the excluded image."""
    cosine: float
    fingerprint: str
    """The fingerprint of the stored column in which the two were compared."""


class References:
    """The unit vectors of reference images, with an exact search for items that are near them."""

    def __init__(self, fingerprint: str, digests: list[str], vectors: Array) -> None:
        self.fingerprint, self.digests, self.vectors = fingerprint, digests, vectors

    def near(
        self, reader: ColumnReader, items: Iterable[Item], threshold: float
    ) -> dict[str, NearCopy]:
        """Return the items whose cosine with a reference is above the threshold, by item digest."""
        distinct = {item.digest: item for item in items} if self.digests else {}
        if not distinct:
            return {}
        vectors = _unit_vectors(reader, list(distinct.values()))
        nearest, best = np.zeros(len(vectors), int), np.full(len(vectors), -np.inf)
        for start in range(0, len(self.vectors), _BLOCK):
            cosines = vectors @ self.vectors[start : start + _BLOCK].T
            top = cosines.max(axis=1)
            nearest = np.where(top > best, start + cosines.argmax(axis=1), nearest)
            best = np.maximum(top, best)
        # Summed row by row, so that a cosine does not depend on the rest of the shard.
        exact = (vectors.astype(np.float64) * self.vectors[nearest]).sum(axis=1).clip(max=1)
        return {
            digest: NearCopy(self.digests[row], cosine, self.fingerprint)
            for digest, row, cosine in zip(distinct, nearest.tolist(), exact.tolist(), strict=True)
            if cosine > threshold
        }


def _unit_vectors(reader: ColumnReader, items: Sequence[Item]) -> Array:
    return np.array([unit_length(reader.read(item)["embedding"]) for item in items], np.float32)


class ReferenceVectors:
    """Computes and stores the vectors of reference images.

    The vectors have a column of their own, which outlives the samples and their erased arrays.
    """

    def __init__(
        self, dataset: DatasetReader, models: Models, index: ReuseIndex, threads: int
    ) -> None:
        self._dataset, self._store, self._models = dataset, dataset.store, models
        self._index, self._threads = index, threads

    def _reuse(self, name: ColumnName) -> Reuse:
        return Reuse(self._store, self._index, self.column(name).fingerprint)

    def column(self, name: ColumnName) -> Column:
        return Column(self._store.exclusions / "vectors", self._models.fingerprint(name.encoder))

    def open(self, name: ColumnName) -> ColumnReader:
        column = self.column(name)
        return ColumnReader(column, column.receipt(SHARD), missing_ok=True)

    def load(self, name: ColumnName, digests: Iterable[str]) -> References:
        """Return the stored vectors for the digests. A digest that has no vector is left out."""
        with closing(self.open(name)) as reader:
            items = [item for item in reader.with_digests(list(digests)) if item.segment]
            vectors = _unit_vectors(reader, items)
        return References(reader.column.fingerprint, [item.digest for item in items], vectors)

    def _begin(self, name: ColumnName, digests: Iterable[str]) -> ColumnUpdate:
        """Start an update for the digests. A vector that is no longer asked for stays until
        `gc`."""
        with closing(self.open(name)) as reader:
            wanted = dict.fromkeys(reader.items, False) | dict.fromkeys(digests, True)
        requests = [ItemRequest(digest, 0, digest, not wanted[digest]) for digest in sorted(wanted)]
        return ColumnUpdate(self._store, reader.column, SHARD, requests)

    def count_lacking(self, name: ColumnName, digests: Iterable[str]) -> int:
        """Return how many of the digests have no vector anywhere in the store."""
        update = self._begin(name, digests)
        self._reuse(name).supply(update, None)
        return len(update.missing)

    def update(
        self, name: ColumnName, digests: Iterable[str], read: Read, stats: BuildStats | None
    ) -> None:
        """Copy the vectors that the store holds. With `stats`, compute the others."""
        with self._begin(name, digests) as update:
            if not update.missing:
                return
            with update.kept_if_interrupted():
                self._reuse(name).supply(update, update.checkpoint)
                if stats is not None:
                    self._compute(name, update, read, stats)
                    self._models.servers.unload(name.encoder)
            update.commit("")

    def _compute(
        self, name: ColumnName, update: ColumnUpdate, read: Read, stats: BuildStats
    ) -> None:
        lacking = list(filter(update.lacks, update.missing))
        if not any(map(read, lacking)):
            return
        models, preparation = self._models, self._models.preparation(name)
        assert preparation is not None
        media, limits = MEDIA[models.spec.columns[name].modality], models.spec.limits
        update.info.update(resize_info(preparation))

        def made(digests: Sequence[str]) -> list[tuple[ItemRequest, Arrays | str]]:
            originals = [Original(data, d, [preparation]) for d in digests if (data := read(d))]
            return [(update.missing[o.digest], next(media.prepare(o, limits))) for o in originals]

        def opened(digest: str) -> Video:
            return open_video(read(digest) or b"", limits)

        shard, sink = Shard(SHARD, self._dataset), cast(Sink, update)
        if sampling := models.sampling(name):
            items = [
                VideoItem("", sampling, update.missing[d], None, d, partial(opened, d))
                for d in filter(read, lacking)
            ]
            sink = feed = VideoFeed(update, sampling, shard.pixels, stats.clock)
            inputs = feed.inputs(items, self._threads)
        else:
            inputs = in_chunks(made, lacking, self._threads, chunk_size(preparation))
        encode_into(sink, models, name.encoder, inputs, len(lacking), shard, stats)
