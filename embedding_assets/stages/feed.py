"""Turns the images that a column lacks into a model's inputs, in an order that batches well."""

import pickle
from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from embedding_assets.compute.clock import Clock
from embedding_assets.core.options import Limits
from embedding_assets.core.sample import Arrays, item_name
from embedding_assets.core.threads import in_chunks
from embedding_assets.images.plain_jpeg import PlainJpeg
from embedding_assets.images.preparation import Original, Preparation, chunk_size
from embedding_assets.images.transform import Transform, resize_info
from embedding_assets.media import MEDIA
from embedding_assets.stages.encoding import Inputs
from embedding_assets.stages.shard import Shard
from embedding_assets.store.columns import ColumnReader
from embedding_assets.store.fields import Field, ItemRequest
from embedding_assets.store.reader import ShardReader


def _kind(preparation: Preparation) -> object:
    """Return a key that is equal for preparations that give exactly the same pixels."""
    return type(preparation), preparation.fingerprint


@dataclass
class MediaFeed:
    """Gives one field's pixels: from the pixel cache, from an earlier encoder, or by decoding."""

    shard: Shard
    reader: ShardReader
    field: Field
    preparation: Preparation
    cache: ColumnReader | None
    limits: Limits
    clock: Clock
    gpu_decodes: bool
    later: list[tuple[Preparation, Collection[str]]]
    """The preparations of the encoders that come next, each with the digests that it lacks."""

    def inputs(self, requests: list[ItemRequest]) -> Inputs:
        ordered, size = self._in_batch_order(requests), chunk_size(self.preparation)
        images: Generator[Any, None, None] = in_chunks(
            self._made, ordered, self.shard.threads, size
        )
        with closing(images):
            yield from zip(ordered, images, strict=True)

    def _made(self, requests: Sequence[ItemRequest]) -> list[object]:
        with self.clock.timing("read"):
            found = [self._ready(request) or self._original(request) for request in requests]
        with self.clock.timing("decode"):
            return [self._decoded(i) if isinstance(i, Original) else i for i in found]

    def _ready(self, request: ItemRequest) -> Arrays | str | None:
        """Return the cached pixels or the cached failure, or None if the image must be decoded."""
        if (cache := self.cache) and (
            item := cache.items[request.key][request.number]
        ).state != "skipped":
            if item.state == "failed":
                return item.detail
            if resize_info(self.preparation) or "resize" not in cache.info(item):
                return cache.read(item)
        spooled = self.shard.pixels.get((_kind(self.preparation), request.digest))
        return pickle.loads(spooled) if spooled else None

    def _wanted_later(self, digest: str) -> dict[object, Preparation]:
        later = () if self.shard.pixels.is_full else self.later
        return {_kind(made): made for made, digests in later if digest in digests}

    def _original(self, request: ItemRequest) -> Original:
        wanted = {_kind(self.preparation): self.preparation} | self._wanted_later(request.digest)
        return Original(
            self.reader.value(request.key, self.field, request.number),
            request.digest,
            [*wanted.values()],
        )

    def _decoded(self, original: Original) -> Arrays | PlainJpeg | str:
        if self.gpu_decodes and (jpeg := PlainJpeg.of(original, self.limits.max_image_pixels)):
            return jpeg
        results = list(MEDIA[self.field.modality].prepare(original, self.limits))
        wanted = self._wanted_later(original.digest)
        for made, arrays in zip(original.preparations, results, strict=False):
            if _kind(made) in wanted and not isinstance(arrays, str):
                self.shard.pixels.put((_kind(made), original.digest), pickle.dumps(arrays, 5))
        return results[0]

    def _in_batch_order(self, requests: list[ItemRequest]) -> list[ItemRequest]:
        """Sort the requests by the size that their images come out at, then by place on the
        disk."""
        reader, preparation = self.reader, self.preparation
        one_size = isinstance(preparation, Transform) and not preparation.batch_order(1, 1, 1)

        def order(request: ItemRequest) -> tuple[object, ...]:
            name = item_name(self.field.name, request.number)
            ref = reader.samples[request.key].images[name]
            if one_size:
                return ref.path, ref.offset
            header = reader.image_header(request.key, name)
            return preparation.batch_order(*header[:3]), ref.path, ref.offset

        return sorted(requests, key=order)
