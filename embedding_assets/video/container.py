"""Reads video files with PyAV, decoding only the packets that the wanted frames depend on.

The reader never seeks, because a seek lands on the wrong frame in several formats. Reading past
packets costs little compared with decoding them.
"""

from array import array
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import dropwhile
from typing import Any

import av
import numpy as np

from embedding_assets.core.large_file import Content, as_stream
from embedding_assets.core.options import Limits
from embedding_assets.core.sample import Array
from embedding_assets.images.decode import DecodeError, Picture
from embedding_assets.video.base import Timeline, Video
from embedding_assets.video.formats import DEMUXERS, starts_like_a_video
from embedding_assets.video.packets import PacketIndex
from embedding_assets.video.pixels import FrameConverter

_OPTIONS = {"format_whitelist": ",".join(DEMUXERS), "protocol_whitelist": "none"}
_INDEXED_FORMATS = ("mov", "matroska")
_INDEXED_CODECS = ("h264", "hevc", "vp9", "av1", "prores", "mjpeg")
_SLACK_SECONDS = 0.3
"""How long before its declared duration a file may end without counting as truncated."""
_LONGEST_STEP_SECONDS = 10
"""A longer jump between two frames of a broadcast stream means that its clock was reset."""


class Container(Video):
    """A video file, such as an MP4 or a WebM, opened with PyAV."""

    def __init__(self, content: Content, limits: Limits, timeline: Timeline | None) -> None:
        super().__init__(limits)
        self._content, self._index = content, None
        self._has_full_header = self._first_bytes()[4:8] == b"ftyp"
        with self._opened() as (file, stream):
            self._format = file.format.name.partition(",")[0]
            self._check_size(stream.codec_context.width, stream.codec_context.height)
            self._check_length(declared := self._declared_seconds(file, stream))
            self._index, last_lasts = self._read_packets(file, stream, declared)
            tick = float(stream.time_base)
        is_webm = self._format == "matroska" and b"webm" in self._first_bytes()
        self.extension = "webm" if is_webm else DEMUXERS[self._format]
        if self._index is not None:
            seconds = self._index.stamps[self._index.shown] * tick
            self.timeline = self._timeline_of(seconds, last_lasts)
        else:
            self.timeline = timeline or self._timeline_of(self._times_by_decoding(), 0)

    def _first_bytes(self) -> bytes:
        return as_stream(self._content).read(200) or b""

    @contextmanager
    def _opened(self, *, strict: bool = True, probe: bool = False) -> Iterator[tuple[Any, Any]]:
        """Open the file and its first video stream, and turn FFmpeg's errors into reasons.

        FFmpeg hides most damage unless it is told to stop at any fault. But some cameras write
        H.264 with harmless faults, so without `strict` that decoder only marks the damaged frames.

        FFmpeg also decodes a few frames to learn about a stream. An MP4 file's header says enough,
        so that is skipped unless `probe` is set.
        """
        try:
            file: Any = av.open(
                as_stream(self._content),
                options={"skip_frame": "all"} if self._has_full_header and not probe else {},
                container_options=_OPTIONS,
                metadata_errors="replace",
            )
        except (av.FFmpegError, ValueError) as error:
            raise self._why_it_does_not_open(error) from None
        try:
            with file:
                cover = av.stream.Disposition.attached_pic
                stream = next((s for s in file.streams.video if not s.disposition & cover), None)
                if stream is None:
                    raise DecodeError(
                        "not_a_video", "it has no video stream, only sound or a cover"
                    )
                if (codec := stream.codec_context) is None:
                    raise DecodeError("video_unsupported", "FFmpeg has no decoder for its codec")
                # FFmpeg's threads hide errors, and other videos use the cores.
                codec.thread_count = 1
                # The limit leaves room for the padding of FFmpeg's buffers.
                most = str(min(2 * self._limits.max_video_pixels + 65536, 1 << 30))
                stops = {"err_detect": "explode"} if strict or codec.name != "h264" else {}
                codec.options = {"max_pixels": most, **stops}
                yield file, stream
        except av.FFmpegError as error:
            raise DecodeError("video_corrupt", f"FFmpeg says: {error.strerror}") from None

    def _why_it_does_not_open(self, error: Exception) -> DecodeError:
        if not starts_like_a_video(start := self._first_bytes()):
            if start.lstrip().startswith(b"<"):
                return DecodeError("not_a_video", "it holds HTML or XML, as a failed download does")
            return DecodeError("not_a_video", "its bytes match no supported video format")
        said = getattr(error, "strerror", error)
        return DecodeError("video_corrupt", f"it is cut short or its header is damaged ({said})")

    def _declared_seconds(self, file: Any, stream: Any) -> float:
        """Return the duration in the file's header, or 0 for a format that only estimates it."""
        if self._format == "avi":
            return float(stream.frames * stream.time_base)
        if self._format == "mov":
            return float((stream.duration or 0) * stream.time_base)
        return (file.duration or 0) / av.time_base if self._format in ("matroska", "flv") else 0

    def _read_packets(
        self, file: Any, stream: Any, declared: float
    ) -> tuple[PacketIndex | None, float]:
        """Read every packet without decoding it, and refuse a file that ends too early.

        Returns the index, if the format allows one, and for how long the last frame is shown.
        """
        stamps, durations, kinds, others_end = array("q"), array("q"), bytearray(), 0.0
        codec = stream.codec_context.codec.canonical_name
        has_stamps = self._format in _INDEXED_FORMATS and codec in _INDEXED_CODECS
        # These declare the duration of their longest stream, which may be the sound.
        for packet in file.demux(*[stream] * (self._format not in ("matroska", "flv"))):
            if not packet.size:
                continue
            if packet.is_corrupt and self._format != "mpegts":  # There, it also marks a join.
                raise DecodeError("video_truncated", "its last packet is cut short")
            stamp = packet.dts if packet.pts is None else packet.pts
            if packet.stream_index != stream.index:
                end = ((stamp or 0) + (packet.duration or 0)) * float(packet.time_base)
                others_end = max(others_end, end)
                continue
            has_stamps &= packet.pts is not None
            stamps.append(stamp or 0)
            durations.append(packet.duration or 0)
            kinds.append(packet.is_keyframe + 2 * packet.is_discard)
        if not stamps:
            raise DecodeError("video_truncated", "it ends before its first frame")
        times, flags, tick = np.array(stamps), np.array(kinds), float(stream.time_base)
        last_lasts = durations[times.argmax()] * tick
        end = max(times.max() * tick + last_lasts, others_end) - min(times.min() * tick, 0)
        longest_step = np.diff(np.sort(times)).max(initial=0) * tick
        if end + longest_step + _SLACK_SECONDS < declared:
            raise DecodeError("video_truncated", f"it ends after {end:.1f} s of {declared:.1f} s")
        # Some files stamp reordered frames in the order in which they are stored.
        if has_stamps and (np.diff(times) > 0).all():
            with self._opened(probe=True) as (_, probed):
                has_stamps = not probed.codec_context.has_b_frames
        index = PacketIndex.of(times, flags & 1, flags >= 2) if has_stamps else None
        return index, last_lasts

    def _every_frame(self, file: Any, stream: Any) -> Iterator[Any]:
        """Decode all frames from the first keyframe on. A recording may start between two
        keyframes, with packets that cannot be decoded."""
        for packet in dropwhile(lambda p: p.size and not p.is_keyframe, file.demux(stream)):
            yield from packet.decode()

    def _times_by_decoding(self) -> Array:
        times, offset = array("d"), 0.0
        with self._opened(strict=False) as (file, stream):
            step = 1 / float(stream.guessed_rate or 25)
            for frame in self._every_frame(file, stream):
                _refuse_if_damaged(frame)
                expected = times[-1] + step if times else 0.0
                time = expected if frame.pts is None else frame.time + offset
                has_jumped = times and not 0 < time - times[-1] <= _LONGEST_STEP_SECONDS
                if has_jumped and self._format.startswith("mpeg"):
                    time, offset = expected, offset + expected - time
                times.append(time)
                self._check_length(time - times[0])
        return np.sort(times)

    def frames(
        self, numbers: Array, longest_side: int | None = None
    ) -> Generator[Picture, None, None]:
        done = 0
        # Some keyframes depend on earlier frames after all, which only decoding shows.
        with suppress(DecodeError), closing(self._attempt(numbers, longest_side, False)) as found:
            for picture in found if self._index is not None else ():
                yield picture
                done += 1
        if done < len(numbers):
            if self._index is not None:  # Without one, finding the times has checked every frame.
                with self._opened(strict=False) as (file, stream):
                    needed = self._index.needed_for(numbers, from_the_start=True)
                    for frame in _decode_needed(file, stream, needed, None):
                        _refuse_if_damaged(frame)
            yield from self._attempt(numbers[done:], longest_side, True)

    def _attempt(
        self, numbers: Array, longest_side: int | None, from_the_start: bool
    ) -> Generator[Picture, None, None]:
        with self._opened(strict=not from_the_start) as (file, stream):
            convert = None
            frames: Iterator[tuple[int, Any]]
            if (index := self._index) is None:
                wanted, frames = numbers, enumerate(self._every_frame(file, stream))
            else:
                wanted = index.stamps[index.shown[numbers]]
                needed = index.needed_for(numbers, from_the_start=from_the_start)
                only = None if from_the_start else set(wanted.tolist())
                frames = ((f.pts, f) for f in _decode_needed(file, stream, needed, only))
            for name, number in zip(wanted.tolist(), numbers.tolist(), strict=True):
                if (frame := next((f for own, f in frames if own == name), None)) is None:
                    raise DecodeError("video_corrupt", f"its frame {number} cannot be decoded")
                _refuse_if_damaged(frame)
                if (
                    convert is None
                ):  # The codec knows the pixels' shape once it has decoded a frame.
                    shape = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio
                    convert = FrameConverter(float(shape or 1), longest_side)
                self._check_size(*convert.square_size(frame))
                yield Picture.of_pixels(convert(frame))


def _decode_needed(file: Any, stream: Any, needed: Array, only: set[int] | None) -> Iterator[Any]:
    """Decode the needed packets. Frames that are not in `only` may be passed over."""
    codec, is_running = stream.codec_context, False
    skips = only is not None and codec.name == "h264"
    packets = (packet for packet in file.demux(stream) if packet.size)
    for is_needed, packet in zip(needed.tolist(), packets, strict=False):
        if is_needed:
            if skips:  # No other frame depends on one that is not a reference.
                codec.skip_frame = "DEFAULT" if packet.pts in (only or ()) else "NONREF"
            yield from codec.decode(packet)
        elif is_running:
            yield from codec.decode(None)
            codec.flush_buffers()
        is_running = is_needed
    yield from codec.decode(None)


def _refuse_if_damaged(frame: Any) -> None:
    if frame.is_corrupt:
        raise DecodeError("video_corrupt", "a frame has missing or damaged parts")
