"""Resizes and crops images for a model. Pixels stay uint8, and are normalised on the device."""

from typing import ClassVar, Literal, TypeAlias

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import SampleError
from embedding_assets.core.options import Options
from embedding_assets.core.sample import Array, Arrays
from embedding_assets.images import simd
from embedding_assets.images.decode import Alpha, Exif, Picture
from embedding_assets.images.pillow import Image

Size: TypeAlias = PositiveInt | tuple[PositiveInt, PositiveInt]
Box: TypeAlias = tuple[int, int, int, int]
Interpolation: TypeAlias = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]

_STRIP = 16
"""An image this many times its crop's area is resized only where the crop falls."""


class Reading(Options):
    """Says how a file's pixels become an RGB image."""

    exif: Exif = "apply"
    """Whether an EXIF orientation turns the image upright."""
    alpha: Alpha = "white"
    """Whether transparency is blended on `white`, or dropped."""


class Transform(Reading):
    """Says how an image is resized, cropped and normalised.

    An option that you leave out keeps the setting of the model's own processor.
    """

    code_version: ClassVar[int] = 1
    """Raised by hand when a change to the code changes the pixels."""

    resize: Size | None = None
    """The length of the short side, or [height, width]."""
    crop: Size | Literal["square", "none"] | None = None
    """The size of a centre crop after the resize. `square` takes the largest square before the
    resize, and `none` crops nothing."""
    crop_rounding: Literal["floor", "half_even"] = "floor"
    """How the crop's position is rounded: `floor` as in transformers, or `half_even` as in
    torchvision."""
    interpolation: Interpolation | None = None
    """The filter that resizes."""
    mean: float | tuple[float, float, float] | None = None
    """The mean to subtract from pixel values between 0 and 1. Give one number or three."""
    std: PositiveFloat | tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """The standard deviation to divide by. Give one number or three."""
    draft: bool = False
    """Let the JPEG decoder shrink the image, to no less than twice `resize`. This is faster, and
    changes the values slightly."""

    def unset(self) -> list[str]:
        """Return the names of the options that must still come from the model's processor."""
        names = ("resize", "crop", "interpolation", "mean", "std")
        return [name for name in names if getattr(self, name) is None]

    @property
    def fingerprint(self) -> str:
        return digest_of("transform", self.code_version, self.settings("mean", "std"))

    @property
    def nbytes(self) -> int:
        height, width = _pair(self._window() or self._resize())
        return height * width * 3

    def _resize(self) -> Size:
        if self.resize is None:
            raise RuntimeError("The transform has not been completed from the model's processor.")
        return self.resize

    def _window(self) -> tuple[int, int] | None:
        return None if self.crop is None or isinstance(self.crop, str) else _pair(self.crop)

    def batch_order(self, width: int, height: int, orientation: int) -> tuple[float, ...]:
        keeps_shape = self.crop == "none" and isinstance(self.resize, int)
        return (width / height,) if keeps_shape else ()

    def __call__(self, picture: Picture, digest: str) -> Arrays:
        """Return `pixels` as uint8 (height, width, 3). A ready tensor is returned as `tensor`."""
        if picture.tensor is not None:
            return ready_tensor(picture.tensor)
        draft = 2 * max(_pair(self._resize())) if self.draft else None
        return {"pixels": np.asarray(self.apply(picture.pixels(self.exif, self.alpha, draft)))}

    def apply(self, image: Image.Image) -> Image.Image:
        if self.crop == "square":
            image = _crop(image, self._centre(image.size, _pair(min(image.size))))
        size = self._resized(*image.size)
        resample = Image.Resampling[(self.interpolation or "bicubic").upper()]
        window = self._window()
        if window is None:
            return self._resample(image, size, resample)
        box = left, top, right, bottom = self._centre(size, window)
        if size[0] * size[1] > _STRIP * window[0] * window[1] and min(left, top) >= 0:
            x, y = image.width / size[0], image.height / size[1]
            area = left * x, top * y, min(right * x, image.width), min(bottom * y, image.height)
            return image.resize(window[::-1], resample, box=area)
        return _crop(self._resample(image, size, resample), box)

    def _resample(
        self, image: Image.Image, size: tuple[int, int], resample: Image.Resampling
    ) -> Image.Image:
        return image.resize(size, resample)

    def geometry(self, width: int, height: int) -> tuple[tuple[int, int], Box] | None:
        """Return the size to resize to and the box to crop, or None if `apply` does more."""
        size, window = self._resized(width, height), self._window()
        box = self._centre(size, window) if window else (0, 0, *size)
        is_strip = window is not None and size[0] * size[1] > _STRIP * window[0] * window[1]
        return None if self.crop == "square" or is_strip or min(box) < 0 else (size, box)

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        target = self._resize()
        if not isinstance(target, int):
            return target[1], target[0]
        if width <= height:
            return target, int(target * height / width)
        return int(target * width / height), target

    def _centre(self, size: tuple[int, int], window: tuple[int, int]) -> Box:
        height, width = window
        left, top = (
            slack // 2 if self.crop_rounding == "floor" else round(slack / 2)
            for slack in (size[0] - width, size[1] - height)
        )
        return left, top, left + width, top + height


class SimdTransform(Transform):
    """For `precision: auto`. It has the fingerprint of the transform that it stands in for."""

    def _resample(
        self, image: Image.Image, size: tuple[int, int], resample: Image.Resampling
    ) -> Image.Image:
        return simd.resize(image, size, resample)


def resize_info(preparation: object) -> dict[str, str]:
    """Return the entry of a segment's `info` that records a SIMD resize, or `{}` for any other."""
    return {"resize": "simd"} if isinstance(preparation, SimdTransform) else {}


def ready_tensor(tensor: Array) -> Arrays:
    """Pass on an image that is already a normalised tensor. Raise unless it has 3 channels."""
    if len(tensor) != 3:
        raise SampleError("image_is_tensor", f"it has {len(tensor)} channel; store it with 3")
    return {"tensor": tensor}


def _crop(image: Image.Image, box: Box) -> Image.Image:
    """Crop with our private copy of Pillow. The host program's would apply its own pixel limit."""
    return Image.Image()._new(image.im).crop(box)


def _pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size
