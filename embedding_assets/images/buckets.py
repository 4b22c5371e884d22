"""Fits images to the aspect-ratio buckets of sd-scripts or musubi-tuner.

Sizes are (width, height).
"""

import math
import random
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from PIL import Image
from pydantic import (
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import SampleError
from embedding_assets.core.options import Options, invalid
from embedding_assets.core.sample import Array, Arrays
from embedding_assets.images.decode import Picture, on_white, upright_size
from embedding_assets.images.transform import Reading

_MUSUBI_STEP = 16


class Fit(NamedTuple):
    """The bucket chosen for an image, and the size to which the image is scaled."""

    bucket: tuple[int, int]
    resized: tuple[int, int]
    """The image is scaled to this size, and then cropped to the bucket."""


def _nearest(value: float) -> int:
    return int(value + 0.5)


class Buckets(Options):
    """Sets the sizes, called buckets, to which a VAE's pictures are scaled and cropped.

    Each picture gets the bucket that is nearest to its shape.
    """

    code_version: ClassVar[int] = 1
    """Raised by hand when a change to the code changes the pixels."""

    resolution: PositiveInt | tuple[PositiveInt, PositiveInt] = 1024
    """A side, or [width, height]. Every bucket has about this area."""
    min: PositiveInt = 256
    """The shortest side of a bucket."""
    max: PositiveInt = 2048
    """The longest side of a bucket."""
    step: PositiveInt = 64
    """Every side is a multiple of this."""
    upscale: bool = True
    """Whether a smaller picture is enlarged to fill a bucket. With `false`, it gets a smaller
    bucket."""
    enable: bool = True
    """With `false`, there is only one bucket, of exactly `resolution`."""
    rule: Literal["sd-scripts", "musubi"] = "sd-scripts"
    """Whose buckets these are. musubi-tuner's have sides that are multiples of 16, and take no
    `min`, `max` or `step`. A `musubi_cache` export chooses them by itself."""

    @field_validator("resolution", mode="wrap")
    @classmethod
    def _read_resolution(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Also accept the trainer's form `1024,768`. Reduce a square to one number, so that both of
        its spellings have the same fingerprint."""
        try:
            size = validate(value.split(",") if isinstance(value, str) and "," in value else value)
        except ValidationError:
            raise invalid(f"expected a side, or [width, height], not {value!r}.") from None
        return size[0] if isinstance(size, tuple) and size[0] == size[1] else size

    @property
    def size(self) -> tuple[int, int]:
        size = self.resolution
        return (size, size) if isinstance(size, int) else size

    @property
    def area(self) -> int:
        return math.prod(self.size)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rule == "musubi":
            for option in sorted({"min", "max", "step"} & self.model_fields_set):
                raise invalid(
                    f"musubi-tuner's buckets take no `{option}`. Remove it from `buckets`."
                )
            if min(self.size) < 2 * _MUSUBI_STEP or (
                not self.enable and any(s % _MUSUBI_STEP for s in self.size)
            ):
                raise invalid(
                    "`resolution` must be at least 32, and multiples of 16 with `enable: false`."
                )
            return self
        if not self.enable:
            if any(side % 8 for side in self.size):
                raise invalid("must be multiples of 8 with `enable: false`.", "resolution")
            return self
        if self.step % 8:
            raise invalid("must be a multiple of 8, as latents are an eighth the size.", "step")
        if self.upscale and (self.min % self.step or self.max % self.step):
            raise invalid(f"`min` and `max` must be multiples of `step` ({self.step}).")
        if min(self.size) < self.step or (self.upscale and self.min > self.max):
            raise invalid("`resolution` must be at least `step`, and `max` at least `min`.")
        return self

    def _floor(self, side: int) -> int:
        return side - side % (_MUSUBI_STEP if self.rule == "musubi" else self.step)

    @cached_property
    def sizes(self) -> list[tuple[int, int]]:
        if not self.enable:
            return [self.size]
        if self.rule == "musubi":
            side = math.isqrt(self.area)
            shorts = range(self._floor(side // 2), side + _MUSUBI_STEP, _MUSUBI_STEP)
            pairs = [(short, self._floor(self.area // short)) for short in shorts]
            return sorted({*pairs, *((height, width) for width, height in pairs)})
        square = self._floor(math.isqrt(self.area))
        sizes = {(square, square)}
        for width in range(self.min, self.max + 1, self.step):
            height = min(self.max, self._floor(self.area // width))
            if height >= self.min:
                sizes |= {(width, height), (height, width)}
        return sorted(sizes)

    def fit(self, width: int, height: int) -> Fit:
        """Choose the bucket for an image of this size. Raise `SampleError` if it is too small."""
        ratio = width / height
        if self.rule == "musubi":
            bucket = min(self.sizes, key=lambda size: abs(size[0] / size[1] - ratio))
            if self.enable and not self.upscale and width * height <= self.area:
                bucket = self._floor(width), self._floor(height)
            if not all(bucket):
                raise SampleError("image_too_small", f"{width}x{height} has a side under 16")
            scale = max(bucket[0] / width, bucket[1] / height)
            return Fit(bucket, (_nearest(width * scale), _nearest(height * scale)))
        if self.enable and not self.upscale:
            resized = self._shrunk(ratio) if width * height > self.area else (width, height)
            if min(resized) < self.step:
                raise self._too_small(f"{width}x{height}")
            return Fit((self._floor(resized[0]), self._floor(resized[1])), resized)
        bucket = (width, height)
        if bucket not in self.sizes:
            bucket = min(self.sizes, key=lambda size: abs(size[0] / size[1] - ratio))
        scale = bucket[1] / height if ratio > bucket[0] / bucket[1] else bucket[0] / width
        return Fit(bucket, (_nearest(width * scale), _nearest(height * scale)))

    def _too_small(self, what: str) -> SampleError:
        return SampleError("image_too_small", f"{what} leaves a side under buckets.step")

    def _shrunk(self, ratio: float) -> tuple[int, int]:
        """Return the size within the area limit whose bucket best keeps the aspect ratio."""

        def snap(side: float) -> int:
            return self._floor(_nearest(side))

        full_width = math.sqrt(self.area * ratio)
        width, height = snap(full_width), snap(self.area / full_width)
        if not width or not height:
            raise self._too_small(f"the aspect ratio {ratio:.3g}")
        by_width = width / snap(width / ratio) if snap(width / ratio) else math.inf
        by_height = snap(height * ratio) / height
        if abs(by_width - ratio) < abs(by_height - ratio):
            return width, _nearest(width / ratio)
        return _nearest(height * ratio), height


def crop_ltrb(bucket: tuple[int, int], size: tuple[int, int]) -> Array:
    """Return the box (left, top, right, bottom) that the whole image would fill if it were fitted
    inside the bucket. Despite the name, this is not the crop that is applied."""
    ratio = size[0] / size[1]
    if bucket[0] / bucket[1] > ratio:
        width, height = bucket[1] * ratio, float(bucket[1])
    else:
        width, height = float(bucket[0]), bucket[0] / ratio
    left, top = (bucket[0] - width) // 2, (bucket[1] - height) // 2
    return np.array([left, top, left + width, top + height], np.float64)


@dataclass(frozen=True)
class Bucketing:
    """Scales a picture to cover its bucket, and crops the excess."""

    buckets: Buckets
    reading: Reading
    alpha_mask: bool
    random_crop: bool

    @property
    def fingerprint(self) -> str:
        options = self.buckets.settings(), self.reading.settings()
        return digest_of(
            "buckets", Buckets.code_version, options, self.alpha_mask, self.random_crop
        )

    @property
    def nbytes(self) -> int:
        return self.buckets.area * (4 if self.alpha_mask else 3)

    def batch_order(self, width: int, height: int, orientation: int) -> tuple[float, ...]:
        try:
            return self.buckets.fit(*upright_size(width, height, orientation, self.reading.exif))[0]
        except SampleError:
            return ()

    def __call__(self, picture: Picture, digest: str) -> Arrays:
        """Return `pixels` as uint8 (height, width, 3), `bucket`, `original_size` and `crop_ltrb`.
        With `alpha_mask`, also return `alpha`."""
        # musubi-tuner drops the alpha channel only after resizing, which weighs colours by it.
        keeps_alpha = self.alpha_mask or (self.buckets.rule, self.reading.alpha) == (
            "musubi",
            "drop",
        )
        image = picture.pixels(self.reading.exif, None if keeps_alpha else self.reading.alpha)
        if image.mode == "RGBA" and self.reading.alpha == "white":
            image = Image.merge("RGBA", (*on_white(image).split(), image.getchannel("A")))
        fit = self.buckets.fit(*image.size)
        slack = [resized - side for resized, side in zip(fit.resized, fit.bucket, strict=True)]
        chance = random.Random(digest)
        left, top = (int(chance.random() * (s + 1)) if self.random_crop else s // 2 for s in slack)
        pixels = _scale_and_crop(image, fit, left, top)
        arrays = {
            "pixels": pixels[..., :3],
            "bucket": np.array(fit.bucket, np.int64),
            "original_size": np.array(image.size, np.int64),
            "crop_ltrb": crop_ltrb(fit.bucket, image.size),
        }
        if self.alpha_mask:
            opaque = np.full(pixels.shape[:2], 255, np.uint8)
            arrays["alpha"] = pixels[..., 3] if image.mode == "RGBA" else opaque
        return arrays


def _scale_and_crop(image: Image.Image, fit: Fit, left: int, top: int) -> Array:
    import cv2

    (width, height), resized = fit
    if resized[0] * resized[1] > 16 * width * height:
        # A thin strip scaled whole would take gigabytes, so scale only the part that is kept.
        x, y = image.width / resized[0], image.height / resized[1]
        right, bottom = min((left + width) * x, image.width), min((top + height) * y, image.height)
        box = left * x, top * y, right, bottom
        return np.asarray(image.resize(fit.bucket, Image.Resampling.LANCZOS, box=box))
    if resized[0] > image.width or resized[1] > image.height:
        pixels = np.asarray(image.resize(resized, Image.Resampling.LANCZOS))
    else:
        pixels = cv2.resize(np.asarray(image), resized, interpolation=cv2.INTER_AREA)
    return pixels[top : top + height, left : left + width]
