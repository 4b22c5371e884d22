"""Decodes videos, chooses their frames, and cuts them into clips. PyAV is imported lazily."""

import importlib.util

from embedding_assets.core.errors import PipelineError, install_hint
from embedding_assets.core.large_file import Content, as_stream
from embedding_assets.core.options import Limits
from embedding_assets.images.decode import starts_like_an_image
from embedding_assets.video.animation import Animation
from embedding_assets.video.base import Timeline, Video

NO_LIMITS = Limits(max_image_pixels=1 << 62, max_video_pixels=1 << 29, max_video_seconds=1e9)
"""Limits for reopening a video that has already passed its pipeline's own limits."""


def require_pyav() -> None:
    if importlib.util.find_spec("av") is None:
        raise PipelineError(f"Reading videos needs PyAV; {install_hint('video')}.")


def open_video(content: Content, limits: Limits, timeline: Timeline | None = None) -> Video:
    """Open a video by its content, whatever its name. A still image is a video of one frame.

    Pass a `timeline` found earlier to avoid decoding a file whose packets have no reliable times.
    """
    if starts_like_an_image(as_stream(content).read(16) or b""):
        return Animation(as_stream(content).read() or b"", limits, timeline)
    require_pyav()
    from embedding_assets.video.container import Container

    return Container(content, limits, timeline)
