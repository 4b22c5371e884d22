"""Sends inputs to the model servers, and writes the results to a stored column."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, Protocol

from embedding_assets.compute.failures import MOST_FAILURES, Failure, encoder_at_fault
from embedding_assets.core.sample import Arrays
from embedding_assets.images.plain_jpeg import PlainJpeg
from embedding_assets.serving.models import Models, Request
from embedding_assets.stages.base import BuildStats
from embedding_assets.stages.shard import Shard
from embedding_assets.store.fields import ItemRequest

_TEXTS_PER_REQUEST = 2048
"""Requests are large because a server sorts each request's texts by length."""
_FEWEST_IMAGES_PER_REQUEST = 16
_MOST_BYTES_PER_REQUEST = 128 << 20
LATER_PART = "/"
"""Separates the digest from the part's number, in the names of an item's inputs after the first."""

Inputs = Generator[tuple[ItemRequest, Any], None, None]
"""Yields each item with its model input. An image that failed is replaced by the reason, as
text."""


class Sink(Protocol):
    """Receives a model's results, by item digest. It is usually a `ColumnUpdate`."""

    info: dict[str, Any]

    def extend(
        self, digests: list[str], items: Sequence[Arrays], remarks: list[str], info: dict[str, Any]
    ) -> None: ...

    def fail(self, digest: str, reason: str) -> None: ...

    def checkpoint(self) -> None: ...


def while_waiting(update: Sink, stats: BuildStats) -> None:
    stats.check()
    update.checkpoint()


def encode_into(
    update: Sink,
    models: Models,
    encoder: str,
    inputs: Inputs,
    count: int,
    shard: Shard,
    stats: BuildStats,
) -> None:
    """Encode `count` inputs, and give `update` their arrays or the reasons why they failed."""
    with stats.clock.timing("load"):
        loaded, done = models.load(encoder, stats.check), 0
    if models.spec.models[encoder].modality == "text":
        size = max(_TEXTS_PER_REQUEST, loaded.full_batch)
        requests = iter(lambda: list(islice(inputs, size)), [])
    else:
        size = loaded.full_batch * math.ceil(_FEWEST_IMAGES_PER_REQUEST / loaded.full_batch)
        requests = _image_requests(inputs, size, update)
    # Even if most shards are at another stage, the rest can then fill every server's queue.
    devices = len(loaded.devices)
    at_once = max(2, min(2 * devices + 1, math.ceil(6 * devices / shard.neighbours)))
    meanwhile = partial(while_waiting, update, stats)
    raised: dict[ItemRequest, Failure] = {}
    with (
        closing(inputs),
        closing(models.encode(encoder, requests, at_once, shard.began, meanwhile)) as answers,
    ):
        for items, batch, server, info in answers:
            stats.servers.add(server)
            for activity, seconds in batch.seconds.items():
                stats.clock.add(activity, seconds)
            for failure in batch.failures:
                if failure.place:
                    raised[items[failure.position]] = failure
                else:
                    update.fail(items[failure.position].digest, str(failure.reason))
            if len(raised) > MOST_FAILURES:
                first, keys = next(iter(raised.values())), [item.key for item in raised]
                raise encoder_at_fault(info["model"], f"over {MOST_FAILURES} inputs", first, keys)
            if batch.decoder == "nvjpeg":
                info = info | {"decoder": batch.decoder}
            elif batch.decoder:
                stats.warn(
                    "nvJPEG refused some images, so the CPU decodes them. Check torchvision."
                )
            with stats.clock.timing("write"):
                digests = [items[position].digest for position in batch.positions]
                update.extend(digests, batch.items, batch.remarks, info | update.info)
            update.checkpoint()
            # Of an item that has several inputs, such as a video's frames, the first one counts.
            ended = (*batch.positions, *(failure.position for failure in batch.failures))
            done += sum(LATER_PART not in items[position].digest for position in ended)
            stats.progress(done, count)
    for item, failure in raised.items():  # Only now is it clear that the model is not at fault.
        update.fail(item.digest, str(failure.reason))
    for warning in models.servers.warnings(encoder) if devices > 1 else ():
        stats.warn(warning)


def _image_requests(inputs: Inputs, most: int, update: Sink) -> Iterator[Request]:
    request: Request = []
    size = 0
    for item, image in inputs:
        if isinstance(image, str):
            update.fail(item.digest, image)
            continue
        request.append((item, image))
        size += _size_of(image)
        if len(request) == most or size >= _MOST_BYTES_PER_REQUEST:
            yield request
            request, size = [], 0
    if request:
        yield request


def _size_of(image: Any) -> int:
    """Return an input's size in bytes. A JPEG counts ten times, which is about its decoded size."""
    if isinstance(image, PlainJpeg):
        return 10 * len(image.original.data)
    return sum(array.nbytes for array in (image[0] if isinstance(image, tuple) else image).values())
