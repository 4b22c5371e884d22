"""Videos, as a kind of media."""

from typing import Any

import numpy as np
import PIL.Image

from embedding_assets.core.large_file import Content
from embedding_assets.core.options import Limits
from embedding_assets.core.sample import Arrays
from embedding_assets.media.base import Media
from embedding_assets.video import open_video
from embedding_assets.video.base import Video
from embedding_assets.video.frames import Frames

_STRIP = Frames(count=4)
_SMALL = 16


class VideoMedia(Media):
    """Opens, probes and previews videos."""

    reads_in_pieces = True

    def rules(self, limits: Limits) -> tuple[object, ...]:
        sizes = limits.max_image_pixels, limits.max_video_pixels
        return *sizes, limits.max_video_seconds, Frames.code_version

    def open(self, content: Content, limits: Limits) -> Video:
        return open_video(content, limits)

    def probe(self, opened: Video, *, decode: bool) -> tuple[Arrays, str]:
        if decode:
            for _ in opened.frames(np.arange(len(opened.timeline.times)), _SMALL):
                pass
        return opened.header(), ""

    def preview(self, content: Content, limits: Limits, side: int) -> Any:
        """Return up to four frames as one picture. Wide frames go in two rows, to appear larger."""
        video, frames = self.open(content, limits), []
        for picture in video.frames(np.unique(_STRIP.choose(video.timeline, None)), side):
            frames.append(picture.pixels("apply", "white"))
        width, height = frames[0].size
        across = len(frames) if 2 * width <= height or len(frames) < 4 else 2
        strip: Any = PIL.Image.new("RGB", (width * across, height * -(-len(frames) // across)))
        for number, frame in enumerate(frames):
            place = number % across * width, number // across * height
            strip.paste(frame.resize((width, height)), place)
        strip.thumbnail((side, side))
        return strip
