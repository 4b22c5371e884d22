"""Finds the cuts between a video's scenes, by the rule of PySceneDetect's content detector."""

from collections.abc import Iterator

import numpy as np

from embedding_assets.video.base import Video

_SIDE = 128
_FEWEST_FRAMES = 15
_SCALES = np.array([179 / 255, 1, 1])
"""Weights for hue, saturation and value. The usual threshold assumes OpenCV's hue, 0 to 179."""


def scene_starts(video: Video, threshold: float) -> Iterator[int]:
    """Yield the number of each scene's first frame.

    A scene starts where hue, saturation and value change by `threshold` on average.
    """
    start, before = 0, None
    yield start
    for number, picture in enumerate(video.frames(np.arange(len(video.timeline.times)), _SIDE)):
        small = picture.pixels("apply", "white").resize((_SIDE, _SIDE // 2))
        now = np.asarray(small.convert("HSV"), np.int16)
        if before is not None and number - start >= _FEWEST_FRAMES:
            change = np.abs(now - before).mean(axis=(0, 1)) * _SCALES
            if change.mean() >= threshold:
                yield (start := number)
        before = now
