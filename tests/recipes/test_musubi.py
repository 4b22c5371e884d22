"""The recipes for musubi-tuner, and the general options that they are made of."""

import tomllib

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from embedding_assets.core.errors import PipelineError
from embedding_assets.exports import EXPORT_KINDS
from embedding_assets.images.buckets import Buckets
from tests.kit.data import encoded, picture
from tests.kit.project import computed
from tests.recipes import musubi
from tests.video.kit import PLUGINS, decoded, panning, written

pytest.importorskip("diffusers")

CAPTIONS = {"wide": "a  dog &amp;amp; a cafÃ©", "tall": "long " * 130}
FILES = {
    "wan": ("wide_00000-001_0096x0064_wan", "latents_1x8x12_bfloat16", "varlen_t5_bfloat16", "wan"),
    "qwen_image": (
        "wide_0150x0100_qi",
        "latents_1x8x12_bfloat16",
        "varlen_vl_embed_bfloat16",
        "qwen_image",
    ),
    "z_image": (
        "wide_0150x0100_zi",
        "latents_1x8x12_float32",
        "varlen_llm_embed_bfloat16",
        "z_image",
    ),
    "flux2_klein": (
        "wide_0150x0100_f2k4b",
        "latents_4x6_float32",
        "ctx_vec_bfloat16",
        "flux_2_klein_4b",
    ),
}


def started(project, models, recipe, *flags):
    project.write("data/wide.png", encoded(picture(1, (150, 100)), "PNG"))
    tall = picture(2, (30, 50)).convert("RGBA")
    tall.putalpha(picture(3, (30, 50)).convert("L"))
    project.write("data/tall.png", encoded(tall, "PNG"))
    for name, caption in CAPTIONS.items():
        project.write(f"data/{name}.txt", caption + "\n")
    folder = models.made_by(getattr(musubi, recipe))
    return folder, musubi.start(project, recipe, folder, *flags)


def stamps(project):
    return {path.name: path.stat().st_mtime_ns for path in (project / "cache").iterdir()}


def tensor_in(project, pattern):
    [file] = (project / "cache").glob(pattern)
    [tensor] = load_file(file).values()
    return tensor


def assert_close(ours, expected):
    """A bfloat16 value may be rounded the other way."""
    tolerance = 2**-7 if ours.dtype == torch.bfloat16 else 1e-4
    torch.testing.assert_close(ours.float(), expected, rtol=tolerance, atol=2e-4)


@pytest.mark.parametrize("recipe", FILES)
def test_a_recipe_writes_what_the_trainer_would(project, models, recipe):
    folder, call = started(project, models, recipe)

    project.run()

    name, latents, text, architecture = FILES[recipe]
    suffix, common = (
        name.rpartition("_")[2],
        {"architecture": architecture, "format_version": "1.0.1"},
    )
    size = {"width": "150", "height": "100"}
    if recipe == "wan":
        size = {"width": "96", "height": "64", "frame_count": "1"}
    for file, tensor, metadata in (
        (name, latents, size),
        (f"wide_{suffix}_te", text, {"caption1": CAPTIONS["wide"]}),
    ):
        with safe_open(project / f"cache/{file}.safetensors", "pt") as opened:
            assert (opened.keys(), opened.metadata()) == ([tensor], common | metadata)
    assert len(stamps(project)) == 4
    for stem, caption in CAPTIONS.items():
        pixels = np.asarray(Image.open(project / f"data/{stem}.png"))
        assert_close(tensor_in(project, f"{stem}_0*"), musubi.latents(recipe, folder, [pixels]))
        assert_close(
            tensor_in(project, f"{stem}_*_te.*"),
            musubi.text_states(recipe, folder, caption.strip()),
        )
    config = tomllib.loads((project / "pipeline_dataset.toml").read_text())
    assert config["datasets"][0]["cache_directory"] == str(project / "cache")
    assert "trainer command: accelerate launch" in call.out
    assert "--dataset_config pipeline_dataset.toml" in call.out
    assert project.cli("verify").status == 0


def test_the_buckets_are_the_trainer_s():
    buckets = Buckets(rule="musubi", resolution=1024)

    assert buckets.fit(1920, 1080).bucket == (1360, 768)
    assert Buckets(rule="musubi", upscale=False).fit(100, 70).bucket == (96, 64)


def film(seed, count=30):
    return written(panning(seed, count, (96, 64)), rate=30)


AT_16 = [0, 2, 4, 6, 8, 10, 12, 14, 15, 17, 19, 21, 23, 25, 27, 29]


