"""Corrections for the images that earlier releases decoded wrongly."""

import io
import sys
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from embedding_assets.core.corrections import Correction, OldItem
from embedding_assets.core.errors import SampleError, reason_code
from embedding_assets.core.options import Limits
from embedding_assets.images import jpeg, png
from embedding_assets.images.decode import Picture
from embedding_assets.images.pillow import Image

_MOST_REMEMBERED = 200_000


def _decoded_now(data: bytes, max_pixels: int = sys.maxsize) -> Image.Image | None:
    try:
        return Picture(data, max_pixels).load(draft=1)
    except SampleError:
        return None


def _decoded_before(data: bytes) -> Image.Image | None:
    with suppress(Exception):  # Pillow's decoders raise many kinds on bad bytes.
        image = Image.open(io.BytesIO(data))
        image.load()
        return image
    return None


def _was_scaled_wrongly(old: OldItem) -> bool:
    if old.failure or not (data := old.read()).startswith((b"II", b"MM", b"Pf")):
        return False
    before, now = _decoded_before(data), _decoded_now(data)
    if before is None or now is None:
        return before is not None
    values = np.asarray(before)
    if before.mode.startswith(("I", "F")):
        white = 65535 if before.mode != "F" else 1 if values.max() <= 1 else 255
        with np.errstate(over="ignore"):
            values = np.rint(np.nan_to_num(values.astype(np.float32)) * (255 / white)).clip(0, 255)
    return not np.array_equal(values, np.asarray(now))


def _was_filled_in(old: OldItem) -> bool:
    if old.failure or not (data := old.read()).startswith((jpeg.SIGNATURE, png.SIGNATURE)):
        return False
    return _decoded_now(data) is None and _decoded_before(data) is not None


def _was_refused_wrongly(old: OldItem) -> bool:
    if reason_code(old.failure) not in ("image_corrupt", "image_truncated", "not_an_image"):
        return False
    return _decoded_now(old.read(), Limits().max_image_pixels) is not None


def _once(name: str, why: str, affects: Callable[[OldItem], bool]) -> Correction:
    """Return a correction that caches its answers, as a field's columns share the same images."""
    answers: dict[tuple[str, str], bool] = {}

    def remembering(old: OldItem) -> bool:
        key = old.digest, old.failure
        if not old.digest or key not in answers:
            if len(answers) > _MOST_REMEMBERED:
                answers.clear()
            answers[key] = affects(old)
        return answers[key]

    return Correction(name, why, remembering)


_CORRECTIONS = [
    _once("deep-images", "with a deep image that was scaled wrongly", _was_scaled_wrongly),
    _once("cut-images", "with an image whose missing part was filled in", _was_filled_in),
    _once("whole-pixels", "with a whole image that was refused", _was_refused_wrongly),
]


def corrections_of_media(modality: str) -> list[Correction]:
    """Return the corrections for every column that was made from a field of this modality."""
    return _CORRECTIONS if modality == "image" else []
