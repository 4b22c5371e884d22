"""Decodes a video once for several encoders, and joins each model's outputs into an item."""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from PIL import ImageOps

from embedding_assets.core.errors import SampleError
from embedding_assets.core.sample import MICROSECONDS, Array, Arrays, Span
from embedding_assets.images.decode import Picture
from embedding_assets.images.preparation import Preparation
from embedding_assets.video.base import Video
from embedding_assets.video.frames import Frames

_INPUTS_AT_ONCE = 16


class ModelInput(NamedTuple):
    """One input for a model. An item has one for each distinct frame, or one for all frames."""

    number: int
    total: int
    inputs: Arrays
    chosen: Arrays
    """The item's `times` in seconds and its `frame_numbers`. Only the first part has them."""


@dataclass(frozen=True)
class Sampling:
    """Describes which frames one encoder takes from a video, and how outputs become stored
    arrays."""

    frames: Frames
    prepare: Preparation
    """The preprocessing that is applied to each frame."""
    finish: Callable[[Arrays], Arrays] = dict
    """Makes the stored arrays from the model's outputs, `times` and `frame_numbers`."""
    is_stacked: bool = False
    """Whether the model takes all frames as one input. Otherwise it takes each as an image."""
    time_stride: int = 1
    """The model takes `n * time_stride + 1` frames. Any further frames are left out."""

    def result(self, outputs: Sequence[Arrays], chosen: Arrays) -> Arrays:
        """Return an item's arrays, from the model's outputs for its parts."""
        if self.is_stacked:
            return self.finish(outputs[0] | chosen)
        parts = np.unique(chosen["frame_numbers"], return_inverse=True)[1].tolist()
        by_frame = {name: np.stack([outputs[n][name] for n in parts]) for name in outputs[0]}
        return self.finish(by_frame | chosen)

    def encode(
        self,
        video: Video,
        span: Span | None,
        model: Callable[[list[Arrays]], list[Arrays]],
        digest: str,
    ) -> Arrays:
        """Return the arrays of one video or clip. `model` gets a few inputs at a time."""
        outputs, chosen = list[Arrays](), Arrays()
        with closing(model_inputs(video, [Wanted(self, digest, span)])) as parts:
            while some := [part for _, part in islice(parts, _INPUTS_AT_ONCE)]:
                inputs = []
                for part in some:
                    if isinstance(part, SampleError):
                        raise part
                    chosen |= part.chosen
                    inputs.append(part.inputs)
                outputs += model(inputs)
        return self.result(outputs, chosen)


class Wanted(NamedTuple):
    """A request for one encoder's item: a whole video, or one span of it."""

    sampling: Sampling
    digest: str
    span: Span | None


class _Item:
    """Collects the frames of one wanted item as they are decoded."""

    def __init__(self, wanted: Wanted, video: Video) -> None:
        sampling = self._sampling = wanted.sampling
        numbers = sampling.frames.choose(video.timeline, wanted.span)
        numbers = numbers[: len(numbers) - (len(numbers) - 1) % sampling.time_stride]
        times = video.timeline.times[numbers] / MICROSECONDS
        self._digest = wanted.digest
        self._chosen: Arrays = {"times": times, "frame_numbers": numbers.astype(np.uint32)}
        self.distinct, self._places = np.unique(numbers, return_inverse=True)
        self._taken, self._size = 0, (0, 0)
        self._stack: Array | None = None
        self.has_failed = False

    def take(self, picture: Picture) -> ModelInput | None:
        """Add a frame. Return the next model input, or None if that input needs more frames."""
        sampling, number = self._sampling, self._taken
        arrays = sampling.prepare(self._fitted(sampling.frames.cropped(picture)), self._digest)
        self._taken += 1
        if not sampling.is_stacked:
            return ModelInput(number, len(self.distinct), arrays, {} if number else self._chosen)
        if self._stack is None:
            self._stack = np.empty((len(self._places), *arrays["pixels"].shape), np.uint8)
        self._stack[self._places == number] = arrays["pixels"]
        if self._taken < len(self.distinct):
            return None
        stack, self._stack = self._stack, None
        return ModelInput(0, 1, arrays | {"pixels": stack}, self._chosen)

    def _fitted(self, picture: Picture) -> Picture:
        """Fit a frame to the size of the item's first frame, if needed. A video may change size
        midway, and an item's arrays need one shape."""
        self._size = self._size if self._taken else (picture.width, picture.height)
        has_one_size = not self._sampling.prepare.batch_order(4, 3, 1)
        if has_one_size or self._size == (picture.width, picture.height):
            return picture
        return Picture.of_pixels(ImageOps.fit(picture.pixels("apply", "white"), self._size))


def model_inputs(
    video: Video, wanted: Sequence[Wanted]
) -> Generator[tuple[int, ModelInput | SampleError], None, None]:
    """Decode the video once, and yield each part with the position of its item in `wanted`.

    An item that cannot use the frames gets an error. A damaged video raises one.
    """
    items, users = [_Item(entry, video) for entry in wanted], defaultdict[int, list[int]](list)
    for position, item in enumerate(items):
        for number in item.distinct.tolist():
            users[number].append(position)
    with closing(video.frames(numbers := np.array(sorted(users)))) as frames:
        for number, picture in zip(numbers.tolist(), frames, strict=True):
            for position in (p for p in users[number] if not items[p].has_failed):
                try:
                    part: ModelInput | SampleError | None = items[position].take(picture)
                except SampleError as error:
                    part, items[position].has_failed = error, True
                if part is not None:
                    yield position, part