def test_a_mixed_folder_reaches_a_wan_cache_and_changes_touch_only_their_own_files(project, models):
    project.write("video_plugins.py", PLUGINS)
    project.write("data/own.mp4", film(1))
    project.write("data/own.txt", "my words")
    project.write("data/sub/bare.mkv", film(2))
    flags = "--captioner", "video_plugins:Brightness", "--trigger-word", "ohwx"
    project.write("data/still.png", encoded(picture(1), "PNG"))
    folder = models.made_by(musubi.wan)
    musubi.start(project, "wan", folder, "--captioner", "some/model", *flags[2:])
    project.spec["generated_texts"]["auto"] = {
        "kind": flags[1],
        "fallback_for": "caption",
        "prompt": "Seen",
    }
    project.configure().run()

    def caption(stem):
        with safe_open(project / f"cache/{stem}_wan_te.safetensors", "pt") as file:
            return file.metadata()["caption1"]

    frames = [decoded(film(1))[n] for n in AT_16[:13]]
    assert_close(
        tensor_in(project, "own_00000-013_0096x0064_wan.*"), musubi.latents("wan", folder, frames)
    )
    assert caption("own") == "ohwx, my words"
    assert caption("sub__bare").startswith("ohwx, Seen ")
    assert_close(
        tensor_in(project, "still_wan_te.*"), musubi.text_states("wan", folder, caption("still"))
    )

    def rewritten():
        before = stamps(project)
        result = computed(project.run())
        return {name for name, _ in set(before.items()) ^ set(stamps(project).items())}, result

    project.write("data/own.txt", "other words about ohwx")
    assert rewritten()[0] == {"own_wan_te.safetensors"}
    assert caption("own") == "other words about ohwx"
    project.write("data/own.mp4", film(3, 20))
    assert rewritten()[0] == {f"own_00000-{n}_0096x0064_wan.safetensors" for n in ("013", "009")}
    project.spec["source"]["trigger_word"] = "sks"
    project.configure()
    assert rewritten()[1] == {"auto/video": 0, "text/auto": 3, "vae/video": 0}
    musubi.vae_of(project)["buckets"] = {"resolution": [48, 48]}
    (project / "data/still.png").unlink()
    project.configure().run()
    assert sorted(stamps(project)) == [
        "own_00000-009_0048x0048_wan.safetensors",
        "own_wan_te.safetensors",
        "sub__bare_00000-013_0048x0048_wan.safetensors",
        "sub__bare_wan_te.safetensors",
    ]


@pytest.mark.parametrize(
    ("windows", "clips"),
    [
        ({"frames": [5, 9, 17]}, [(0, 5), (0, 9)]),
        ({"frames": 5, "take": "chunk"}, [(0, 5), (5, 5), (10, 5)]),
        ({"frames": 9, "take": "slide", "stride": 7}, [(0, 9), (7, 9)]),
        ({"frames": 5, "take": "uniform", "count": 3}, [(0, 5), (5, 5), (11, 5)]),
    ],
)
def test_the_trainer_s_other_ways_of_cutting(project, models, windows, clips):
    project.write("data/a.mp4", film(1))
    musubi.start(project, "wan", folder := models.made_by(musubi.wan))
    project.spec["exports"]["musubi_cache"]["latents"] = "vae/clip"

    project.configure(clips={"clip": {"windows": windows}}).run()

    assert len(stamps(project)) == len(clips) + 1
    start, count = clips[-1]
    frames = [decoded(film(1))[n] for n in AT_16[start : start + count]]
    assert_close(
        tensor_in(project, f"a_{start:05d}-{count:03d}_*"), musubi.latents("wan", folder, frames)
    )
    with pytest.raises(PipelineError, match="fps: 16, max: 161"):
        project.configure(clips={"clip": {"windows": {"frames": 161}}}).graph()


def test_a_cache_that_we_did_not_write_stops_the_run_or_is_replaced(project, models, monkeypatch):
    started(project, models, "z_image")
    project.run()
    stale = project.write("cache/old_0512x0512_zi.safetensors", b"stale")
    others = project.write("cache/old_0512x0512_qi.safetensors", b"for another model")

    with pytest.raises(PipelineError, match=r"old_0512x0512_zi.*existing: replace"):
        project.run()
    assert stale.exists()

    project.spec["exports"]["musubi_cache"]["existing"] = "replace"
    project.configure().run()
    assert (stale.exists(), others.exists(), len(stamps(project))) == (False, True, 5)
    before = stamps(project)
    monkeypatch.setattr(EXPORT_KINDS["musubi_cache"], "code_version", 2)
    project.run()
    assert len(set(before.items()) - set(stamps(project).items())) == 4


def wan_names(name):
    """Of transformers' UMT5, as Wan's own file has them."""
    for ours, theirs in {
        "shared": "token_embedding",
        "encoder.final_layer_norm": "norm",
        "encoder.block": "blocks",
        "layer.0.layer_norm": "norm1",
        "layer.1.layer_norm": "norm2",
        "layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
        "layer.0.SelfAttention": "attn",
        "layer.1.DenseReluDense": "ffn",
        "wi_0": "gate.0",
        "wi_1": "fc1",
        "wo": "fc2",
    }.items():
        name = name.replace(ours, theirs)
    return name


