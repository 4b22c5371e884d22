"""The `clips:` section of a pipeline file, which cuts videos into the items of a new field."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from embedding_assets.core.options import OneOrMore, Options, invalid
from embedding_assets.core.sample import MICROSECONDS, Span
from embedding_assets.video.base import TOLERANCE, Timeline, Video
from embedding_assets.video.frames import Frames
from embedding_assets.video.scenes import scene_starts


class Windows(Options):
    """Cuts clips with a fixed number of frames, as video trainers do."""

    frames: OneOrMore[PositiveInt]
    """The number of frames in a clip. Each number of a list gives clips of its own. A video with
    fewer frames gives none, but a still image always gives one clip."""
    fps: PositiveFloat = 16
    """The rate at which the frames are counted. Encoders of these clips must use the same."""
    take: Literal["head", "chunk", "slide", "uniform"] = "head"
    """`head` takes the first clip, and `chunk` takes one after another. `slide` starts one every
    `stride` frames, and `uniform` spreads `count` clips evenly over the video."""
    stride: PositiveInt = 1
    """For `slide`, the frames from the start of one clip to the start of the next."""
    count: PositiveInt = 1
    """For `uniform`, the number of clips."""

    def spans(self, timeline: Timeline) -> Iterator[Span]:
        """Yield the clips' time spans. Each starts on a tick of `fps`, so that an encoder at that
        rate picks the same frames."""
        if len(timeline.times) == 1:
            yield 0, timeline.duration
            return
        times = timeline.times[Frames(fps=self.fps).choose(timeline, None)]
        ticks = (times + TOLERANCE) * self.fps // MICROSECONDS * MICROSECONDS / self.fps
        edges = [*np.rint(ticks).astype(int).tolist(), timeline.duration]
        for length in self.frames:
            if (last := len(times) - length) >= 0:
                yield from (
                    (edges[start], edges[start + length]) for start in self._starts(length, last)
                )

    def _starts(self, length: int, last: int) -> list[int]:
        if self.take == "uniform":
            return list(np.linspace(0, last, self.count).astype(int).tolist())
        step = {"head": last + 1, "chunk": length, "slide": self.stride}[self.take]
        return list(range(0, last + 1, step))


class Clips(Options):
    """Adds a video field whose items are clips of another video field.

    Set one of `scenes`, `seconds` and `windows`.
    """

    code_version: ClassVar[int] = 1
    """Raised by hand when a change to the code changes the clips."""

    field: str | None = None
    """The video field to cut. By default it is the first."""
    scenes: bool = False
    """Cut where the picture changes abruptly. This decodes every frame once more."""
    threshold: PositiveFloat = 27
    """With `scenes`, the mean change in hue, saturation and value, out of 255, that makes a cut."""
    seconds: float | None = Field(None, ge=0.1)
    """Cut after this many seconds, again and again. The last clip may be shorter."""
    windows: Windows | None = None
    """Cut clips with a fixed number of frames, as video trainers do."""
    min_seconds: NonNegativeFloat = 0
    """Shorter clips are left out."""
    max_seconds: float | None = Field(None, ge=0.1)
    """A longer clip is divided into equal parts that are no longer than this."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(map(bool, (self.scenes, self.seconds, self.windows))) != 1:
            raise invalid("set one of `scenes: true`, `seconds` and `windows`.")
        if self.windows and self.max_seconds:
            raise invalid("does not apply to `windows`, which have their length.", "max_seconds")
        if self.min_seconds > min(self.max_seconds or math.inf, self.seconds or math.inf):
            raise invalid("no clip would be this long. Lower it.", "min_seconds")
        return self

    def spans(self, video: Video) -> list[Span]:
        """Return the clips of a video, in order of their starts."""
        timeline = video.timeline
        if self.windows:
            spans = sorted(set(self.windows.spans(timeline)))
        else:
            if self.seconds:
                starts = list(range(0, timeline.duration, round(self.seconds * MICROSECONDS)))
                # A remainder in which no frame starts belongs to the clip before it.
                starts = [start for start in starts if start <= timeline.times[-1] + TOLERANCE]
            else:
                starts = timeline.times[list(scene_starts(video, self.threshold))].tolist()
            whole = pairwise([*(starts or [0]), timeline.duration])
            spans = [part for span in whole for part in self._divided(*span)]
        least = self.min_seconds * MICROSECONDS - TOLERANCE
        return [(start, end) for start, end in spans if end - start >= least]

    def _divided(self, start: int, end: int) -> Iterator[Span]:
        most = (self.max_seconds or math.inf) * MICROSECONDS
        count = max(1, math.ceil((end - start - TOLERANCE) / most))
        return pairwise(start + (end - start) * part // count for part in range(count + 1))
