"""Tells from an image's header whether a GPU can decode and resize it."""

from typing import NamedTuple

from embedding_assets.core.errors import SampleError
from embedding_assets.images.decode import Picture
from embedding_assets.images.preparation import Original
from embedding_assets.images.transform import Box, SimdTransform


class PlainJpeg(NamedTuple):
    """An upright, complete JPEG whose transform is only a resize and a crop."""

    original: Original
    size: tuple[int, int]
    box: Box
    interpolation: str

    @classmethod
    def of(cls, original: Original, max_pixels: int) -> "PlainJpeg | None":
        """Return the resize and crop for decoding on a GPU, or None if the CPU must decode."""
        made = original.preparations[0]
        if not isinstance(made, SimdTransform) or made.draft:
            return None
        try:
            picture = Picture(original.data, max_pixels)
        except SampleError:
            return None
        if not picture.is_plain_jpeg() or made.interpolation not in ("bilinear", "bicubic"):
            return None
        geometry = made.geometry(picture.width, picture.height)
        return geometry and cls(
            original._replace(preparations=[made]), *geometry, made.interpolation
        )
