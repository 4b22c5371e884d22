"""Every kind of image becomes the RGB pixels that a viewer shows, or fails with its reason."""

import io
import subprocess
import sys
import warnings

import numpy as np
import pytest
from PIL import Image, ImageFile

from embedding_assets.images import decode
from embedding_assets.images.buckets import Bucketing, Buckets
from embedding_assets.images.decode import DecodeError, Picture
from embedding_assets.images.transform import Reading, Transform
from tests.kit import reference
from tests.kit.data import encoded, jpeg, picture, read_tars

UPRIGHT = np.asarray(picture(0, (96, 64)))
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}
"""What a camera stores under each EXIF orientation."""


def needs_heic():
    pytest.importorskip("pillow_heif").register_heif_opener()


def turned(orientation, kind):
    if kind == "HEIF":
        needs_heic()
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(Image.fromarray(STORED[orientation]), kind, exif=exif.tobytes(), quality=95)


def pixels(data):
    return np.asarray(Picture(data, 10**8).pixels("apply", "white"))


def assert_looks_like(actual, expected, within=4):
    assert (actual.shape, actual.dtype) == (expected.shape, np.uint8)
    assert np.abs(actual.astype(int) - expected).mean() <= within


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_out_upright(kind, orientation):
    assert_looks_like(pixels(turned(orientation, kind)), UPRIGHT)


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_tiff_comes_out_upright_with_its_size(orientation, compression):
    stored = Image.fromarray(STORED[orientation])
    data = encoded(stored, "TIFF", tiffinfo={0x0112: orientation}, compression=compression)
    np.testing.assert_array_equal(pixels(data), UPRIGHT)
    assert decode.upright_size(*Picture(data, 10**8).header()["geometry"], "apply") == (96, 64)


@pytest.mark.parametrize("orientation", STORED)
def test_an_image_is_upright_before_its_bucket_is_chosen(orientation):
    pytest.importorskip("cv2")
    bucket = Bucketing(Buckets(resolution=64, min=32, max=128, step=16), Reading(), False, False)
    made, plain = (bucket(Picture(turned(o, "PNG"), 10**8), "0") for o in (orientation, 1))
    assert made["original_size"].tolist() == [96, 64]
    np.testing.assert_equal(made, plain)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bit_grey_is_scaled(kind):
    image = Image.fromarray(np.array([[0, 257 * 10, 257 * 128, 65535]], np.uint16))
    assert pixels(encoded(image, kind)).tolist() == [[[grey] * 3 for grey in (0, 10, 128, 255)]]


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_is_not_inverted(kind):
    red_ink = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    assert_looks_like(pixels(encoded(red_ink, kind)), np.full((8, 8, 3), (255, 0, 0)), 1)


def palette():
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette([200, 10, 20, 0, 0, 90])
    return image


def png(values, dtype=np.uint8, **options):
    return encoded(Image.fromarray(np.array([values], dtype)), "PNG", **options)


WHITE = [255, 255, 255]
MODES = {
    "palette": (encoded(palette(), "PNG"), [[200, 10, 20], [0, 0, 90]]),
    "1-bit": (png([False, True], bool), [[0, 0, 0], WHITE]),
    "RGBA": (png([[9, 9, 9, 0], [0, 0, 255, 51]]), [WHITE, [204, 204, 255]]),
    "LA": (png([[9, 0], [0, 51]]), [WHITE, [204, 204, 204]]),
    "clear palette": (encoded(palette(), "PNG", transparency=0), [WHITE, [0, 0, 90]]),
    "clear GIF": (encoded(palette(), "GIF", transparency=0), [WHITE, [0, 0, 90]]),
    "clear 16-bit": (png([257, 514], np.uint16, transparency=257), [WHITE, [2, 2, 2]]),
}


@pytest.mark.parametrize("mode", MODES)
def test_other_modes_become_rgb_and_transparency_is_blended_on_white(mode):
    data, expected = MODES[mode]
    assert pixels(data).tolist() == [expected]


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_gives_its_first_frame(kind):
    data = encoded(picture(0, (96, 64)), kind, save_all=True, append_images=[picture(1, (96, 64))])
    assert_looks_like(pixels(data), UPRIGHT, 6)