@pytest.mark.parametrize("recipe", FILES)
def test_single_files_give_what_the_folders_give(project, models, recipe):
    folder, _ = started(project, models, recipe)
    text = load_file(f"{folder}/text_encoder/model.safetensors")
    text = {name: 0.5 * weight for name, weight in text.items()}
    if recipe == "wan":
        torch.save({wan_names(name): w for name, w in text.items()}, project / (file := "t5.pth"))
    else:
        names, file = sorted(text), "text-00001-of-00002.safetensors"
        for part in (0, 1):
            save_file(
                {n: text[n] for n in names[part::2]},
                project / f"text-0000{part + 1}-of-00002.safetensors",
            )
    save_file(
        load_file(f"{folder}/vae/diffusion_pytorch_model.safetensors"), project / "vae.safetensors"
    )
    project.spec["text_embeddings"]["text"]["weights"] = file
    musubi.vae_of(project)["model"] = "vae.safetensors"

    project.configure().run()

    import shutil

    shutil.copytree(folder, project / "halved")
    save_file(text, project / "halved/text_encoder/model.safetensors", {"format": "pt"})
    assert_close(
        tensor_in(project, "wide_*_te.*"),
        musubi.text_states(recipe, project / "halved", CAPTIONS["wide"]),
    )
    pixels = np.asarray(Image.open(project / "data/wide.png"))
    assert_close(tensor_in(project, "wide_0*"), musubi.latents(recipe, folder, [pixels]))


def test_plan_refuses_the_models_that_a_run_would(project, models):
    started(project, models, "flux2_klein")
    text, vae = project.spec["text_embeddings"]["text"], musubi.vae_of(project)
    save_file({"a.scale_weight": torch.ones(1)}, project / "scaled.safetensors")
    project.write("cut.safetensors", b"\xff" * 40)

    for options, change, message in (
        (vae, {"model": models.made_by(musubi.z_image)}, "is a 2d autoencoder"),
        (vae, {"subfolder": "text_encoder"}, "not a diffusers model"),
        (vae, {"model": "scaled.safetensors"}, "holds no AutoencoderKL"),
        (text, {"weights": "scaled.safetensors"}, "quantised"),
        (text, {"weights": "cut.safetensors"}, "Download it again"),
        (text, {"weights": "gone.safetensors"}, "There is no file"),
        (text, {"model": models.bert, "subfolder": None}, "no chat template"),
    ):
        before = options.copy()
        options |= change
        assert message in project.configure().cli("plan").err
        options.clear()
        options |= before
    text["weights"] = f"{models.bert}/model.safetensors"
    with pytest.raises(PipelineError, match="holds no weights that fit"):
        project.configure().run()


@pytest.mark.parametrize(
    ("recipe", "kind"), [("qwen_image", "AutoencoderKLQwenImage"), ("z_image", "AutoencoderKL")]
)
def test_what_does_not_fit_the_device_is_encoded_in_tiles(
    project, models, monkeypatch, recipe, kind
):
    import diffusers

    from embedding_assets.encoders.models import vae as module

    project.write("data/a.png", encoded(picture(1, (288, 64)), "PNG"))
    musubi.start(project, recipe, folder := models.made_by(getattr(musubi, recipe)))
    musubi.vae_of(project).update(
        buckets={"resolution": [288, 64], "enable": False}, dtype="float32"
    )
    monkeypatch.setattr(module, "_TILE", 128)
    kind = getattr(diffusers, kind)
    whole = kind._encode

    def small_device(self, x):
        if x.shape[-1] > 256 and not self.use_tiling:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return whole(self, x)

    monkeypatch.setattr(kind, "_encode", small_device)

    assert "encoded in tiles" in project.configure().cli("run").out

    vae = kind.from_pretrained(f"{folder}/vae").requires_grad_(False)
    vae.enable_tiling()
    vae.tile_sample_min_size, vae.tile_latent_min_size = 128, 16
    pixels = torch.from_numpy(np.array(picture(1, (288, 64)))).permute(2, 0, 1)[None] / 127.5 - 1
    if recipe == "qwen_image":
        mean, std = (
            torch.tensor(vae.config[f"latents_{n}"]).view(-1, 1, 1, 1) for n in ("mean", "std")
        )
        expected = (vae.encode(pixels[:, :, None]).latent_dist.mode()[0] - mean) / std
    else:
        expected = vae.encode(pixels).latent_dist.mode()[0]
    assert_close(tensor_in(project, "a_0*"), expected)
