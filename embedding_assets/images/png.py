"""Decodes PNGs so that missing pixels raise an error, while damaged metadata does not."""

import zlib
from collections.abc import Iterator

from embedding_assets.images.pillow import ImageFile

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_FOR_PIXELS = (b"tRNS", b"acTL", b"fcTL", b"fdAT")
_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_WITH_AN_ORIENTATION = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield each chunk's type, start and end."""
    start = len(SIGNATURE)
    while (kind := data[start + 4 : start + 8]).isalpha():
        end = start + 12 + int.from_bytes(data[start : start + 4])
        yield kind, start, end
        start = end


def without_metadata(data: bytes) -> bytes:
    """Remove all metadata chunks but those that may hold the orientation. Pillow would refuse the
    whole file for one large or damaged chunk."""
    kept, end = [SIGNATURE], len(SIGNATURE)
    for kind, start, end in _chunks(data):
        if kind[:1].isupper() or kind in _FOR_PIXELS:
            kept.append(data[start:end])
        elif end <= len(data) and (
            kind == b"eXIf" or (kind in _TEXTS and data.startswith(_WITH_AN_ORIENTATION, start + 8))
        ):
            kept += data[start : end - 4], zlib.crc32(data[start + 4 : end - 4]).to_bytes(4)
    return b"".join([*kept, data[end:]])


def load(image: ImageFile.ImageFile, data: bytes) -> None:
    """Decode `image`, and raise if its data stream ends early. Pillow would leave the rest
    black."""
    image.load()
    width, height = image.size
    if any(image.crop((0, height - 1, width, height)).tobytes()):
        return
    bits = data[24] * {2: 3, 4: 2, 6: 4}.get(data[25], 1)
    lacking, stream = height * (1 + (width * bits + 7) // 8), zlib.decompressobj()
    for kind, start, end in _chunks(data):
        if kind == b"IDAT" and lacking:
            lacking -= len(stream.decompress(data[start + 8 : end - 4], lacking))
    if lacking and stream.eof:
        raise OSError("the PNG is truncated: its data ends before its last pixel")
