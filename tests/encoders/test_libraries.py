"""timm and OpenCLIP checkpoints, against their own libraries."""

import importlib.util
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from embedding_assets.core.errors import PipelineError
from embedding_assets.images.transform import Transform
from tests.encoders import tiny
from tests.encoders.plain import assert_close, normalised
from tests.encoders.stored import loaded, store_images, store_texts
from tests.kit import reference
from tests.kit.data import jpeg
from tests.kit.models import letter_tokenizer
from tests.kit.project import computed

timm = pytest.importorskip("timm")
open_clip = pytest.importorskip("open_clip")

IMAGES = [jpeg(number, size) for number, size in enumerate([(203, 151), (61, 97), (50, 47)])]
TEXTS = ["A cat &amp; a dog!", "many words " * 20, "x"]


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def timm_vectors(name, images=IMAGES):
    model = timm.create_model(name, pretrained=True, num_classes=0).eval().requires_grad_(False)
    steps = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return np.stack([model(steps(opened(data))[None])[0].numpy() for data in images])


def open_clip_vectors(folder, texts=TEXTS, images=IMAGES):
    model, _, steps = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    model.eval().requires_grad_(False)
    pixels = (steps(opened(data))[None] for data in images)
    return (
        model.encode_text(open_clip.get_tokenizer(f"local-dir:{folder}")(texts)).numpy(),
        np.stack([model.encode_image(one)[0].numpy() for one in pixels]),
    )


def is_on_the_fast_path(project):
    with project.graph() as graph:
        return isinstance(graph.models.own_preparation("it", may_import=True), Transform)


def test_the_real_resnet_matches_timm_by_either_name(project):
    expected = timm_vectors("resnet18.a1_in1k")
    assert_close(np.stack(store_images(project, IMAGES, model="timm/resnet18.a1_in1k")), expected)
    assert is_on_the_fast_path(project)
    for name in ("resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k"):
        project.spec["image_embeddings"]["it"]["model"] = name
        assert computed(project.configure().run()) == {"it/image": 0}


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_a_timm_folder_gets_its_own_preprocessing(project, crop_mode):
    tiny.timm_vit(project / "vit", crop_mode=crop_mode, crop_pct=0.9)
    stored = store_images(project, IMAGES, model="vit")
    assert_close(np.stack(stored), timm_vectors(f"local-dir:{project / 'vit'}"))
    assert is_on_the_fast_path(project) == (crop_mode != "border")


def test_five_settings_typed_by_hand_still_mean_what_they_did(project, models):
    import torch

    folder = models.made_by(tiny.timm_vit)
    transform = {"resize": 160, "crop": 160, "interpolation": "bilinear", "mean": 0.5, "std": 0.5}
    image = jpeg(0, (163, 160))  # timm would crop from 2.
    (stored,) = store_images(project, [image], model=folder, transform=transform)
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    pixels = torch.from_numpy(normalised(opened(image).crop((1, 0, 161, 160)), 0.5, 0.5))
    assert_close(stored, model(pixels[None])[0].detach().numpy())


@pytest.mark.parametrize("resize_mode", ["shortest", "squash", "longest"])
def test_open_clips_image_tower_gets_its_own_preprocessing(project, resize_mode):
    tiny.open_clip(project / "clip", resize_mode=resize_mode)
    stored = store_images(project, IMAGES, model="clip")
    assert_close(np.stack(stored), open_clip_vectors(project / "clip")[1])
    assert is_on_the_fast_path(project) == (resize_mode != "longest")


def test_open_clips_text_tower_matches_and_follows_its_weights(project):
    for _ in range(2):
        tiny.open_clip(project / "clip")
        stored = store_texts(project, TEXTS, model="clip")
        assert_close(np.stack(stored), open_clip_vectors(project / "clip")[0])


def test_an_open_clip_with_a_hugging_face_tokenizer_needs_its_files(project, models):
    folder = Path(shutil.copytree(models.made_by(tiny.open_clip), project / "clip"))
    config = json.loads((folder / "open_clip_config.json").read_text())
    config["model_cfg"]["text_cfg"]["hf_tokenizer_name"] = "some/tokenizer"
    tiny.write_json(folder / "open_clip_config.json", config)
    with pytest.raises(PipelineError, match="Copy the tokenizer files of 'some/tokenizer'"):
        loaded(project, "text", model="clip")
    letter_tokenizer(16).save_pretrained(folder)
    vectors = loaded(project, "text", model="clip").encode(TEXTS)["embedding"]
    assert_close(vectors, open_clip_vectors(folder)[0])


def test_search_and_prompts_use_open_clips_text_tower(project, models):
    folder = models.made_by(tiny.open_clip)
    store_images(project, IMAGES, model=folder)
    texts, images = open_clip_vectors(folder, ["a cat", "a dog"])
    cosines = np.array([[reference.cosine(text, image) for image in images] for text in texts])
    found = project.data().search("a cat", k=3).sort_values("key")
    np.testing.assert_allclose(found["score"], cosines[0], atol=1e-5)

    prompts = {"kind": "prompts", "column": "it/image", "prompts": ["a cat", "a dog"]}
    project.configure(filters=[prompts]).run()
    scores = project.data().table().sort_values("key")["prompts"]
    np.testing.assert_allclose(scores, cosines.max(0), atol=1e-5)


def test_a_repository_with_both_kinds_of_files_is_open_clips_only_when_asked(project, models):
    for source in (models.clip, models.made_by(tiny.open_clip)):
        shutil.copytree(source, project / "both", dirs_exist_ok=True)
    (stored,) = store_images(project, IMAGES[:1], model="both")
    assert_close(stored, reference.image_vector(models.clip, opened(IMAGES[0])))
    stored = store_images(project, IMAGES, model="both", library="open_clip")
    assert_close(np.stack(stored), open_clip_vectors(project / "both")[1])


@pytest.mark.parametrize("field", ["text", "image"])
def test_open_clip_runs_in_bfloat16(project, models, field):
    folder = models.made_by(tiny.open_clip)
    encoder = loaded(project, field, model=folder, precision="bfloat16")
    vectors = encoder.encode(TEXTS if field == "text" else IMAGES)["embedding"]
    assert_close(vectors, open_clip_vectors(folder)[field == "image"], 0.05)


def test_what_open_clip_cannot_give_is_refused(project, models):
    from safetensors.numpy import load_file, save_file

    folder = Path(shutil.copytree(models.made_by(tiny.open_clip), project / "clip"))
    with pytest.raises(PipelineError, match=r"only its own vector.*Remove `output`"):
        loaded(project, "image", model="clip", output="tokens")
    weights = load_file(file := folder / "open_clip_model.safetensors")
    del weights["visual.proj"]
    save_file(weights, file)
    with pytest.raises(PipelineError, match=r"visual\.proj"):
        loaded(project, "image", model="clip")
    file.unlink()
    with pytest.raises(PipelineError, match="not a whole OpenCLIP checkpoint"):
        loaded(project, "image", model="clip")


@pytest.mark.parametrize(
    ("extra", "save", "store"),
    [
        ("timm", tiny.timm_vit, store_images),
        ("open_clip", tiny.open_clip, store_images),
        ("open_clip", tiny.open_clip, store_texts),
    ],
)
def test_a_missing_extra_is_named(project, models, monkeypatch, extra, save, store):
    folder, find = models.made_by(save), importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n == extra else find(n, *a)
    )
    with pytest.raises(PipelineError, match=rf"pip install '\.\[{extra}\]'"):
        store(project, TEXTS if store is store_texts else IMAGES, model=folder)
