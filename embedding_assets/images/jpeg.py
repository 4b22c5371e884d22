"""Decodes JPEGs so that a truncated file raises an error.

libjpeg fills the rest of a scan with grey when it meets a marker too soon, and Pillow hides its
warning. With no marker, libjpeg waits for more data instead, which we can detect. So each scan is
fed to Pillow's own decoder without the marker that ends it. The pixels and the decoding work stay
the same.
"""

import re
from collections.abc import Iterator
from typing import Any

from embedding_assets.images.pillow import Image, ImageFile

SIGNATURE = b"\xff\xd8\xff"
_END_MARKER = b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_START, _END, _SCAN, _PROGRESSIVE, _RESTART_INTERVAL = 0xD8, 0xD9, 0xDA, 0xC2, 0xDD
_CANNOT_WAIT = {0xC3, 0xC9, 0xCA}
"""The markers of lossless and arithmetic-coded frames, whose decoders cannot wait for data."""
_METADATA = {*range(0xE2, 0xEE), 0xEF, 0xFE}
"""The markers of segments that can be dropped. JFIF and Adobe segments stay because they name the
colour space, and EXIF stays because it holds the orientation."""
_READ_AHEAD = b"\xff\x00" * 8
"""Padding after a scan, because libjpeg reads 64 bits ahead. These bytes are not a valid code, so
they can pass for two blocks at most."""


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield each segment's marker, start and end. A scan's segment includes its coded data."""
    # An unfinished download may end in zeros, which would decode.
    size = len(data.rstrip(b"\0") if data.endswith(bytes(16)) else data)
    found, scanned = _MARKER.search(data, 2), False
    while found:
        marker, start = found[0][1], found.start()
        bare = marker in (_START, _END)  # Tables may come first, as an image of their own.
        end = start + 2 + (0 if bare else int.from_bytes(data[start + 2 : start + 4]))
        if (bare and scanned) or end + data.endswith(_END_MARKER) >= size:
            return
        found = _MARKER.search(data, end)
        if marker == _SCAN:
            end, scanned = found.start() if found else size, True
        yield marker, start, end


def without_metadata(data: bytes) -> bytes:
    kept = (data[start:end] for marker, start, end in _segments(data) if marker not in _METADATA)
    return b"".join([b"\xff\xd8", *kept, _END_MARKER])


def load(image: ImageFile.ImageFile, data: bytes) -> None:
    """Decode `image`, which was opened from `data`. Raises OSError unless all of it is there."""
    segments = list(_segments(data))
    if any(marker in _CANNOT_WAIT for marker, _, _ in segments):
        image.load()
        return
    image.load_prepare()
    tile: Any = image.tile[0]
    decoder = Image._getdecoder(image.mode, "jpeg", tile.args, image.decoderconfig)
    try:
        decoder.setimage(image.im, tile.extents)
        whole = _feed(decoder, _pieces(data, segments, len(image.getbands())))
    finally:
        decoder.cleanup()
    image.tile, end = [], max((end for marker, _, end in segments if marker == _SCAN), default=0)
    if whole and not _MARKER.match(data, end):
        # With no end marker, the last block is whole only if other padding gives the same.
        closed = data[:end] + b"\x6a" * 8 + _END_MARKER
        options = *tile.args, *image.decoderconfig
        other = Image.frombytes(image.mode, image.size, closed, "jpeg", *options)
        whole = other.tobytes() == image.tobytes()
    if not whole:
        raise OSError("the JPEG is truncated: its data ends before its last pixel")


def _feed(decoder: Any, pieces: Iterator[bytes]) -> bool:
    """Feed pieces to the decoder, and return whether it reached the last row. A decoder that leaves
    part of a piece unread is waiting for data inside a scan."""
    for piece in pieces:
        used, error = decoder.decode(piece)
        if used < 0 and error < 0:
            raise OSError("the JPEG's data is broken")
        if used < len(piece):
            return bool(used < 0)
    return False


def _pieces(data: bytes, segments: list[tuple[int, int, int]], components: int) -> Iterator[bytes]:
    """Yield each scan, followed by bytes that the decoder skips only if it finished that scan."""
    markers = {marker for marker, _, _ in segments}
    lacking, fed = 64 * components, 0
    for marker, start, end in segments:
        if marker == _SCAN:
            yield data[fed:end] + _READ_AHEAD
            yield b"\0"
            if _RESTART_INTERVAL in markers:  # It also skips bytes on its way to a restart marker.
                yield bytes([0xFF, 0xD0 + len(_RESTART.findall(data, start, end)) % 8, 0])
            fed, lacking = end, lacking - _completed(data, start, _PROGRESSIVE in markers)
            if lacking <= 0:
                yield _END_MARKER


def _completed(data: bytes, start: int, progressive: bool) -> int:
    """Count the coefficients of a block, over all components, that get their last bit in this
    scan."""
    components = data[start + 4]
    first, last, bits = data[start + 5 + 2 * components : start + 8 + 2 * components]
    return components * (64 if not progressive else 0 if bits & 15 else last - first + 1)
