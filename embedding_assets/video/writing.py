"""Writes a clip as a video file of its own."""

import io
from fractions import Fraction
from itertools import pairwise
from typing import Any

import numpy as np
from PIL import ImageOps

from embedding_assets.core.sample import MICROSECONDS, Span
from embedding_assets.video.base import Video

_TICKS = 90_000
_BT709 = _LIMITED_RANGE = 1


def clip_file(video: Video, span: Span) -> bytes:
    """Return an H.264 MP4 file with exactly the span's frames, upright and with no sound.

    The frames are encoded again, because a copy of the packets could start only at a keyframe.
    """
    import av

    numbers = np.array(video.timeline.shown_in(span))
    times = np.append(video.timeline.times[numbers], span[1])
    stamps = np.rint((times - times[0]) * _TICKS / MICROSECONDS).astype(int).tolist()
    lengths = {start: max(1, end - start) for start, end in pairwise(stamps)}
    with av.open(file := io.BytesIO(), "w", format="mp4") as output:
        stream: Any = output.add_stream("libx264", options={"crf": "16", "preset": "veryfast"})
        codec = stream.codec_context
        codec.thread_count = 1  # The bytes would otherwise depend on the number of cores.
        codec.time_base = stream.time_base = Fraction(1, _TICKS)
        codec.framerate = Fraction(_TICKS * len(numbers), sum(lengths.values())).limit_denominator(
            1001
        )
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range, codec.max_b_frames = _LIMITED_RANGE, 0

        def write(frame: Any) -> None:
            for packet in stream.encode(frame):
                packet.duration = lengths.get(packet.pts, 1)
                output.mux(packet)

        for stamp, picture in zip(stamps, video.frames(numbers), strict=False):
            image = picture.pixels("apply", "white")
            if not codec.is_open:
                codec.width, codec.height = image.size
                codec.pix_fmt = "yuv444p" if image.width % 2 or image.height % 2 else "yuv420p"
            if image.size != (size := (codec.width, codec.height)):
                image = ImageOps.fit(image, size)
            frame = av.VideoFrame.from_ndarray(np.asarray(image), format="rgb24").reformat(
                format=codec.pix_fmt, dst_colorspace="ITU709", dst_color_range="MPEG"
            )
            frame.pts, frame.time_base = stamp, codec.time_base
            write(frame)
        write(None)
    return file.getvalue()
