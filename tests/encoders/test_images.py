"""Image encoders: the model's own processor by default, and each `transform` option."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from embedding_assets.core.errors import PipelineError
from tests.encoders import tiny
from tests.encoders.plain import assert_close, normalised, on_pixels, posterior
from tests.kit import reference
from tests.kit.data import encoded, jpeg, picture

PICTURES = [picture(0, (61, 40)), picture(1, (33, 70)), picture(2, (20, 20))]
FILES = [encoded(image, "PNG") for image in PICTURES]
BICUBIC = Image.Resampling.BICUBIC
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PLAIN = {"interpolation": "bicubic", "mean": 0.5, "std": 0.25}


def resnet(folder):
    from transformers import ConvNextImageProcessorPil, ResNetConfig, ResNetModel

    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    ResNetModel(config).save_pretrained(folder)
    ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(folder)


def mobilevit(folder):
    """Its processor swaps the channels, which no `transform` does."""
    from transformers import MobileViTImageProcessorPil

    resnet(folder)
    MobileViTImageProcessorPil(
        size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32}
    ).save_pretrained(folder)


def vector(model, image, mean=0.5, std=0.25):
    return on_pixels(model, [normalised(image, mean, std)]).pooler_output[0].numpy()


@pytest.mark.parametrize("name", ["dino", "clip", tiny.siglip, tiny.swin, resnet, mobilevit])
def test_pooled_is_the_models_own_vector_after_its_own_processor(images, models, name):
    model = getattr(models, name) if isinstance(name, str) else models.made_by(name)
    for array, image in zip(images(FILES, model=model), PICTURES, strict=True):
        assert_close(array, reference.image_vector(model, image))


@pytest.mark.parametrize("layer", [-1, -2])
@pytest.mark.parametrize("name", ["dino", "clip"])
def test_tokens_are_a_layers_states(images, models, name, layer):
    model = getattr(models, name)
    tower = getattr(reference.model(model), "vision_model", reference.model(model))
    stored = images(FILES, model=model, output="tokens", layer=layer)
    for array, image in zip(stored, PICTURES, strict=True):
        inputs = reference.processor(model)(image, return_tensors="pt")
        outputs = tower(**inputs, output_hidden_states=True)
        states = outputs.last_hidden_state if layer == -1 else outputs.hidden_states[layer]
        assert_close(array, states[0].numpy())


@pytest.mark.parametrize(
    ("transform", "by_hand"),
    [
        ({"resize": [28, 42], "crop": "none"}, lambda i: i.resize((42, 28), BICUBIC)),
        ({"resize": 28, "crop": "none"}, lambda i: i.resize((42, 28), BICUBIC)),
        (
            {"resize": 31, "crop": [14, 28]},
            lambda i: i.resize((47, 31), BICUBIC).crop((9, 8, 37, 22)),
        ),
        (
            {"resize": 31, "crop": 28, "crop_rounding": "half_even"},
            lambda i: i.resize((47, 31), BICUBIC).crop((10, 2, 38, 30)),
        ),
        (
            {"resize": 28, "crop": "square", "interpolation": "nearest"},
            lambda i: i.crop((10, 0, 50, 40)).resize((28, 28), Image.Resampling.NEAREST),
        ),
    ],
)
def test_a_full_transform_replaces_the_processor(images, models, transform, by_hand):
    stored = images(FILES, model=models.dino, transform=PLAIN | transform)
    assert_close(stored[0], vector(models.dino, by_hand(PICTURES[0])))


def test_a_partial_transform_changes_only_what_it_names(images, models):
    (stored,) = images(FILES[:1], model=models.dino, transform={"mean": IMAGENET[0]})
    cropped = PICTURES[0].resize((48, 32), BICUBIC).crop((10, 2, 38, 30))
    std = reference.processor(models.dino).image_std
    assert_close(stored, vector(models.dino, cropped, IMAGENET[0], std))


def test_a_processor_that_no_transform_matches_cannot_be_changed_in_part(images, models):
    with pytest.raises(PipelineError, match="also set: crop, interpolation, mean, std"):
        images(FILES, model=models.made_by(mobilevit), transform={"resize": 32})


def test_a_size_that_the_model_was_not_trained_at_interpolates_its_positions(images, models):
    import torch

    (stored,) = images(FILES[:1], model=models.clip, transform=PLAIN | {"resize": 40, "crop": 40})
    pixels = torch.from_numpy(normalised(PICTURES[0].crop((10, 0, 50, 40)), 0.5, 0.25))[None]
    outputs = reference.model(models.clip).get_image_features(pixels, interpolate_pos_encoding=True)
    assert_close(stored, outputs.pooler_output[0].numpy())


def test_a_thin_strip_gives_nearly_the_vector_of_resizing_it_whole(images, models):
    strip = picture(3, (1500, 20))
    (stored,) = images([encoded(strip, "PNG")], model=models.dino)
    assert_close(stored, reference.image_vector(models.dino, strip), 1e-2)


@pytest.mark.parametrize("ignored", [False, True])
def test_exif_and_alpha_are_applied_unless_switched_off(images, models, ignored):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned, clear = encoded(PICTURES[0], exif=exif), PICTURES[1].copy()
    clear.putalpha(picture(5, clear.size).convert("L"))
    transform = {"exif": "ignore", "alpha": "drop"} if ignored else {}

    stored = images([turned, encoded(clear, "PNG")], model=models.dino, transform=transform)

    expected = [Image.open(io.BytesIO(turned)), clear]
    if not ignored:
        white = Image.new("RGBA", clear.size, "white")
        expected = [ImageOps.exif_transpose(expected[0]), Image.alpha_composite(white, clear)]
    for array, image in zip(stored, expected, strict=True):
        assert_close(array, reference.image_vector(models.dino, image))


def test_draft_lets_the_jpeg_decoder_shrink_to_twice_the_resize(images, models):
    (stored,) = images([jpeg(0, (400, 300))], model=models.dino, transform={"draft": True})
    image = Image.open(io.BytesIO(jpeg(0, (400, 300))))
    image.draft("RGB", (100, 75))
    assert image.size == (100, 75)
    assert_close(stored, reference.image_vector(models.dino, image))


def test_pooling_normalize_and_dtype(images, models):
    (stored,) = images(
        FILES[:1], model=models.dino, pooling="mean", normalize=True, dtype="float16"
    )
    inputs = reference.processor(models.dino)(PICTURES[0], return_tensors="pt")
    mean = reference.model(models.dino)(**inputs).last_hidden_state[0].mean(0).numpy()
    assert_close(stored, (mean / np.linalg.norm(mean)).astype(np.float16), 1e-3)


@pytest.mark.parametrize("cache_pixels", [True, False])
def test_a_vae_stores_mean_and_deviation_bucket_by_bucket(images, project, models, cache_pixels):
    model = models.made_by(tiny.lumina)
    sized = [picture(n, size) for n, size in enumerate([(32, 16), (16, 32), (32, 16), (7, 40)])]
    project.configure(preprocess={"cache_pixels": cache_pixels})

    stored = images(
        [encoded(image, "PNG") for image in sized],
        kind="vae",
        model=model,
        subfolder="vae",
        buckets={"resolution": 32, "step": 8, "upscale": False},
    )

    assert project.outcomes()["3"][1].startswith("image_too_small")
    for number, (array, image) in enumerate(zip(stored, sized[:3], strict=True)):
        mean, std = posterior(model, np.asarray(image))
        assert_close(array, mean)
        assert_close(project.data().get(str(number), "it/image", array="std"), std)
