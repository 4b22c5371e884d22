"""Scales high-bit-depth greyscale images to 8 bits. Pillow's own conversion would clip them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL.ExifTags import Base as Tag

from embedding_assets.core.sample import Array
from embedding_assets.images.pillow import Image

_OVERSHOOT = 0.25
"""How far resampling or sharpening may take values past black or white, as a share of white."""


class UnsupportedError(ValueError):
    """The file is intact, but its values cannot be mapped to grey levels with confidence."""


def eight_bit(image: Image.Image) -> Image.Image:
    """Scale an image to 8 bits. An image that already holds unsigned bytes is returned as it is."""
    tags: Mapping[int, Any] = getattr(image, "tag_v2", {})
    bits = int(tags.get(Tag.BitsPerSample, (16,))[0])
    signed = tags.get(Tag.SampleFormat, (1,))[0] == 2
    if not image.mode.startswith(("I", "F")) and not signed:
        return image
    values = np.asarray(image)
    if image.mode == "F":
        white = _usual_white(values, 65535)
    elif signed or bits == 32:  # Pillow takes all bytes as unsigned, and all 32 bits as signed.
        values = values.astype(f"{'i' if signed else 'u'}{bits // 8}")
        white = _usual_white(values, np.iinfo(values.dtype).max)
    else:
        white = 2**bits - 1
    levels = np.nan_to_num(values.astype(np.float32)).clip(0, white)
    grey = np.rint(levels * (255 / white)).clip(0, 255).astype("u1")
    if tags.get(Tag.PhotometricInterpretation) == 0:
        grey = 255 - grey
    if "transparency" in image.info:
        opaque = values != image.info["transparency"]
        return Image.fromarray(np.dstack([grey, opaque * np.uint8(255)]))
    return Image.fromarray(grey)


def _usual_white(values: Array, largest: int) -> int:
    """Guess which value is white, for float, signed and 32-bit types, which do not define it. Raise
    unless the values fit one of the usual scales."""
    values = values[np.isfinite(values)]
    if not values.size:
        raise UnsupportedError("none of its values is a number")
    low, high = float(values.min()), float(values.max())
    scales = [white for white in (1, 255, 65535) if white < largest] + [largest]
    white = next((white for white in scales if high <= white * (1 + _OVERSHOOT)), 0)
    if white and low >= -_OVERSHOOT * white:
        if low == high == 0 or (white <= 255 and not (values % 1).any()):
            return white
        # A few stray values must not choose a scale on which all the others are black.
        visible = high > 0 and np.quantile(values[values > 0], 0.99) > white / 200
        if visible and (white == 1 or high > white / 4):
            return white
    raise UnsupportedError(
        f"its {values.dtype} values run from {low:g} to {high:g}, so it is unclear what is white"
    )
