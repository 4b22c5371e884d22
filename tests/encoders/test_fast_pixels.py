"""The SIMD resize and nvJPEG: close to Pillow, recorded, and never under a named precision."""

import io
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from embedding_assets.compute.device import Device
from embedding_assets.encoders.models.vision import VisionModel
from embedding_assets.images import simd
from embedding_assets.images.decode import Picture
from embedding_assets.images.transform import SimdTransform
from tests.kit.data import encoded
from tests.kit.project import computed

pytestmark = pytest.mark.skipif(not simd.is_available(), reason="no wheel for this platform")


def harsh(seed, width, height):
    """Black and white blocks under noise, on which kernels overshoot most."""
    chance = np.random.default_rng(seed)
    blocks = Image.fromarray(chance.integers(0, 2, (40, 40, 3), np.uint8) * 255)
    pixels = np.array(blocks.resize((width, height), Image.Resampling.NEAREST))
    pixels[: height // 2] = chance.integers(0, 256, pixels[: height // 2].shape)
    return Image.fromarray(pixels)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "nearest"])
def test_it_is_within_two_grey_levels_of_pillow(interpolation):
    chance, differences = np.random.default_rng(0), []
    sizes = [*chance.integers(200, 1200, (16, 2)).tolist(), (2000, 1500), (30, 4000), (4000, 30)]
    for seed, size in enumerate(sizes):
        image, target = harsh(seed, *size), chance.integers(16, 520, 2).tolist()
        transform = SimdTransform(resize=target[::-1], crop="none", interpolation=interpolation)
        picture = Picture(encoded(image, "BMP"), 10**8)
        expected = np.asarray(image.resize(target, Image.Resampling[interpolation.upper()]))
        differences.append(np.abs(transform(picture, "")["pixels"] - expected.astype(int)).max())
    assert max(differences) in ((0,) if interpolation == "nearest" else (1, 2))


class Seen:
    """A pipeline whose encoders store their input's pixels."""

    def __init__(self, project, models, monkeypatch):
        self.project, self.model = project, models.dino
        for number in range(4):
            project.write(f"img/{number}.jpg", encoded(harsh(number, 500, 400), "JPEG"))
        monkeypatch.setattr(
            VisionModel, "forward", lambda _, b: {"embedding": b["pixels"].flatten(1).float()}
        )

    def run(self, precisions, **sections):
        transform = {"resize": 112, "crop": 112, "interpolation": "bicubic"}
        encoders = {
            p: {"model": self.model, "precision": p, "transform": transform} for p in precisions
        }
        source = {"kind": "folder", "path": "img"}
        return self.project.configure(source=source, image_embeddings=encoders, **sections).run()

    def distance(self, encoder, keys=range(4)):
        """The most grey levels from Pillow."""
        data, worst = self.project.data(), 0
        for key in keys:
            image = Image.open(self.project / f"img/{key}.jpg").convert("RGB")
            expected = image.resize((140, 112), Image.Resampling.BICUBIC).crop((14, 0, 126, 112))
            stored = data.get(f"{key}.jpg", f"{encoder}/image")
            worst = max(worst, np.abs(stored - np.asarray(expected).reshape(-1)).max())
        return worst

    def recorded(self, encoder):
        with self.project.graph() as graph:
            return graph.encoders[encoder].metadata("00000")


@pytest.fixture
def seen(project, models, monkeypatch):
    return Seen(project, models, monkeypatch)


@pytest.mark.parametrize("cache_pixels", [True, False])
def test_only_auto_uses_it_and_no_store_goes_stale(seen, monkeypatch, cache_pixels):
    seen.run(["auto"], preprocess={"cache_pixels": cache_pixels})
    assert (seen.distance("auto"), seen.recorded("auto")["resize"]) == (1, "simd")
    with monkeypatch.context() as patch:
        patch.setattr(simd, "is_available", lambda: False)
        assert seen.project.plan()["stale_shards"] == []

    assert computed(seen.run(["auto", "float32"])) == {"auto/image": 0, "float32/image": 4}
    assert seen.distance("float32") == 0
    assert "resize" not in seen.recorded("float32")


def test_nvjpeg_takes_plain_jpegs_and_the_cpu_the_rest(seen, monkeypatch):
    """With Pillow standing in for the GPU's decoder."""
    given = []

    def decode_jpeg(files, mode, device):
        given.extend(bytes(file.numpy()) for file in files)
        if refused in given[-len(files) :]:
            raise RuntimeError("nvjpegDecodeBatched failed")
        images = (Image.open(io.BytesIO(data)).convert(mode) for data in given[-len(files) :])
        return [torch.from_numpy(np.array(image)).permute(2, 0, 1) for image in images]

    project = seen.project
    refused = (project / "img/1.jpg").read_bytes()
    project.write("img/2.jpg", encoded(harsh(2, 500, 400), "PNG"))
    project.write("img/4.jpg", refused[:-2000])
    stand_in = SimpleNamespace(decode_jpeg=decode_jpeg, ImageReadMode=SimpleNamespace(RGB="RGB"))
    monkeypatch.setitem(sys.modules, "torchvision.io", stand_in)
    monkeypatch.setattr(Device, "decodes_jpeg", True)
    result = seen.run(
        ["auto"], preprocess={"cache_pixels": False}, compute={"nvjpeg": True, "workers": 1}
    )
    assert result["reasons"] == {"image_truncated": 1}
    assert given == [(project / f"img/{n}.jpg").read_bytes() for n in (0, 1, 3)]
    assert seen.distance("auto") <= 2
    assert "decoder" not in seen.recorded("auto")  # It refused the one request that it got.
    assert ["nvJPEG refused" in warning for warning in result["warnings"]] == [True]
