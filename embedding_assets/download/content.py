"""Validates downloaded bytes, and shrinks large images, before they are stored."""

import base64
import hashlib
import io
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from PIL import Image

from embedding_assets.core.errors import PipelineError, reason_code
from embedding_assets.core.options import Limits
from embedding_assets.core.sample import Sample
from embedding_assets.download.failures import DownloadError
from embedding_assets.images.decode import DecodeError, Picture, starts_like_an_image
from embedding_assets.video import open_video
from embedding_assets.video.formats import starts_like_a_video

_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}


def hex_digest(cell: object) -> str | None:
    """Convert a cell's hex or base64 hash to hex. Return "" for a blank cell, and None for a value
    that is not a hash."""
    text = re.sub(r"(?i)^(md5|sha-?[0-9]+)[:=-]", "", "" if cell is None else str(cell).strip())
    if not text or (len(text) in _ALGORITHMS and re.fullmatch(r"[0-9a-fA-F]+", text)):
        return text.lower()
    with suppress(ValueError):
        digest = base64.b64decode(
            text.rstrip("=") + "=" * (-len(text.rstrip("=")) % 4), b"-_", validate=True
        ).hex()
        return digest if len(digest) in _ALGORITHMS and not text.lstrip("-").isdigit() else None
    return None


def check_hashes(column: str, samples: Iterable[Sample]) -> None:
    """Refuse a `hash_column` whose first cells hold no hash, before anything is requested."""
    cells = (sample.row.get(column) for sample in samples)
    first = list(islice((cell for cell in cells if hex_digest(cell) != ""), 100))
    if first and not any(map(hex_digest, first)):
        raise PipelineError(
            f"download.hash_column: {column!r} holds values such as {str(first[0])[:70]!r}, "
            "which are no MD5, SHA-1, SHA-256 or SHA-512 in hex or base64. Remove the option, or "
            "name another column."
        )


def check_expected(expected: str) -> None:
    if hex_digest(expected) is None:
        raise DownloadError("download_hash_mismatch", "its cell in `hash_column` is no hash")


def _is_a_video(data: bytes, has_videos: bool) -> bool:
    return has_videos and starts_like_a_video(data[:200]) and not starts_like_an_image(data[:16])


def check_whole(data: bytes, limits: Limits, has_videos: bool) -> None:
    """Raise a transient `DownloadError` if the file is truncated, so that it is fetched again.

    This check is for responses whose end the host did not mark.
    """
    try:
        if _is_a_video(data, has_videos):
            open_video(data, limits)
        else:
            Picture(data, limits.max_image_pixels).pixels("ignore", None)
    except DecodeError as error:
        code = reason_code(str(error))
        if (
            not data
            or code in ("image_truncated", "video_truncated", "video_corrupt")
            or (code == "image_corrupt" and starts_like_an_image(data[:16]))
        ):
            raise DownloadError(
                "download_cut_short", "the connection closed before the file's end"
            ) from None


def check(data: bytes, expected: str, limits: Limits, has_videos: bool) -> None:
    """Raise unless the bytes are an image or a video, and match the `expected` hash if given.

    A web page sent in place of an image is thus not stored, and a retry requests the URL again.
    """
    if not (starts_like_an_image(data[:16]) or _is_a_video(data, has_videos)):
        # These raise, and name what the bytes are.
        open_video(data, limits) if has_videos else Picture(data, limits.max_image_pixels)
    check_expected(expected)
    algorithm = _ALGORITHMS.get(len(expected))
    if (
        algorithm
        and (found := hashlib.new(algorithm, data, usedforsecurity=False).hexdigest()) != expected
    ):
        raise DownloadError("download_hash_mismatch", f"its {algorithm} is {found}")


def shrunk(data: bytes, max_side: int, max_pixels: int) -> bytes | None:
    """Return the image upright and shrunk to `max_side`, or None if it needs no shrinking.

    The result is a JPEG, or a PNG if the image has transparency.
    """
    picture = Picture(data, max_pixels)
    if max(picture.width, picture.height) <= max_side or picture.tensor is not None:
        return None
    image = picture.pixels("apply", None, draft=2 * max_side)
    image.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
    file = io.BytesIO()
    image.save(file, "PNG") if image.mode == "RGBA" else image.save(file, "JPEG", quality=95)
    return file.getvalue()
