"""What is checked of downloaded bytes, and what is done to them, before they are stored."""

import hashlib
import io

from PIL import Image

from embedding_assets.download.failures import DownloadError
from embedding_assets.images.decode import Picture, starts_like_an_image

_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}


def check(data: bytes, expected: str, max_pixels: int) -> None:
    """A page in place of an image is not stored, so that a retry asks for it again."""
    if not starts_like_an_image(data[:16]):
        Picture(data, max_pixels)  # It raises, and names what the bytes are.
    if expected:
        if (algorithm := _ALGORITHMS.get(len(expected))) is None:
            known = ", ".join(_ALGORITHMS.values())
            detail = f"{expected[:20]!r} in `hash_column` is not one of {known} in hex"
            raise DownloadError("download_hash_mismatch", detail)
        if (found := hashlib.new(algorithm, data, usedforsecurity=False).hexdigest()) != expected:
            raise DownloadError("download_hash_mismatch", f"its {algorithm} is {found}")


def shrunk(data: bytes, max_side: int, max_pixels: int) -> bytes | None:
    """Upright, as a JPEG, or a PNG if it has transparency. None if it is small enough."""
    picture = Picture(data, max_pixels)
    if max(picture.width, picture.height) <= max_side or picture.tensor is not None:
        return None
    image = picture.pixels("apply", None, draft=2 * max_side)
    image.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
    file = io.BytesIO()
    image.save(file, "PNG") if image.mode == "RGBA" else image.save(file, "JPEG", quality=95)
    return file.getvalue()
