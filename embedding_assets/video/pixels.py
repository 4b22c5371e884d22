"""Turns a decoded frame into RGB pixels as a player shows them: upright, square and in sRGB."""

from typing import Any

import numpy as np
from av.video.reformatter import VideoReformatter

from embedding_assets.images.pillow import Image

_BT709, _UNTAGGED = 1, 2
_HDR_CURVES = (16, 18)
"""PQ and HLG."""
_QUARTER_TURNS = (
    None,
    Image.Transpose.ROTATE_90,
    Image.Transpose.ROTATE_180,
    Image.Transpose.ROTATE_270,
)


class FrameConverter:
    """Converts the frames of one stream. It keeps FFmpeg's tables from one frame to the next."""

    def __init__(self, pixel_aspect: float, longest_side: int | None) -> None:
        self._aspect, self._longest_side = pixel_aspect, longest_side
        self._reformatter: Any = VideoReformatter()

    def square_size(self, frame: Any) -> tuple[int, int]:
        """Return the frame's width and height in square pixels, before any rotation."""
        return max(1, round(frame.width * self._aspect)), frame.height

    def __call__(self, frame: Any) -> Image.Image:
        size = self.square_size(frame)
        options: dict[str, Any] = {"format": "rgb24", "threads": 1}
        if (scale := (self._longest_side or max(size)) / max(size)) < 1:
            size = max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
            options |= {"width": size[0], "height": size[1], "interpolation": "AREA"}
        is_hd = frame.width >= 1280 or frame.height > 576
        if frame.colorspace == _UNTAGGED and is_hd and not frame.format.is_rgb:
            options["src_colorspace"] = "ITU709"  # As players assume. FFmpeg would take BT.601.
        if frame.color_trc in _HDR_CURVES:
            options |= {"dst_color_trc": _BT709, "dst_color_primaries": _BT709}
        rgb = self._reformatter.reformat(frame, **options)
        plane = rgb.planes[0]
        image = Image.frombuffer(
            "RGB", (rgb.width, rgb.height), plane, "raw", "RGB", plane.line_size
        )
        if image.size != size:
            image = image.resize(size, Image.Resampling.BICUBIC)
        return _upright(image, frame)


def _upright(image: Image.Image, frame: Any) -> Image.Image:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if a * d < b * c:  # A mirror, which `rotation` reads as a turn.
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    turn = _QUARTER_TURNS[round(frame.rotation / 90) % 4]
    return image if turn is None else image.transpose(turn)
