"""An image is kept if all its pixels are there and mean something, whatever else is wrong."""

import io
import re
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from embedding_assets.core.corrections import OldItem
from embedding_assets.images.decode import DecodeError, Picture
from embedding_assets.legacy.images import corrections_of_media
from tests.inputs.scanning import run_source
from tests.kit.data import encoded, picture

NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
PHOTO = Image.blend(picture(0, (64, 48)), Image.fromarray(NOISE), 0.3)
RGB, GREY = np.asarray(PHOTO), np.asarray(PHOTO.convert("L"))
UNIT = GREY / 255
END = b"\xff\xd9"


def pixels(data, draft=None):
    return np.asarray(Picture(data, 10**8).pixels("apply", "white", draft))


def pillows(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def corrections(data, failure=""):
    return [
        c.name
        for c in corrections_of_media("image")
        if c.affects(OldItem(lambda: data, failure, {}))
    ]


def tiff(values, dtype, *, photometric=1, bits=None, deflate=False, planar=False):
    """Written by hand, in the dtype's byte order, with a strip for each plane."""
    dtype = np.dtype(dtype)
    order = ">" if dtype.byteorder == ">" else "<"
    values = (values if dtype.kind == "f" else np.rint(values)).astype(dtype)
    strips = [plane.tobytes() for plane in values.reshape(48, 64, -1).transpose(2, 0, 1)]
    if bits == 12:
        a, b = values.reshape(-1, 2).T
        strips = [np.stack([a >> 4, (a & 15) << 4 | b >> 8, b & 255], 1).astype("u1").tobytes()]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    sizes = [len(strip) for strip in strips]
    tags = {
        256: [64],
        257: [48],
        258: [bits or 8 * dtype.itemsize] * len(strips),
        259: [8 if deflate else 1],
        262: [photometric],
        273: [8 + sum(sizes[:number]) for number in range(len(strips))],
        277: [len(strips)],
        278: [48],
        279: sizes,
        284: [2 if planar else 1],
        339: ["uif".index(dtype.kind) + 1],
    }
    body, table = b"".join(strips), b""
    for tag, numbers in tags.items():
        packed = struct.pack(f"{order}{len(numbers)}H", *numbers)
        if len(packed) > 4:
            body, packed = body + packed, struct.pack(f"{order}I", 8 + len(body))
        table += struct.pack(f"{order}HHI4s", tag, 3, len(numbers), packed)
    header = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(tags)) + table + bytes(4)


def with_corner(values, corner):
    values = values.astype(float)
    values[0, 0] = corner
    return values


DEEP_AND_ALWAYS_RIGHT = {
    "float to 1": tiff(UNIT, "f4"),
    "float to 255": tiff(GREY, "f4"),
    "16 bits": tiff(UNIT * 65535, ">u2", deflate=True),
    "int32 to 65535": tiff(UNIT * 65535, "i4"),
    "8 bits, white is zero": tiff(255 - GREY, "u1", photometric=0),
}
DEEP = {
    "float just over 1": tiff(with_corner(UNIT, 1.002), "f4"),
    "float with a NaN": tiff(with_corner(UNIT, np.nan), "f4"),
    "float with an infinity": tiff(with_corner(UNIT, np.inf), "f4"),
    "float to 65535": tiff(UNIT * 65535, "f4"),
    "float, white is zero": tiff(1 - UNIT, "f4", photometric=0),
    "float, big-endian and compressed": tiff(UNIT, ">f4", deflate=True),
    "portable float map": encoded(Image.fromarray(GREY * np.float32(257)), "PPM"),
    "int32 to 255": tiff(GREY, "i4"),
    "int32, big-endian and compressed": tiff(GREY, ">i4", deflate=True),
    "uint32": tiff(UNIT * (2**32 - 1), "u4"),
    "int16": tiff(UNIT * 32767, ">i2", deflate=True),
    "12 bits": tiff(UNIT * 4095, "u2", bits=12),
    "16 bits, white is zero": tiff((1 - UNIT) * 65535, "u2", photometric=0),
    "one plane, white is zero": tiff(255 - GREY, "u1", photometric=0, planar=True),
}


