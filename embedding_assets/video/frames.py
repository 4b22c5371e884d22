"""The `frames` option, which chooses the frames of a video that an encoder gets."""

import math
from typing import ClassVar, Self

import numpy as np
from PIL import Image
from pydantic import PositiveFloat, PositiveInt, model_validator

from embedding_assets.core.options import Options, invalid
from embedding_assets.core.sample import MICROSECONDS, Array, Span
from embedding_assets.images.decode import Picture
from embedding_assets.video.base import TOLERANCE, Timeline


class Frames(Options):
    """Says which frames of a video or a clip are used. Set one of `count`, `fps` and `every`."""

    code_version: ClassVar[int] = 1
    """Raised by hand when a change to the code changes the frames or their pixels."""

    count: PositiveInt | None = None
    """Divide the video into this many equal stretches, and take the frame in the middle of each.
    A video with fewer frames gives some of them more than once."""
    fps: PositiveFloat | None = None
    """Take this many frames a second. A video with a lower rate gives each of its frames once."""
    every: PositiveInt | None = None
    """Take the first frame, and then one in this many."""
    max: PositiveInt | None = None
    """With `fps` or `every`, stop after this many frames."""
    crop_to: tuple[PositiveInt, PositiveInt] | None = None
    """Crop each frame at its centre to the shape of this [width, height], and resize it to that
    size, as MuseV does. The encoder's own transform follows."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_a_bare_number(cls, data: object) -> object:
        if isinstance(data, int | float):
            raise invalid(f"write `{{count: {data}}}` or `{{fps: {data}}}`.")
        return data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(rule is not None for rule in (self.count, self.fps, self.every)) != 1:
            raise invalid("set one of `count`, `fps` and `every`, as in `{count: 8}`.")
        if self.count and self.max:
            raise invalid("applies only with `fps` or `every`.", "max")
        return self

    def choose(self, timeline: Timeline, span: Span | None) -> Array:
        """Return the numbers of the chosen frames of a span, or of the whole video, in order."""
        frames, (start, end) = timeline.shown_in(span), span or (0, timeline.duration)
        if self.count:
            middles = start + (np.arange(self.count) + 0.5) * (end - start) / self.count
            return timeline.shown_at(middles).clip(frames[0], frames[-1])
        numbers = np.arange(frames.start, frames.stop, self.every or 1)
        if self.fps:  # The first frame of each tick of the new rate.
            ticks = (timeline.times[numbers] - start + TOLERANCE) * self.fps // MICROSECONDS
            numbers = numbers[np.unique(ticks, return_index=True)[1]]
        return numbers[: self.max]

    def cropped(self, picture: Picture) -> Picture:
        """Apply `crop_to`. As in MuseV, the box never holds the frame's last row and column."""
        if self.crop_to is None:
            return picture
        image, (width, height) = picture.pixels("apply", "white"), self.crop_to
        sides = max(0, (image.width - image.height * width / height) / 2)
        ends = max(0, (image.height - image.width * height / width) / 2)
        left, top = min(math.ceil(sides), image.width - 1), min(math.ceil(ends), image.height - 1)
        right = max(left + 1, min(math.ceil(image.width - sides), image.width - 1))
        bottom = max(top + 1, min(math.ceil(image.height - ends), image.height - 1))
        box = image.crop((left, top, right, bottom))
        return Picture.of_pixels(box.resize(self.crop_to, Image.Resampling.BICUBIC))
