"""The bucket arithmetic of kohya-ss/sd-scripts."""

import numpy as np
import pytest
from PIL import Image

from embedding_assets.core.errors import SampleError
from embedding_assets.images.buckets import Bucketing, Buckets
from embedding_assets.images.decode import Picture
from embedding_assets.images.transform import Reading
from tests.kit.data import encoded, picture


def prepare(image, buckets, digest="0", random_crop=False):
    pytest.importorskip("cv2")
    opened = Picture(encoded(image, "BMP"), 10**8)
    return Bucketing(buckets, Reading(), False, random_crop)(opened, digest)


@pytest.mark.parametrize(
    ("settings", "size", "bucket", "resized", "ltrb"),
    [
        ({}, (1920, 1080), (1344, 768), (1365, 768), (0, 6, 1344, 762)),
        ({}, (640, 480), (1152, 896), (1195, 896), (0, 16, 1152, 880)),
        ({}, (1000, 1500), (832, 1216), (832, 1248), (10, 0, 820.667, 1216)),
        ({"max": 1024}, (333, 777), (448, 1024), (448, 1045), (4, 0, 442.857, 1024)),
        ({"upscale": False}, (4032, 3024), (1088, 832), (1109, 832), (0, 8, 1088, 824)),
        ({"upscale": False}, (640, 480), (640, 448), (640, 480), (21, 0, 618.333, 448)),
    ],
)
def test_the_trainers_examples(settings, size, bucket, resized, ltrb):
    buckets = Buckets(**{"resolution": 1024, "min": 256, "max": 2048, "step": 64, **settings})
    assert buckets.fit(*size) == (bucket, resized)
    arrays = prepare(Image.new("RGB", size), buckets)
    assert arrays["pixels"].shape == (bucket[1], bucket[0], 3)
    assert arrays["original_size"].tolist() == list(size)
    assert arrays["crop_ltrb"] == pytest.approx(ltrb, abs=1e-3)


def test_the_list_is_sorted_and_holds_both_orientations():
    sizes = Buckets(resolution=200, min=64, max=320, step=64).sizes
    assert sizes == [(64, 320), (128, 256), (192, 192), (256, 128), (320, 64)]


@pytest.mark.parametrize("resolution", [[256, 128], "128,256"])
def test_a_resolution_that_is_not_square_gives_its_area_to_the_buckets(resolution):
    buckets = Buckets(resolution=resolution, min=64, max=256, step=64)
    assert buckets.sizes == [
        (64, 256),
        (128, 128),
        (128, 192),
        (128, 256),
        (192, 128),
        (256, 64),
        (256, 128),
    ]
    shrinking = Buckets(resolution=resolution, upscale=False)
    assert shrinking.fit(1000, 500) == ((256, 128), (256, 128))
    assert Buckets(resolution=[1024, 1024]).settings() == {}


def test_a_listed_size_is_kept_and_a_tie_goes_to_the_first():
    buckets = Buckets(resolution=200, min=128, max=320, step=64)
    assert buckets.fit(300, 200).bucket == (192, 192)  # 1.5 is as far from 1 as from 2.
    same_ratio = Buckets(resolution=256, min=64, max=128, step=64)
    assert same_ratio.fit(256, 256).bucket == (256, 256)
    assert same_ratio.fit(255, 255).bucket == (128, 128)


@pytest.mark.parametrize("size", [(63, 500), (30_000, 70)])
def test_without_upscaling_a_side_under_one_step_fails_the_sample(size):
    with pytest.raises(SampleError, match="image_too_small"):
        Buckets(upscale=False).fit(*size)


def test_a_thin_strip_gives_the_pixels_of_scaling_it_whole():
    image = picture(0, (900, 10))
    pixels = prepare(image, Buckets(resolution=64, min=32, max=128, step=32))["pixels"]
    whole = np.asarray(image.resize((2880, 32), Image.Resampling.LANCZOS))
    np.testing.assert_allclose(pixels, whole[:, 1376:1504].astype(int), atol=1)


def test_a_random_crop_follows_the_digest_and_reaches_every_offset():
    image, buckets = picture(0, (67, 64)), Buckets(resolution=64, min=64, max=64)

    def offset(digest):
        pixels = prepare(image, buckets, digest, random_crop=True)["pixels"]
        (left,) = (x for x in range(4) if (np.asarray(image)[:, x : x + 64] == pixels).all())
        return left

    offsets = [offset(str(number)) for number in range(40)]
    assert set(offsets) == {0, 1, 2, 3}
    assert offsets == [offset(str(number)) for number in range(40)]
