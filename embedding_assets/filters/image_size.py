"""The `image_size` filter: a gate on the size and shape of images."""

from collections.abc import Mapping
from typing import Self

from pydantic import Field, PositiveInt, model_validator

from embedding_assets.core.options import invalid
from embedding_assets.core.sample import Sample, field_and_number
from embedding_assets.filters.base import Gate, Mention
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import ImageHeader


class ImageSize(Gate):
    """Drops images by their size or shape. Its score is the short side in pixels."""

    min_side: PositiveInt | None = None
    """The least length of the short side, in pixels."""
    max_aspect: float | None = Field(None, ge=1)
    """The greatest ratio of the long side to the short side."""
    field: str | None = None
    """The image field to check. By default, every image of the sample must pass."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_side is None and self.max_aspect is None:
            raise invalid("set `min_side`, `max_aspect` or both.")
        return self

    @property
    def cut(self) -> float | None:
        return None if self.min_side is None else self.min_side - 0.5

    @property
    def cut_alone_decides(self) -> bool:
        return self.max_aspect is None or self.min_side is None

    @property
    def rule(self) -> str:
        side = f"a short side of at least {self.min_side}" if self.min_side else ""
        aspect = f"an aspect of up to {self.max_aspect:g}" if self.max_aspect else ""
        return " and ".join(filter(None, (side, aspect)))

    def mentions(self) -> list[Mention]:
        return [Mention("field", "image field", self.field)]

    def admit(self, sample: Sample, headers: Mapping[str, ImageHeader], decision: Decision) -> None:
        fields = {name: field_and_number(name)[0] for name in headers}
        images = {name: header for name, header in headers.items() if not header.frames}
        sizes = {n: header[:2] for n, header in images.items() if self.field in (None, fields[n])}
        if sizes:
            smallest = min(sizes, key=lambda field: min(sizes[field]))
            decision.scores[f"{self.label}/{fields[smallest]}"] = [float(min(sizes[smallest]))]
        for width, height in sizes.values():
            short, long = sorted((width, height))
            if short < (self.min_side or 0):
                decision.reject("filtered", f"{self.label}: {width}x{height} is under min_side")
            elif self.max_aspect is not None and long > self.max_aspect * short:
                decision.reject("filtered", f"{self.label}: {width}x{height} is over max_aspect")
