"""Which files a `model:` stands for, and which of its weights are loaded."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from embedding_assets.core.errors import PipelineError
from tests.encoders import tiny
from tests.encoders.plain import assert_close
from tests.kit import reference
from tests.kit.data import jpeg
from tests.kit.models import letter_tokenizer


def edit_weights(file, edit):
    weights = load_file(file)
    edit(weights)
    save_file(weights, file, {"format": "pt"})


def shift_the_pooler(weights):
    weights["pooler.dense.bias"] += 1


def opt(folder):
    """A decoder-only model, all of whose weights are named `decoder.`."""
    from transformers import OPTConfig, OPTModel

    shape = {"hidden_size": 16, "ffn_dim": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    OPTModel(OPTConfig(vocab_size=99, **shape)).save_pretrained(folder)
    letter_tokenizer(64).save_pretrained(folder)


@pytest.mark.parametrize(
    ("save", "weight", "options"),
    [
        (tiny.gemma, "layers.1.mlp.up_proj.weight", {"output": "tokens"}),
        (opt, "decoder.layers.0.fc1.weight", {"output": "tokens"}),
        (tiny.multilingual, "transformer.layer.1.ffn.lin1.weight", {}),
    ],
)
def test_a_text_model_with_a_missing_weight_is_refused(
    texts, project, models, save, weight, options
):
    from safetensors import torch as tensors

    file = shutil.copytree(models.made_by(save), project / "model") / "model.safetensors"
    weights = {name: w for name, w in tensors.load_file(file).items() if not name.endswith(weight)}
    tensors.save_file(weights, file, {"format": "pt"})
    with pytest.raises(PipelineError, match=f"lacks 1 .*{weight}"):
        texts(["a cat"], model="model", **options)


def test_a_vae_with_a_missing_weight_is_refused(images, project, models):
    folder = shutil.copytree(models.made_by(tiny.lumina), project / "model")
    file = folder / "vae/diffusion_pytorch_model.safetensors"
    edit_weights(file, lambda weights: weights.pop("encoder.conv_in.weight"))
    with pytest.raises(PipelineError, match=r"encoder\.conv_in\.weight"):
        images([jpeg(0)], kind="vae", model="model", subfolder="vae")


def test_an_untrained_pooler_is_never_used(texts, project, models):
    file = shutil.copytree(models.bert, project / "model") / "model.safetensors"
    edit_weights(file, lambda weights: weights.pop("pooler.dense.weight"))
    with pytest.raises(PipelineError, match="no trained pooled output"):
        texts(["a cat"], model="model")
    assert len(texts(["a cat"], model="model", pooling="mean")) == 1


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_a_dual_tower_model_loads_only_the_tower_it_needs(texts, images, project, models, name):
    """Were the other tower built, its missing weights would be refused."""
    model = models.clip if name == "clip" else models.made_by(tiny.siglip)
    for tower, other in (("text", "vis"), ("image", "text")):
        file = shutil.copytree(model, project / tower) / "model.safetensors"
        save_file({n: w for n, w in load_file(file).items() if not n.startswith(other)}, file)

    (text,) = texts(["a cat"], model="text")
    assert_close(text, reference.text_vector(model, "a cat", padding="max_length"))
    del project.spec["text_embeddings"]
    (image,) = images([jpeg(0)], model="image")
    assert_close(image, reference.image_vector(model, project / "0.img"))


def test_a_sentence_transformers_clip_keeps_its_towers_in_a_lower_folder(
    texts, images, project, models
):
    shutil.copytree(models.clip, project / "model/0_CLIPModel")
    module = {"path": "0_CLIPModel", "type": "sentence_transformers.models.CLIPModel"}
    tiny.write_json(project / "model/modules.json", [{"idx": 0, "name": "0", **module}])
    assert_close(texts(["a cat"], model="model")[0], reference.text_vector(models.clip, "a cat"))
    del project.spec["text_embeddings"]
    (image,) = images([jpeg(0)], model="model")
    assert_close(image, reference.image_vector(models.clip, project / "0.img"))


def test_a_model_under_the_wrong_heading_or_folder_says_what_to_change(
    texts, images, project, models
):
    with pytest.raises(PipelineError, match="list it under `image_embeddings`"):
        texts(["a cat"], model=models.dino)
    with pytest.raises(PipelineError, match=r"no config\.json in its top folder.*`subfolder:`"):
        texts(["a cat"], model=models.made_by(tiny.stable_diffusion))
    del project.spec["text_embeddings"]
    with pytest.raises(PipelineError, match="list it under `text_embeddings`"):
        images([jpeg(0)], model=models.bert)


def test_a_model_that_is_no_vae_is_refused_as_one(images, models):
    tiny.need_the_latents_extra()
    with pytest.raises(PipelineError, match="takes a diffusers AutoencoderKL"):
        images([jpeg(0)], kind="vae", model=models.dino)


@pytest.mark.parametrize("subfolder", ["encoder", "runs/checkpoint-500"])
def test_a_subfolder_holds_the_model(texts, project, models, subfolder):
    shutil.copytree(models.clip, project / "model")
    shutil.copytree(models.bert, project / "model" / subfolder)
    (stored,) = texts(["a cat"], model="model", subfolder=subfolder)
    assert_close(stored, reference.text_vector(models.bert, "a cat"))


def test_a_change_to_a_weight_shard_of_any_name_is_seen(texts, project, models):
    folder = shutil.copytree(models.bert, project / "model")
    shard = (folder / "model.safetensors").rename(folder / "part.1.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    texts(["a cat"], model="model")

    edit_weights(shard, shift_the_pooler)
    (stored,) = texts(["a cat"], model="model")
    assert_close(stored, reference.text_vector(str(folder), "a cat"))
