"""The video formats that are read, and how their files are recognised."""

import re

VIDEO_EXTENSIONS = frozenset(
    "3gp avi flv h264 m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv ts webm wmv".split()  # noqa: SIM905
)
DEMUXERS = {
    "mov": "mp4",
    "matroska": "mkv",
    "avi": "avi",
    "mpeg": "mpg",
    "mpegts": "ts",
    "mpegvideo": "mpg",
    "flv": "flv",
    "asf": "wmv",
    "ogg": "ogv",
    "mxf": "mxf",
    "h264": "h264",
    "hevc": "hevc",
}
"""The only FFmpeg demuxers that may open a file, each with its usual extension. Playlist formats
are left out, because they name other files and URLs."""

_SIGNATURE = re.compile(
    rb"(?s).{4}(ftyp|moov|mdat|free|wide|skip)|\x1aE\xdf\xa3|RIFF.{4}AVI |\0\0\0?\x01|FLV\x01"
    rb"|0&\xb2u|OggS|\x06\x0e\+4|(.{4})?G.{187}(.{4})?G"
)


def starts_like_a_video(start: bytes) -> bool:
    """Return whether a file's first 200 bytes match a supported video format."""
    return bool(_SIGNATURE.match(start))


def has_a_video_extension(name: str) -> bool:
    """Return whether a file name or URL ends in a video extension, ignoring any query string."""
    return "." in name and name.partition("?")[0].rpartition(".")[2].lower() in VIDEO_EXTENSIONS
