"""Measures a picture's sharpness, brightness, contrast and border, independently of its size."""

import math
from typing import ClassVar

import numpy as np
from PIL import Image

from embedding_assets.core.digests import digest_of
from embedding_assets.core.sample import Array, Arrays
from embedding_assets.images.decode import Picture

MEASURES = "sharpness", "brightness", "contrast", "border"
_AREA = 256 * 256
_LONGEST_SIDE = 4096
_FLAT = 10
"""A row of a border differs from the border's colour by at most this many grey levels."""


class Quality:
    """A preparation whose result is one number for each of `MEASURES`."""

    code_version: ClassVar[int] = 1
    """Raised by hand when a change to the code changes the numbers."""
    nbytes = 8 * len(MEASURES)

    @property
    def fingerprint(self) -> str:
        return digest_of("quality", self.code_version)

    def batch_order(self, width: int, height: int, orientation: int) -> tuple[float, ...]:
        return ()

    def __call__(self, picture: Picture, digest: str) -> Arrays:
        image = picture.pixels("apply", "white").convert("L")
        scale = math.sqrt(_AREA / (image.width * image.height))
        width, height = (min(max(3, round(side * scale)), _LONGEST_SIDE) for side in image.size)
        small = image.resize((width, height), Image.Resampling.LANCZOS, reducing_gap=3)
        grey = np.asarray(small, np.float64)
        around = grey[:-2, 1:-1] + grey[2:, 1:-1] + grey[1:-1, :-2] + grey[1:-1, 2:]
        laplacian = around - 4 * grey[1:-1, 1:-1]
        inside = _share_inside(grey) * _share_inside(grey.T)
        values = laplacian.var(), grey.mean() / 255, grey.std() / 255, 1 - inside
        return {name: np.array([value]) for name, value in zip(MEASURES, values, strict=True)}


def _share_inside(grey: Array) -> float:
    """Return the share of the rows that are in no flat band at the top or the bottom."""

    def band(rows: Array) -> int:
        is_flat = np.quantile(np.abs(rows - np.median(rows[0])), 0.99, axis=1) <= _FLAT
        return len(rows) if is_flat.all() else int(is_flat.argmin())

    return max(0, len(grey) - band(grey) - band(grey[::-1])) / len(grey)
