"""Finds what exports need to know of the source as a whole."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.core.options import Limits
from embedding_assets.core.sample import ImageRef
from embedding_assets.images.decode import Picture
from embedding_assets.sources.source_images import SourceImages
from embedding_assets.video.formats import VIDEO_EXTENSIONS

_IMAGES_TRIED = 16


def tar_extension(
    refs: Iterable[ImageRef], images: SourceImages, limits: Limits, *, by_name: bool
) -> str:
    """Choose one extension for all images of a field, as loaders take it for the field's name.

    It is the format of the first images if they have one, and otherwise `jpg`. Loaders tell the
    real format from the bytes. `by_name` saves fetching a tar from a bucket once more.
    """
    formats = set()
    for ref in islice((ref for ref in refs if ref.path and not ref.problem), _IMAGES_TRIED):
        with suppress(OSError, EmbeddingAssetsError):
            if name := ref.address or ref.member * by_name:
                extension = name.lower().rpartition(".")[2]
                formats.add(extension if extension in ("png", "webp") else "jpg")
            else:
                data = images.read(ref) if ref.is_packed else images.reader.read(ref)
                formats.add(Picture(data, limits.max_image_pixels).extension)
    formats -= {"npy", "heic"}
    return formats.pop() if len(formats) == 1 else "jpg"


def video_extension(refs: Iterable[ImageRef]) -> str:
    """Choose one extension for all videos of a field: that of the first ones, or else `mp4`."""
    names = (ref.address or ref.member or ref.path for ref in islice(refs, _IMAGES_TRIED))
    found = {name.partition("?")[0].rpartition(".")[2].lower() for name in names if name}
    return found.pop() if len(found) == 1 and found <= VIDEO_EXTENSIONS else "mp4"
