"""The filter `video_size`: a gate on the size, the duration and the frame rate of videos."""

import math
from collections.abc import Mapping
from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from embedding_assets.core.options import invalid
from embedding_assets.core.sample import MICROSECONDS, Sample, field_and_number
from embedding_assets.filters.base import Gate, Mention
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import ImageHeader

_RATE_SLACK = 1.002
"""A video of 29.97 frames a second counts as one of 30."""
_SECONDS_SLACK = 0.001


class VideoSize(Gate):
    """Drops videos or clips by their size, duration or frame rate, before any model runs.

    Its score is the short side in pixels.
    """

    min_side: PositiveInt | None = None
    """The least length of the short side, in pixels."""
    max_side: PositiveInt | None = None
    """The greatest length of the long side, in pixels."""
    max_aspect: float | None = Field(None, ge=1)
    """The greatest ratio of the long side to the short side."""
    min_seconds: PositiveFloat | None = None
    """The least duration. A still image lasts no time."""
    max_seconds: PositiveFloat | None = None
    """The greatest duration."""
    min_fps: PositiveFloat | None = None
    """The least average number of frames in a second."""
    max_fps: PositiveFloat | None = None
    """The greatest average number of frames in a second."""
    field: str | None = None
    """A field of videos, or of clips, which are then dropped one by one. By default, every video
    of the sample must pass."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self._limits:
            raise invalid("set a limit, such as `min_side`, `min_seconds` or `min_fps`.")
        return self

    @property
    def _limits(self) -> dict[str, float]:
        return self.settings("kind", "name", "field")

    @property
    def cut(self) -> float | None:
        return None if self.min_side is None else self.min_side - 0.5

    @property
    def cut_alone_decides(self) -> bool:
        return self._limits.keys() == {"min_side"}

    @property
    def rule(self) -> str:
        return ", ".join(f"{option} {value:g}" for option, value in self._limits.items())

    def mentions(self) -> list[Mention]:
        return [Mention("field", "video field", self.field)]

    def admit(self, sample: Sample, headers: Mapping[str, ImageHeader], decision: Decision) -> None:
        if (field := self.field or "") in sample.clips and field in headers:
            header, spans, numbers = headers[field], sample.clips[field], decision.captions[field]
            faults = {
                n: self._fault(header, (spans[n][1] - spans[n][0]) / MICROSECONDS) for n in numbers
            }
            side = float(min(header[:2]))
            if faults:
                decision.scores[f"{self.label}/{field}"] = [
                    side if n in faults else None for n in range(len(spans))
                ]
            decision.captions[field] = [number for number in numbers if not faults[number]]
            if faults and all(faults.values()):
                decision.reject("filtered", f"{self.label}: {faults[numbers[0]]}")
            return
        videos = {
            name: header
            for name, header in headers.items()
            if header.frames
            and name in sample.images
            and self.field in (None, field_and_number(name)[0])
        }
        for name in sorted(videos, key=lambda name: min(videos[name][:2]))[:1]:
            decision.scores[f"{self.label}/{field_and_number(name)[0]}"] = [
                float(min(videos[name][:2]))
            ]
        for header in videos.values():
            if fault := self._fault(header, header.seconds):
                decision.reject("filtered", f"{self.label}: {fault}")

    def _fault(self, header: ImageHeader, seconds: float) -> str:
        """Return a message for the first limit that a video misses, or "" if it passes."""
        (short, long), size = sorted(header[:2]), f"{header.width}x{header.height}"
        rate = header.frames / header.seconds if header.seconds else 0
        for option, value, shown in (
            ("min_side", short, size),
            ("max_side", long, size),
            ("max_aspect", long / short, size),
            ("min_seconds", seconds + _SECONDS_SLACK, f"{seconds:g} s"),
            ("max_seconds", seconds - _SECONDS_SLACK, f"{seconds:g} s"),
            ("min_fps", rate * _RATE_SLACK, f"{rate:.4g} fps"),
            ("max_fps", rate / _RATE_SLACK, f"{rate:.4g} fps"),
        ):
            if option.startswith("min") and value < (getattr(self, option) or -math.inf):
                return f"{shown} is under {option}"
            if option.startswith("max") and value > (getattr(self, option) or math.inf):
                return f"{shown} is over {option}"
        return ""