def test_heic_without_its_extra_names_the_extra(monkeypatch):
    monkeypatch.setattr(decode, "reads_heic", lambda: False)
    monkeypatch.setattr(decode, "_formats", lambda: ("JPEG", "PNG"))
    with pytest.raises(DecodeError, match=r"it is HEIC; install the `heic` extra"):
        pixels(turned(1, "HEIF"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP"])
@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
def test_an_image_cut_short_is_never_filled_in(kind, share):
    data = turned(6, kind)
    with pytest.raises(DecodeError):
        pixels(data[: int(len(data) * share)])


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_download_that_left_its_second_half_blank_is_never_filled_in(kind):
    data = turned(6, kind)
    with pytest.raises(DecodeError):
        pixels(data[: len(data) * 2 // 3].ljust(len(data), b"\0"))


def test_padding_after_a_whole_jpeg_is_harmless():
    np.testing.assert_array_equal(pixels(jpeg(0) + bytes(4096)), pixels(jpeg(0)))


@pytest.mark.parametrize("cache_pixels", [True, False])
def test_a_dirty_folder_is_embedded_by_content_and_bad_files_fail(project, models, cache_pixels):
    needs_heic()
    upright = Image.fromarray(UPRIGHT)
    lossy = {f"{kind}.jpg": encoded(upright, kind) for kind in ("WEBP", "AVIF", "GIF", "HEIF")}
    exact = {
        "png.jpg": (encoded(upright, "PNG"), upright),
        "tiff.tif": (encoded(upright, "TIFF"), upright),
        "turned.png": (turned(6, "PNG"), upright),
        "dot.png": (png([[9, 80, 200]]), Image.new("RGB", (32, 32), (9, 80, 200))),
        "strip.png": (encoded(picture(2, (10_000, 3)), "PNG"), picture(2, (10_000, 3))),
    }
    bad = {
        "empty.jpg": (b"", "image_empty"),
        "cut.jpg": (jpeg(1)[:-200], "image_truncated"),
        "page.jpg": (b"<!DOCTYPE html><title>404</title>", "not_an_image: it holds HTML"),
    }
    for name, data in (lossy | {name: data for name, (data, _) in (exact | bad).items()}).items():
        project.write(f"in/{name}", data)
    result = project.configure(
        source={"kind": "folder", "path": "in"},
        preprocess={"cache_pixels": cache_pixels},
        image_embeddings={"dino": {"model": models.dino}},
        exports={"tars": {"kind": "webdataset", "path": "shards"}},
    ).run()

    assert (result["kept"], result["failed"]) == (9, 3)
    data, outcomes = project.data(), project.outcomes()
    shown = {name: project / "in" / name for name in lossy} | {n: i for n, (_, i) in exact.items()}
    for name, image in shown.items():
        expected = reference.image_vector(models.dino, image)
        within = 0.02 if name == "strip.png" else 1e-4  # It is resized only where the crop falls.
        np.testing.assert_allclose(
            data.get(name, "dino/image"), expected, atol=within, err_msg=name
        )
    for name, (_, reason) in bad.items():
        assert outcomes[name][1].startswith(reason)
        with pytest.raises(KeyError):
            data.get(name, "dino/image")
    assert read_tars(project / "shards")["png.jpg"]["jpg"] == exact["png.jpg"][0]


def test_a_program_that_uses_us_keeps_its_own_pillow_settings():
    program = """
import sys, warnings
import numpy
from PIL import Image, ImageFile, PngImagePlugin

def settings():
    limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
    return limits, ImageFile.LOAD_TRUNCATED_IMAGES, warnings.filters[:], "HEIF" in Image.OPEN

def watch(*_):
    assert settings() == before

ImageFile.LOAD_TRUNCATED_IMAGES = True
before = settings()
from embedding_assets.images.decode import Picture
sys.setprofile(watch)  # As another thread would see them, at every call.
image = Picture(sys.stdin.buffer.read(), 10**8).pixels("apply", "white")
assert isinstance(image, Image.Image)
"""
    done = subprocess.run([sys.executable, "-c", program], input=jpeg(0), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "HEIF"])
def test_the_hosts_pillow_settings_do_not_change_our_results(monkeypatch, kind):
    data = turned(1, kind)
    expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))[8:56, 24:72]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    made = Transform(resize=64, crop=48)(Picture(data, 10**8), "")
    np.testing.assert_array_equal(made["pixels"], expected)
    with pytest.raises(DecodeError):
        pixels(data[: len(data) * 3 // 4])


def test_odd_metadata_is_no_error_for_a_host_that_makes_warnings_errors():
    data = encoded(picture(0), exif=b"Exif\0\0II*\0\x08\0\0\0\x05\0cut")
    with warnings.catch_warnings(action="error"):
        with pytest.raises(UserWarning):
            Image.open(io.BytesIO(data))
        np.testing.assert_array_equal(pixels(data), pixels(jpeg(0)))
