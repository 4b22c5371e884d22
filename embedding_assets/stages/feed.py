"""The items that one column and shard lack, read and put in an order that batches well."""

from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from embedding_assets.compute.batching import Prepared
from embedding_assets.compute.clock import Clock
from embedding_assets.compute.threads import in_chunks
from embedding_assets.core.errors import SampleError
from embedding_assets.core.sample import Arrays
from embedding_assets.images.preparation import Original, Preparation
from embedding_assets.images.transform import Transform
from embedding_assets.stages.pixel_spool import PixelSpool
from embedding_assets.stages.pixels import Pixels, chunk_size, resize_info
from embedding_assets.store.column_update import ColumnUpdate
from embedding_assets.store.columns import Column
from embedding_assets.store.fields import Field, ItemRequest, PromptedImage
from embedding_assets.store.reader import ShardReader

if TYPE_CHECKING:
    from embedding_assets.compute.inference import Inference

_TEXTS_SORTED_AT_ONCE = 2048
_GPU_CHUNK = 64

Inputs = Generator[tuple[str, Prepared], None, None]
"""What the model is fed: each input under its digest."""


@dataclass
class Feed:
    shard: ShardReader
    field: Field
    update: ColumnUpdate
    requests: list[ItemRequest]
    inference: "Inference"
    clock: Clock

    def texts(self) -> Inputs:
        for start in range(0, len(self.requests), _TEXTS_SORTED_AT_ONCE):
            window = self.requests[start : start + _TEXTS_SORTED_AT_ONCE]
            with self.clock.timing("read"):
                texts = [self.shard.value(key, self.field, number) for key, number, *_ in window]
            with self.clock.timing("decode"):
                prepared = zip(
                    (r.digest for r in window), self.inference.prepare(texts), strict=True
                )
            yield from sorted(prepared, key=lambda entry: -entry[1].tokens)

    def images(
        self, pixels: Pixels, preparation: Preparation, cached: Column | None, needs: "LaterNeeds"
    ) -> Inputs:
        cache = cached and self.shard.reader(cached)
        kind, exact = PixelSpool.kind(preparation), not resize_info(preparation)

        gpu = None if cache else pixels.gpu_decoder(preparation, self.inference.model.device)
        self.update.info.update(resize_info(preparation), **{"decoder": "nvjpeg"} if gpu else {})

        def ready(request: ItemRequest) -> Arrays | str | None:
            """The model's input or the reason why there is none, if that needs no decoding."""
            if cache and (item := cache.items[request.key][0]).state != "skipped":
                if item.state == "failed":
                    return item.detail
                if not (exact and "resize" in cache.info(item)):
                    return cache.read(item)
            return needs.spool.get(kind, request.digest) if needs.spool else None

        def made(requests: Sequence[ItemRequest]) -> list[Prepared | Arrays | str]:
            with self.clock.timing("read"):
                found = {request.digest: ready(request) for request in requests}
                lacking = [r for r in requests if found[r.digest] is None]
                later = [needs.wanted(request.digest) for request in lacking]
                originals = [
                    Original(
                        self.shard.value(key, self.field),
                        digest,
                        [preparation, *(made for k, made in others.items() if k != kind)],
                    )
                    for (key, _, digest, _), others in zip(lacking, later, strict=True)
                ]
            with self.clock.timing("decode"):
                results = pixels.prepare(originals, gpu)
            for request, others, (own, *rest) in zip(lacking, later, results, strict=True):
                found[request.digest] = own
                kinds = [kind, *(other for other in others if other != kind)]
                for other, arrays in zip(kinds, (own, *rest), strict=False):
                    if needs.spool and other in others and not isinstance(arrays, str):
                        needs.spool.put(other, request.digest, arrays)
            arrays_or_reasons = cast(list[Arrays | str], list(found.values()))
            return list(map(self._with_prompt, requests, arrays_or_reasons))

        requests = self._in_batch_order(preparation)
        size = _GPU_CHUNK if gpu else chunk_size(preparation)
        with closing(in_chunks(made, requests, pixels.threads, size)) as results:
            for request, result in zip(requests, results, strict=True):
                if isinstance(result, str):
                    self.update.fail(request.digest, result)
                elif isinstance(result, Prepared):
                    yield request.digest, result
                else:
                    yield request.digest, self.inference.model.prepare([result])[0]

    def _with_prompt(self, request: ItemRequest, image: Arrays | str) -> Prepared | Arrays | str:
        """A captioner's processor does the resizing, so it runs on the threads that decode."""
        if isinstance(image, str) or not isinstance(self.field, PromptedImage):
            return image
        prompt = self.field.prompt_for(self.shard.samples[request.key])
        try:
            with self.clock.timing("decode"):
                return self.inference.model.prepare([(image, prompt)])[0]
        except SampleError as error:
            return str(error)

    def _in_batch_order(self, preparation: Preparation) -> list[ItemRequest]:
        """Images that come out at one size together, and otherwise as they lie on the disk."""
        shard, name = self.shard, self.field.name
        one_size = isinstance(preparation, Transform) and not preparation.batch_order(1, 1, 1)

        def order(request: ItemRequest) -> tuple[object, ...]:
            ref = shard.samples[request.key].images[name]
            if one_size:
                return ref.path, ref.offset
            header = shard.image_header(request.key, name)
            return preparation.batch_order(*header[:3]), ref.path, ref.offset

        return sorted(self.requests, key=order)


class LaterNeeds:
    """What the encoders that come next will need of one field's images."""

    def __init__(self, spool: PixelSpool | None) -> None:
        self.spool = spool
        self._needs: list[tuple[object, Preparation, Collection[str]]] = []

    def add(self, preparation: Preparation, digests: Collection[str]) -> None:
        self._needs.append((PixelSpool.kind(preparation), preparation, digests))

    def wanted(self, digest: str) -> dict[object, Preparation]:
        if self.spool is None or self.spool.is_full:
            return {}
        return {kind: made for kind, made, digests in self._needs if digest in digests}
