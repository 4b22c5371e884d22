"""Defines `Video`, the interface of an opened video, and `Timeline`, the times of its frames."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from embedding_assets.core.options import Limits
from embedding_assets.core.sample import MICROSECONDS, Array, Arrays, Span
from embedding_assets.images.decode import DecodeError, Picture, upright_size

TOLERANCE = 501
"""The slack when times are compared, in microseconds. Some formats round times to a millisecond."""


class Timeline(NamedTuple):
    """The times of a video's frames, in microseconds from its first frame."""

    times: Array
    duration: int

    @classmethod
    def of_header(cls, header: Arrays) -> "Timeline":
        return cls(header["times"], int(header["timing"][0]))

    def starting_in(self, span: Span) -> range:
        """Return the numbers of the frames that first appear in a span."""
        return range(*self.times.searchsorted(np.subtract(span, TOLERANCE)).tolist())

    def shown_at(self, times: Array) -> Array:
        """Return the number of the frame that is on the screen at each time."""
        return np.asarray(self.times.searchsorted(times + TOLERANCE, "right") - 1)

    def shown_in(self, span: Span | None) -> range:
        """Return the numbers of a span's frames. If none starts in it, return the frame on
        screen."""
        if span is None or len(self.times) == 1:
            return range(len(self.times))
        held = int(self.shown_at(np.array(span[0])))
        return self.starting_in(span) or range(held, held + 1)


class Video(ABC):
    """An opened video, which knows its frames' times and decodes the frames that are asked for.

    A file that cannot be used raises `DecodeError`, either on opening or during decoding.
    """

    timeline: Timeline
    extension: str

    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    @abstractmethod
    def frames(
        self, numbers: Array, longest_side: int | None = None
    ) -> Generator[Picture, None, None]:
        """Yield the frames with these ascending numbers, upright and with square pixels.

        With `longest_side`, the decoder may shrink the frames to that size, which saves time.
        """

    def header(self) -> Arrays:
        """Return the header to store: the first frame's size, the extension and the timing."""
        with closing(self.frames(np.array([0]))) as frames:
            first = next(frames)
        size = upright_size(first.width, first.height, first.orientation, "apply")
        return {
            "geometry": np.array([*size, 1], np.int32),
            "extension": np.frombuffer(self.extension.encode(), np.uint8),
            "timing": np.array([self.timeline.duration, len(self.timeline.times)], np.int64),
            "times": self.timeline.times,
        }

    def _check_size(self, width: int, height: int) -> None:
        if width * height > (most := self._limits.max_video_pixels):
            detail = f"{width}x{height} is over limits.max_video_pixels ({most})"
            raise DecodeError("video_too_large", detail)

    def _check_length(self, seconds: float) -> None:
        if seconds > (most := self._limits.max_video_seconds):
            detail = f"it lasts {seconds:.0f} s or more, over limits.max_video_seconds ({most:g})"
            raise DecodeError("video_too_long", detail)

    def _timeline_of(self, seconds: Array, last_lasts: float) -> Timeline:
        """Build a timeline from ascending frame times. `last_lasts` is the last frame's duration in
        seconds, or 0 if unknown."""
        if not len(seconds):
            raise DecodeError("video_corrupt", "it has no frame that can be decoded")
        usual = float(np.median(np.diff(seconds))) if len(seconds) > 1 else 0
        self._check_length(duration := seconds[-1] - seconds[0] + (last_lasts or usual))
        times = np.rint((seconds - seconds[0]) * MICROSECONDS).astype(np.int64)
        return Timeline(times, round(duration * MICROSECONDS))
