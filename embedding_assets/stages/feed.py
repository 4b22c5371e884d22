"""The items that one column and shard lack, read and put in an order that batches well."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from embedding_assets.compute.batching import Prepared
from embedding_assets.compute.clock import Clock
from embedding_assets.compute.threads import in_order
from embedding_assets.core.errors import SampleError
from embedding_assets.core.sample import Arrays
from embedding_assets.images.decode import Picture
from embedding_assets.images.preparation import Preparation
from embedding_assets.store.column_update import ColumnUpdate
from embedding_assets.store.columns import Column
from embedding_assets.store.fields import Field, ItemRequest
from embedding_assets.store.reader import ShardReader

if TYPE_CHECKING:
    from embedding_assets.compute.inference import Model

_TEXTS_SORTED_AT_ONCE = 2048

Inputs = Generator[tuple[str, Prepared], None, None]
"""What the model is fed: each input under its digest."""


@dataclass
class Feed:
    shard: ShardReader
    field: Field
    update: ColumnUpdate
    model: "Model"
    clock: Clock

    def texts(self) -> Inputs:
        requests = list(self.update.missing.values())
        for start in range(0, len(requests), _TEXTS_SORTED_AT_ONCE):
            window = requests[start : start + _TEXTS_SORTED_AT_ONCE]
            with self.clock.timing("read"):
                texts = [self.shard.value(key, self.field, number) for key, number, *_ in window]
            with self.clock.timing("decode"):
                prepared = zip((r.digest for r in window), self.model.prepare(texts), strict=True)
            yield from sorted(prepared, key=lambda entry: -entry[1].tokens)

    def images(
        self, preparation: Preparation, cached: Column | None, max_pixels: int, threads: int
    ) -> Inputs:
        shard, cache = self.shard, cached and self.shard.reader(cached)

        def order(request: ItemRequest) -> tuple[object, ...]:
            header = shard.image_header(request.key, self.field.name)
            ref = shard.samples[request.key].images[self.field.name]
            return preparation.batch_order(*header[:3]), ref.path, ref.offset

        def pixels(request: ItemRequest) -> Arrays | str:
            """The model's input, or the reason why there is none."""
            with self.clock.timing("read"):
                if cache and (item := cache.items[request.key][0]).state != "skipped":
                    return cache.read(item) if item.state == "done" else item.detail
                data = shard.value(request.key, self.field)
            with self.clock.timing("decode"):
                try:
                    return preparation(Picture(data, max_pixels), request.digest)
                except SampleError as error:
                    return str(error)

        requests = sorted(self.update.missing.values(), key=order)
        with closing(in_order(pixels, requests, threads)) as results:
            for request, result in zip(requests, results, strict=True):
                if isinstance(result, str):
                    self.update.fail(request.digest, result)
                else:
                    yield request.digest, self.model.prepare([result])[0]
