"""`load_encoder`: a pipeline's encoder, for inputs in memory."""

import io
import logging

import numpy as np
import pytest
from PIL import Image, ImageOps

from embedding_assets import load_encoder
from embedding_assets.core.errors import PipelineError, SampleError
from tests.encoders import tiny
from tests.encoders.plain import assert_close, sentence_vectors
from tests.encoders.stored import loaded
from tests.kit import reference
from tests.kit.data import encoded, jpeg, picture


def test_texts_come_back_in_their_own_order_and_nothing_is_written(photos, models):
    texts = ["a", "the longest of them", "", "middling"]
    arrays = load_encoder(photos.file, "clip_text").encode(texts)
    assert list(arrays) == ["embedding"]
    assert_close(
        arrays["embedding"], np.stack([reference.text_vector(models.clip, t) for t in texts])
    )
    assert not (photos / "store").exists()


def test_torch_tensors_are_ordinary_ones_that_training_can_use(photos, models):
    vector = load_encoder(photos.file, "clip_text").encode("a cat", tensors="torch")["embedding"]
    assert not vector.is_inference()
    assert_close(vector.numpy()[0], reference.text_vector(models.clip, "a cat"))


def test_a_prefix_replaces_the_encoders_own(photos, models):
    model = models.made_by(tiny.multilingual)
    photos.spec["text_embeddings"]["own"] = {"model": model, "prefix": "passage: "}
    encoder = load_encoder(photos.configure().file, "own")
    for prefix, text in ((None, "passage: a"), ("query: ", "query: a"), ("", "a")):
        assert_close(
            encoder.encode("a", prefix=prefix)["embedding"], sentence_vectors(model, [text])
        )


def test_an_image_is_a_path_or_bytes_or_a_pillow_image(photos, models):
    path = photos / "img/0003.jpg"
    exif = Image.Exif()
    exif[0x0112] = 8
    turned = Image.open(io.BytesIO(encoded(picture(1), exif=exif)))
    others = [picture(2).convert(mode) for mode in ("L", "P", "CMYK", "HSV")]

    inputs = [path, str(path), path.read_bytes(), turned, *others]
    vectors = load_encoder(photos.file, "dino").encode(inputs)["embedding"]

    images = [path, path, path, ImageOps.exif_transpose(turned), *others]
    assert_close(vectors, np.stack([reference.image_vector(models.dino, i) for i in images]))


def test_mistakes_are_named(photos):
    with pytest.raises(PipelineError, match="Did you mean 'dino'"):
        load_encoder(photos.file, "dinov2")
    text, image = load_encoder(photos.file, "clip_text"), load_encoder(photos.file, "dino")
    with pytest.raises(TypeError, match="takes strings"):
        text.encode([jpeg(0)])
    with pytest.raises(TypeError, match="not ndarray"):
        image.encode([np.zeros((8, 8, 3), np.uint8)])
    with pytest.raises(ValueError, match="empty"):
        text.encode([])
    with pytest.raises(ValueError, match="no prefix"):
        image.encode(jpeg(0), prefix="a")
    with pytest.raises(SampleError, match="not_an_image"):
        image.encode(b"plain text")


def test_loading_leaves_the_libraries_logging_as_it_was(project, models, caplog):
    tiny.need_the_latents_extra()
    import transformers

    libraries = ("diffusers", "transformers")
    for library in libraries:
        caplog.set_level(logging.INFO, library)
    loaded(project, "image", kind="vae", model=models.made_by(tiny.lumina), subfolder="vae")
    assert {logging.getLogger(library).level for library in libraries} == {logging.INFO}
    assert transformers.logging.set_tqdm_hook(None) is None
