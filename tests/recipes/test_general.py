"""Recipes are only pipeline files: the code knows none of them, and their options mix."""

import ast
import re
from pathlib import Path

import pytest

import embedding_assets
from embedding_assets.exports import kohya_formats
from embedding_assets.pipeline import recipes
from embedding_assets.pipeline.loading import parse_spec
from tests.encoders import tiny
from tests.encoders.plain import assert_close, prompt_states
from tests.kit.data import read_tars

MODELS = {
    "clip_text": {"clip": "CompVis/stable-diffusion-v1-4"},
    "factify": {
        "text": "microsoft/deberta-v3-xsmall",
        "image": "microsoft/swinv2-base-patch4-window8-256",
    },
    "flux": dict.fromkeys(["clip_l", "t5", "vae"], "black-forest-labs/FLUX.1-dev"),
    "sd3": dict.fromkeys(
        ["clip_l", "clip_g", "t5", "vae"], "stabilityai/stable-diffusion-3.5-medium"
    ),
    "sdxl": dict.fromkeys(["clip_l", "clip_g", "vae"], "stabilityai/stable-diffusion-xl-base-1.0"),
    "lumina": {"gemma": "google/gemma-2-2b", "vae": "Alpha-VLLM/Lumina-Image-2.0"},
    "wit": {
        "clip_text": "sentence-transformers/clip-ViT-B-32-multilingual-v1",
        "clip_image": "openai/clip-vit-base-patch32",
    },
    "yfcc": {"dinov2": "facebook/dinov2-with-registers-large"},
    "musev": dict.fromkeys(["clip", "vae"], "CompVis/stable-diffusion-v1-4")
    | {"ip_adapter": "h94/IP-Adapter"},
    "wan": dict.fromkeys(["text", "vae"], "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"),
    "qwen_image": dict.fromkeys(["text", "vae"], "Qwen/Qwen-Image"),
    "z_image": dict.fromkeys(["text", "vae"], "Tongyi-MAI/Z-Image"),
    "flux2_klein": dict.fromkeys(["text", "vae"], "black-forest-labs/FLUX.2-klein-4B"),
}


def mentions(source):
    """The lines whose code has a recipe's name. Text with a space in it is for people to read."""
    named = re.compile(rf"(?<![a-z])({'|'.join(MODELS)})(?![a-z0-9]|_model)", re.IGNORECASE)
    return [
        node.lineno
        for node in ast.walk(ast.parse(source))
        for part in ("value", "id", "attr", "name")
        if isinstance(text := getattr(node, part, None), str)
        and " " not in text
        and named.search(text)
    ]


def test_no_module_knows_a_recipes_name():
    assert {*mentions("if spec.name == 'wit':\n    write_lumina()\nwith_x = 'a wit'")} == {1, 2}
    modules = list(Path(embedding_assets.__file__).parent.rglob("*.py"))
    # The trainer's own names for its formats, which end its files' names.
    modules.remove(Path(kohya_formats.__file__))
    # These read the names that Wan's own files give its tensors.
    modules = [m for m in modules if m.name not in ("text_weights.py", "vae_file.py")]
    assert {m.name: lines for m in modules if (lines := mentions(m.read_text("utf-8")))} == {}


@pytest.mark.parametrize("name", recipes.names())
def test_a_recipe_names_its_real_models_and_reads_images_as_its_script_does(name):
    spec = parse_spec(recipes.text(name), name)
    assert {entry: encoder.model for entry, encoder in spec.encoders.items()} == MODELS[name]
    for encoder in spec.image_embeddings.values():
        assert (encoder.transform.exif, encoder.transform.alpha) == ("ignore", "drop")
    precision = "float32" if name in ("factify", "yfcc") else "auto"
    exact_vae = {"float32"} if name in ("z_image", "flux2_klein") else set()
    assert {encoder.precision for encoder in spec.encoders.values()} == {precision, *exact_vae}


def test_one_recipes_token_states_go_into_anothers_tars(photos, models):
    repository = models.made_by(tiny.stable_diffusion)
    clip = parse_spec(recipes.text("clip_text"), "").encoders["clip"].settings()
    arrays = {"states.npy": "clip/caption", "mask.npy": "clip/caption:attention_mask"}
    photos.configure(
        text_embeddings={"clip": clip | {"model": repository}},
        image_embeddings={},
        filters=[],
        exports={"tars": {"kind": "webdataset", "path": "shards", "arrays": arrays}},
    ).run()

    sample = read_tars(photos / "shards")["0003"]
    assert_close(sample["states.npy"], prompt_states(repository, ["photo number 3"])[0])
    assert sample["mask.npy"].tolist() == [1] * 14 + [0] * 63
