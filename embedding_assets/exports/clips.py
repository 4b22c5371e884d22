"""Gives an export each clip's own MP4 file, and the clip's position in its video."""

from collections.abc import Callable
from functools import partial

from embedding_assets.core.errors import EmbeddingAssetsError, SampleError
from embedding_assets.core.sample import MICROSECONDS, Sample
from embedding_assets.store.reader import KeptSample
from embedding_assets.video import NO_LIMITS, open_video
from embedding_assets.video.base import Timeline, Video
from embedding_assets.video.writing import clip_file


def place_of(sample: Sample, field: str, number: int) -> tuple[int, float, float]:
    """Return an item's number, start and end: in seconds for a clip, in characters for a text."""
    start, end = sample.span(field, number)
    if field in sample.texts:
        return number, start, end
    return number, start / MICROSECONDS, end / MICROSECONDS


def clip_files(kept: KeptSample, field: str) -> Callable[[int], bytes]:
    """Open the sample's video. Return a function that gives a clip's MP4 file by its number."""
    whole = kept.shard.fields[field].file_field
    timeline = Timeline.of_header(kept.shard.header_arrays(kept.key, whole))
    video = open_video(kept.shard.content_of(kept.sample.images[whole]), NO_LIMITS, timeline)
    return partial(_clip_file, kept, field, video)


def _clip_file(kept: KeptSample, field: str, video: Video, number: int) -> bytes:
    try:
        return clip_file(video, kept.sample.span(field, number))
    except SampleError as error:
        raise EmbeddingAssetsError(
            f"Clip {number} of {kept.key!r} cannot be written ({error}). Replace or remove that "
            "video, and run again."
        ) from None
