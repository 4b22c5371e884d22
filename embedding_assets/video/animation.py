"""Reads a still or animated image, such as a GIF or a WebP, as a video, with Pillow."""

import io
from collections.abc import Generator, Iterator
from contextlib import contextmanager

import numpy as np

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.core.options import Limits
from embedding_assets.core.sample import Array
from embedding_assets.images.decode import DecodeError, Picture
from embedding_assets.images.pillow import Image
from embedding_assets.video.base import Timeline, Video

_ANIMATED = ("gif", "webp", "png", "avif")
_SHORTEST_MILLISECONDS, _IN_PLACE_OF_SHORTER = 11, 100
"""Browsers show a frame for a tenth of a second if its file gives it next to no time."""


class Animation(Video):
    """An image file opened as a video. A still image has one frame and a duration of zero."""

    def __init__(self, data: bytes, limits: Limits, timeline: Timeline | None) -> None:
        super().__init__(limits)
        self._data, self._still = data, Picture(data, limits.max_image_pixels)
        self.extension = self._still.extension
        self.timeline = timeline or self._read_timeline()

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            with Image.open(io.BytesIO(self._data)) as image:
                yield image
        except (MemoryError, EmbeddingAssetsError):
            raise
        except Exception as error:  # Pillow's decoders raise many kinds on bad bytes.
            code = "video_truncated" if "truncated" in str(error).lower() else "video_corrupt"
            raise DecodeError(code, str(error)) from None

    def _read_timeline(self) -> Timeline:
        times, lasts = [0.0], 0.0
        if self.extension in _ANIMATED:
            with self._opened() as image:
                count = getattr(image, "n_frames", 1)
                for number in range(count if count > 1 else 0):
                    self._check_size(*image.size)
                    image.seek(number)
                    image.load()
                    stated = image.info.get("duration", 0)
                    lasts = stated if stated >= _SHORTEST_MILLISECONDS else _IN_PLACE_OF_SHORTER
                    times.append(times[-1] + lasts / 1000)
                    self._check_length(times[-1])
        return self._timeline_of(np.array(times[:-1] or times), lasts / 1000)

    def frames(
        self, numbers: Array, longest_side: int | None = None
    ) -> Generator[Picture, None, None]:
        if len(self.timeline.times) == 1:
            self._still.load()
            yield self._still
            return
        with self._opened() as image:
            for number in numbers.tolist():
                image.seek(number)
                frame = image.convert("RGBA" if image.has_transparency_data else "RGB")
                yield Picture.of_pixels(frame)
