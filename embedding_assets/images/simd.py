"""Pillow's resize with SIMD instructions: several times as fast, and within two grey levels."""

from functools import cache
from importlib import import_module, util
from typing import Any

from embedding_assets.images.pillow import Image

_FILTERS = {
    Image.Resampling.BILINEAR: "bilinear",
    Image.Resampling.BICUBIC: "catmull_rom",
    Image.Resampling.LANCZOS: "lanczos3",
}
_SMALL = 256 * 256
"""Up to this area Pillow is fast enough."""
_TALL = 16
"""Pillow changes the order of its passes for a very tall image."""


@cache
def is_available() -> bool:
    """Its library has no wheel for some platforms."""
    return util.find_spec("cykooz_resizer") is not None


def resize(image: Image.Image, size: tuple[int, int], resample: Image.Resampling) -> Image.Image:
    """Of an RGB image."""
    width, height = image.size
    if resample not in _FILTERS or width * height <= _SMALL or height > _TALL * width:
        return image.resize(size, resample)
    library: Any = import_module("cykooz_resizer")
    kernel = library.ResizeAlg.convolution(library.FilterType[_FILTERS[resample]])
    resizer, options = library.Resizer(), library.ResizeOptions(kernel)
    # Across and then down, as in Pillow. Each pass clips, so the other order is 20 levels away.
    for step in ((size[0], height), size):
        if step != image.size:
            source, image = image, Image.new("RGB", step, None)
            resizer.resize_pil(source, image, options)
    return image