@pytest.mark.parametrize("name", DEEP | DEEP_AND_ALWAYS_RIGHT)
def test_a_deep_grey_image_is_its_picture(name):
    data = (DEEP | DEEP_AND_ALWAYS_RIGHT)[name]
    np.testing.assert_array_equal(pixels(data)[1:], np.dstack([GREY] * 3)[1:])
    assert corrections(data) == ["deep-images"] * (name in DEEP)


def test_a_deep_tiff_with_a_plane_for_each_colour_is_its_picture():
    data = tiff(RGB * 257.0, "u2", photometric=2, planar=True)
    np.testing.assert_array_equal(pixels(data), RGB)
    assert corrections(data) == ["deep-images"]


UNCLEAR = {
    "-1 to 1": tiff(2 * UNIT - 1, "f4"),
    "high dynamic range": tiff(UNIT * 6, "f4"),
    "one stray value": tiff(with_corner(UNIT, 200), "f4"),
    "tiny": tiff(UNIT / 1e5, "f4"),
    "huge": tiff(UNIT * 1e6, "f4"),
    "no number": tiff(UNIT * np.nan, "f4"),
    "12 bits in int32": tiff(UNIT * 4095, "i4"),
    "Hounsfield units": tiff(UNIT * 4000 - 1024, "i2"),
    "signed bytes": tiff(GREY - 128.0, "i1"),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_an_image_on_no_usual_scale_fails(name):
    with pytest.raises(DecodeError, match=r"^image_unsupported: .*; save it with 8 or 16"):
        pixels(UNCLEAR[name])
    assert corrections(UNCLEAR[name]) == ["deep-images"]


JPEGS = {
    f"{mode} {options}": encoded(PHOTO.convert(mode), quality=90, **options)
    for mode in ("RGB", "L", "CMYK")
    for options in (
        {},
        {"optimize": True},
        {"progressive": True},
        {"restart_marker_blocks": 1},
        {"progressive": True, "restart_marker_blocks": 1},
    )
}


@pytest.mark.parametrize("name", JPEGS)
def test_a_cut_jpeg_with_an_end_marker_is_truncated(name):
    data = JPEGS[name]
    markers = [found.start() for found in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", data)]
    first = data.index(b"\xff\xda") + 20
    for cut in [*range(first, len(data) - 60, 37), *(m for m in markers if first < m)]:
        for draft in (None, 8):
            with pytest.raises(DecodeError, match=r"^image_truncated"):
                pixels(data[:cut] + END, draft)
    assert corrections(data[:-100] + END) == ["cut-images"]


@pytest.mark.parametrize("name", JPEGS)
def test_a_whole_jpeg_has_exactly_pillows_pixels_whatever_libjpeg_warns_of(name):
    data = JPEGS[name]
    scan = data.rindex(b"\xff\xda")
    harmless = [
        data,
        data[:-2] + b"junk before the marker\xff\xff" + END,
        data[:scan] + b"junk" + data[scan:],
        data.replace(b"JFIF\0\x01", b"JFIF\0\x07"),
        data[:2] + b"\xff\xfe\x00\x08\xff\xda\x00\x00" + END + data[2:],
        data + data[:900],
        data[:2] + END + data,
    ]
    for variant in harmless:
        np.testing.assert_array_equal(pixels(variant), pillows(data))
        assert corrections(variant) == []
    drafted = Image.open(io.BytesIO(data))
    drafted.draft(None, (12, 12))
    np.testing.assert_array_equal(pixels(data, 12), np.asarray(drafted.convert("RGB")))


@pytest.mark.parametrize("name", JPEGS)
def test_a_jpeg_may_lack_its_end_marker_but_no_more(name):
    data = JPEGS[name]
    np.testing.assert_array_equal(pixels(data[:-2]), pillows(data))
    assert pixels(data[:-2], 12).shape == (12, 16, 3)
    for rest in (data[:-8], data[: len(data) // 2] + bytes(100_000)):
        with pytest.raises(DecodeError, match=r"^image_truncated"):
            pixels(rest)


def chunk(kind, content, flip=0):
    checksum = zlib.crc32(kind + content) ^ flip
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)


PNG, JPEG = encoded(PHOTO, "PNG"), encoded(PHOTO)
HEAD, PIXELS, TAIL = PNG[:33], PNG[33:-12], PNG[-12:]
LONG = zlib.compress(b"<li>abc</li>" * 100_000)
ODD_METADATA = {
    "large profile": encoded(PHOTO, "PNG", icc_profile=bytes(1_200_000)),
    "large XMP": HEAD + chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LONG) + PIXELS + TAIL,
    "large text at the end": HEAD + PIXELS + chunk(b"zTXt", b"workflow\0\0" + LONG) + TAIL,
    "wrong checksum": HEAD + chunk(b"tEXt", b"Author\0me", flip=1) + PIXELS + TAIL,
    "short chunk": HEAD + chunk(b"pHYs", b"\0") + PIXELS + TAIL,
    "cut in a last text": HEAD + PIXELS + chunk(b"tEXt", b"Comment\0" + bytes(99))[:50],
    "short JPEG profile": JPEG[:2] + b"\xff\xe2\x00\x0eICC_PROFILE\0" + JPEG[2:],
    "no end marker": JPEG[:-2],
}


@pytest.mark.parametrize("name", ODD_METADATA)
def test_metadata_never_fails_whole_pixels(name):
    data = ODD_METADATA[name]
    np.testing.assert_array_equal(pixels(data), RGB if data[1:4] == b"PNG" else pillows(JPEG))
    assert corrections(data, "image_corrupt: as it was") == ["whole-pixels"]


def test_the_orientation_in_a_large_xmp_is_applied():
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "<li/>" * 400_000 + 'tiff:Orientation="3"', zip=True)
    np.testing.assert_array_equal(pixels(encoded(PHOTO, "PNG", pnginfo=notes)), RGB[::-1, ::-1])


def test_a_png_whose_stream_was_closed_early_is_truncated_and_a_black_one_is_not():
    def with_rows(count):
        return HEAD + chunk(b"IDAT", zlib.compress(bytes(count * (1 + 64 * 3)))) + TAIL

    np.testing.assert_array_equal(pixels(with_rows(48)), np.zeros_like(RGB))
    with pytest.raises(DecodeError, match=r"^image_truncated"):
        pixels(with_rows(47))
    assert [corrections(with_rows(count)) for count in (47, 48)] == [["cut-images"], []]


@pytest.mark.parametrize("failure", ["", "image_truncated: as it was"])
def test_no_correction_touches_what_is_as_broken_as_before(failure):
    for data in (b"", b"II*\0junk", b"Pf", b"<html>", JPEG[:-200], JPEG[:9], PNG[:999], HEAD):
        assert corrections(data, failure) == []


def test_a_failure_that_no_correction_concerns_costs_no_read():
    old = OldItem(pytest.fail, "image_too_large: 9x9", {})
    assert not any(correction.affects(old) for correction in corrections_of_media("image"))


def test_a_run_gives_each_its_outcome(project):
    files = {
        "half.jpg": JPEG[:-200] + END,
        "profile.png": ODD_METADATA["large profile"],
        "signed.tif": UNCLEAR["-1 to 1"],
    }
    for name, data in files.items():
        project.write(f"in/{name}", data)
    run_source(project, "folder", "in")
    codes = {key: reason.partition(":")[0] for key, (_, reason) in project.outcomes().items()}
    assert codes == dict(zip(files, ["image_truncated", "", "image_unsupported"], strict=True))
