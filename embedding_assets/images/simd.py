"""Imitates Pillow's resize with SIMD: several times as fast, and within two grey levels."""

from functools import cache
from importlib import import_module, util
from typing import Any

import PIL

from embedding_assets.images.pillow import Image

_FILTERS = {
    Image.Resampling.BILINEAR: "bilinear",
    Image.Resampling.BICUBIC: "catmull_rom",
    Image.Resampling.LANCZOS: "lanczos3",
}
_SMALL = 256 * 256
"""Images of up to this many pixels are left to Pillow, which is fast enough for them."""
_TALL = 16
"""Images over this many times as tall as wide are left to Pillow 12's special rule for them."""
_MAY_GO_DOWN_FIRST = int(PIL.__version__.partition(".")[0]) >= 13


@cache
def is_available() -> bool:
    """Return whether cykooz_resizer is installed. It has no wheel for some platforms."""
    return util.find_spec("cykooz_resizer") is not None


def passes(before: tuple[int, int], after: tuple[int, int]) -> list[tuple[int, int]]:
    """Return the image's size after each of Pillow's two resize passes.

    Each pass clips its values, so the opposite order can differ by 20 grey levels.
    """
    narrower, lower = before[0] - after[0], before[1] - after[1]
    down_first = _MAY_GO_DOWN_FIRST and lower > max(0, 2 * narrower)
    return [(before[0], after[1]) if down_first else (after[0], before[1]), after]


def resize(image: Image.Image, size: tuple[int, int], resample: Image.Resampling) -> Image.Image:
    """Resize an RGB image. Fall back to Pillow for small or very tall images and other filters."""
    width, height = image.size
    if resample not in _FILTERS or width * height <= _SMALL or height > _TALL * width:
        return image.resize(size, resample)
    library: Any = import_module("cykooz_resizer")
    kernel = library.ResizeAlg.convolution(library.FilterType[_FILTERS[resample]])
    resizer, options = library.Resizer(), library.ResizeOptions(kernel)
    for step in passes(image.size, size):
        if step != image.size:
            source, image = image, Image.new("RGB", step, None)
            resizer.resize_pil(source, image, options)
    return image
