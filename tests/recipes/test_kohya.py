"""sdxl, flux and sd3: the caches of the other trainers of kohya-ss/sd-scripts."""

import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from embedding_assets import load_encoder
from embedding_assets.core.errors import PipelineError
from embedding_assets.exports.kohya_formats import FORMATS
from tests.encoders.plain import assert_close, posterior
from tests.kit.data import jpeg
from tests.kit.project import computed
from tests.recipes import kohya
from tests.recipes.start import changed, run, stamps, start

cv2 = pytest.importorskip("cv2")
pytest.importorskip("diffusers")

ENTRIES = {
    "sdxl": ["clip_l", "clip_g"],
    "flux": ["clip_l", "t5"],
    "sd3": ["clip_l", "clip_g", "t5"],
}
TEXT_FILE = {"sdxl": "_te_outputs.npz", "flux": "_flux_te.npz", "sd3": "_sd3_te.npz"}
CAPTIONS = {"wide": "A cat, wow! café", "long": "many tokens " * 60 + "end", "blank": ""}
each_recipe = pytest.mark.parametrize("name", ENTRIES)


class Trainer:
    """A recipe on three images, of which `wide` is halved into its bucket of 48 by 16."""

    def __init__(self, project, models, name):
        self.project, self.name = project, name
        self.folder = models.made_by(getattr(kohya, name))
        for number, (stem, caption) in enumerate(CAPTIONS.items()):
            project.write(
                f"images/{stem}.jpg", jpeg(number, (96, 32) if stem == "wide" else (32, 32))
            )
            if caption:
                project.write(f"images/{stem}.txt", caption)
        start(project, name, "images", **dict.fromkeys([*ENTRIES[name], "vae"], self.folder))
        self.set(vae={"buckets": {"resolution": 32, "min": 16, "max": 48, "step": 16}})
        self.latent_file = f"wide_0096x0032_{name}.npz"
        self.ending = "" if name == "sdxl" else "_2x6"

    def set(self, **entries):
        for section in ("text_embeddings", "image_embeddings", "exports"):
            for entry, options in self.project.spec.get(section, {}).items():
                options |= entries.get(entry, {})
        return self.project.configure()

    def latents_only(self, **entries):
        self.project.spec["text_embeddings"] = {}
        for entry in ENTRIES[self.name]:
            del self.project.spec["exports"]["kohya_cache"][entry]
        self.set(kohya_cache={"sample": False})
        return self.set(**entries)

    def load(self, file):
        with np.load(self.project / "images" / file) as arrays:
            return dict(arrays)

    def caches(self):
        return stamps(self.project / "images", "*.npz")

    def latents(self):
        return self.load(self.latent_file)[f"latents{self.ending}"]

    def pixels(self):
        image = np.asarray(Image.open(self.project / "images/wide.jpg"))
        return cv2.resize(image, (48, 16), interpolation=cv2.INTER_AREA)

    def as_the_trainer_wants(self, draw):
        return 0.3611 * (draw - 0.1159) if self.name == "flux" else draw

    def check_latents(self):
        assert_close(
            self.latents(), self.as_the_trainer_wants(posterior(self.folder, self.pixels())[0])
        )

    def check_texts(self, captions=CAPTIONS, **options):
        expected = kohya.text_caches(self.name, self.folder, list(captions.values()), **options)
        for stem, arrays in zip(captions, expected, strict=True):
            cache = self.load(stem + TEXT_FILE[self.name])
            assert cache.keys() == arrays.keys()
            for name, array in arrays.items():
                if array.dtype.kind == "f":
                    assert_close(cache[name], array)
                else:
                    np.testing.assert_array_equal(cache[name], array, strict=True)


@pytest.fixture
def trainer(project, models, name):
    return Trainer(project, models, name)


@each_recipe
def test_the_caches_are_the_trainers_and_only_fluxs_latents_are_scaled(trainer, name):
    assert run(trainer.set(vae={"flip": True}, kohya_cache={"sample": False}))["kept"] == 3

    trainer.check_texts()
    expected = {
        "latents": trainer.as_the_trainer_wants(posterior(trainer.folder, trainer.pixels())[0]),
        "latents_flipped": trainer.as_the_trainer_wants(
            posterior(trainer.folder, trainer.pixels()[:, ::-1])[0]
        ),
        "original_size": np.array([96, 32], np.int64),
        "crop_ltrb": np.array([0, 0, 48, 16], np.float64),
    }
    cache = trainer.load(trainer.latent_file)
    assert set(cache) == {array + trainer.ending for array in expected}
    for array, values in expected.items():
        assert_close(cache[array + trainer.ending], values)
    assert set(trainer.caches()) == {
        *(stem + TEXT_FILE[name] for stem in CAPTIONS),
        *(trainer.latent_file, f"long_0032x0032_{name}.npz", f"blank_0032x0032_{name}.npz"),
    }

    before = trainer.caches()
    trainer.project.write("images/wide.txt", "A dog")
    texts = {f"{entry}/caption": 1 for entry in ENTRIES[name]}
    assert computed(trainer.project.run()) == texts | {"vae/image": 0}
    assert changed(before, trainer.caches()) == {"wide" + TEXT_FILE[name]}
    trainer.check_texts({"wide": "A dog"})

    trainer.set(kohya_cache={"sample": True}).run()
    mean, std = posterior(trainer.folder, trainer.pixels())
    centre, spread = map(trainer.as_the_trainer_wants, (mean, mean + std))
    noise = (trainer.latents() - centre) / (spread - centre)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.3)


@pytest.mark.parametrize("name", ["flux", "sd3"])
def test_the_mask_flags_must_agree_with_the_encoders_and_are_written(trainer, name):
    masked = {entry: {"attention_mask": True} for entry in ENTRIES[name]}
    masked["t5"]["max_length"] = 100
    with pytest.raises(PipelineError, match=r"`attention_mask: false`.*Or change `apply_"):
        trainer.set(**masked).run()
    flags = {
        flag: True for flag in trainer.project.spec["exports"]["kohya_cache"] if "attn" in flag
    }
    trainer.set(kohya_cache=flags).run()
    trainer.check_texts(masked=True, t5_length=100)


@pytest.mark.parametrize(
    ("name", "entries", "message"),
    [
        ("flux", {"t5": {"padding": "trim"}}, "encoder 't5' to have `padding: keep`"),
        ("flux", {"clip_l": {"projection": None}}, "`projection: false`"),
        ("sdxl", {"clip_l": {"layer": -1}}, "`layer: -2`"),
        ("sd3", {"kohya_cache": {"t5": None}}, "`t5` is required"),
        ("flux", {"kohya_cache": {"text": "t5/caption"}}, "`clip_l`, `t5`.*--recipe flux"),
        ("flux", {"kohya_cache": {"suffix": "FLUX"}}, "set `suffix` to sdxl, flux, sd3"),
        ("sdxl", {"clip_g": {"subfolder": "text_encoder"}}, "saved without its projection"),
    ],
)
def test_what_would_give_the_trainer_other_arrays_is_refused(trainer, entries, message):
    with pytest.raises(PipelineError, match=message):
        trainer.set(**entries).run()
    assert not trainer.caches()


@pytest.mark.parametrize("name", ["flux"])
def test_fluxs_vector_is_not_projected_even_if_the_clip_has_a_projection(trainer, models):
    other = models.made_by(kohya.sd3)
    vector = load_encoder(trainer.set(clip_l={"model": other}).file, "clip_l").encode("a cat")
    outputs, tokens = kohya.run(f"{other}/text_encoder", f"{other}/tokenizer", ["a cat"], 77)
    end = tokens.attention_mask.sum() - 1
    assert_close(vector["embedding"], outputs.last_hidden_state[:, end].numpy())


@pytest.mark.parametrize("name", ["sdxl"])
def test_states_and_the_vector_come_from_one_pass(trainer, monkeypatch):
    from transformers.models.clip.modeling_clip import CLIPEncoder

    encoder, passes, forward = load_encoder(trainer.project.file, "clip_g"), [], CLIPEncoder.forward
    monkeypatch.setattr(
        CLIPEncoder, "forward", lambda *a, **k: passes.append(1) or forward(*a, **k)
    )
    assert {"hidden_state", "pooled"} < set(encoder.encode(["a cat", "a dog"]))
    assert len(passes) == 1


@pytest.mark.parametrize(
    ("name", "prefix"), [("flux", ""), ("sdxl", "first_stage_model."), ("sd3", None)]
)
def test_a_vae_loads_from_one_file_with_no_network(trainer, prefix, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("It used the network."))
    file = trainer.project / "ae.safetensors"
    if prefix is None:
        shutil.copy(f"{trainer.folder}/vae/diffusion_pytorch_model.safetensors", file)
    else:
        others = {"model.diffusion_model.out.weight": np.zeros(3, np.float32)}
        save_file(kohya.in_original_names(trainer.folder, prefix) | others, file)
    trainer.latents_only(vae={"model": file.name}).run()
    trainer.check_latents()

    file = file.rename(file.with_stem("renamed"))
    assert computed(trainer.set(vae={"model": file.name}).run()) == {"vae/image": 0}
    save_file({key: weight / 2 for key, weight in load_file(file).items()}, file)
    assert computed(trainer.project.run()) == {"vae/image": 3}


@pytest.mark.parametrize("name", ["flux"])
@pytest.mark.parametrize(
    ("entry", "left_out", "message"),
    [
        ("vae", "encoder.", "holds no AutoencoderKL"),
        ("vae", "encoder.mid.block_2", "lacks 8 of its model's weights"),
        ("t5", "nothing", "takes the file under `weights:`"),
    ],
)
def test_a_file_that_is_not_a_whole_vae_is_refused(trainer, entry, left_out, message):
    weights = kohya.in_original_names(trainer.folder)
    kept = {key: weight for key, weight in weights.items() if not key.startswith(left_out)}
    save_file(kept, trainer.project / "ae.safetensors")
    with pytest.raises(PipelineError, match=message):
        load_encoder(trainer.set(**{entry: {"model": "ae.safetensors"}}).file, entry)


@pytest.mark.parametrize("name", ["sdxl"])
def test_a_folder_with_only_the_fp16_variant_is_enough(trainer):
    folder = shutil.copytree(trainer.folder, trainer.project / "half")
    for file in list(folder.rglob("*.safetensors")):
        file.rename(file.with_suffix(".fp16.safetensors"))
    models = {entry: {"model": "half"} for entry in ("clip_l", "clip_g", "vae")}
    trainer.set(**models, kohya_cache={"sample": False}).run()
    trainer.check_texts()
    trainer.check_latents()


@pytest.mark.parametrize("name", ["sdxl"])
def test_a_vae_that_overflows_float16_runs_in_float32(trainer):
    trainer.folder = str(shutil.copytree(trainer.folder, trainer.project / "large"))
    file = f"{trainer.folder}/vae/diffusion_pytorch_model.safetensors"
    weights = load_file(file)
    save_file(weights | {"encoder.conv_in.weight": weights["encoder.conv_in.weight"] * 3e5}, file)
    assert trainer.latents_only(vae={"model": "large", "precision": "float16"}).run()["kept"] == 3
    trainer.check_latents()


@pytest.mark.parametrize("name", ["sdxl"])
@pytest.mark.parametrize("comes_later", [False, True])
def test_an_older_cache_that_the_sdxl_trainer_prefers_is_in_the_way(trainer, comes_later):
    trainer.latents_only()
    if comes_later:
        trainer.project.run()
    np.savez(trainer.project / "images/wide.npz", latents=np.zeros(4))
    before = trainer.caches()
    with pytest.raises(PipelineError, match=r"wide\.npz is in the way.*existing: replace"):
        trainer.project.run()
    assert trainer.caches() == before
    trainer.set(kohya_cache={"existing": "replace"}).run()
    assert "wide.npz" not in trainer.caches()
    trainer.check_latents()


@pytest.mark.parametrize("name", ["sdxl", "sd3"])
def test_latents_that_an_earlier_release_scaled_are_written_again(trainer, name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delitem(FORMATS, name)
        trainer.project.spec["exports"]["kohya_cache"] = {
            "kind": "kohya_cache",
            "latents": "vae/image",
            "suffix": name,
            **dict.fromkeys(ENTRIES[name]),
        }
        trainer.latents_only().run()
    assert computed(trainer.project.run()) == {"vae/image": 0}
    trainer.check_latents()
    assert len(trainer.load(trainer.latent_file)) == 3


@pytest.mark.parametrize("name", ["flux"])
def test_a_resolution_may_be_a_width_and_a_height(trainer):
    trainer.latents_only(vae={"buckets": {"resolution": [48, 16], "enable": False}}).run()
    trainer.check_latents()
    assert trainer.load("long_0032x0032_flux.npz")["latents_2x6"].shape == (16, 2, 6)


@pytest.mark.parametrize(("name", "t5"), [("sdxl", None), ("flux", 512), ("sd3", 256)])
def test_init_prints_the_trainers_flags(project, name, t5):
    project.write("images/a.jpg", jpeg(0))
    printed = project.cli("init", "images", "--recipe", name).out
    [flags] = [line for line in printed.splitlines() if line.startswith("trainer flags: ")]
    assert flags.removeprefix("trainer flags: ") == (
        "--cache_latents --cache_latents_to_disk --cache_text_encoder_outputs "
        "--cache_text_encoder_outputs_to_disk --network_train_unet_only "
        + (f"--t5xxl_max_token_length {t5} " if t5 else "")
        + "--resolution 1024 --enable_bucket --min_bucket_reso 256 --max_bucket_reso 1024 "
        "--bucket_reso_steps 64 --caption_extension .txt"
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flux"])
def test_a_real_t5_gives_the_same_states_in_every_row(trainer):
    from transformers import T5EncoderModel

    model = "google-t5/t5-small"
    trainer.set(t5={"model": model, "subfolder": None}).run()
    real = T5EncoderModel.from_pretrained(model).requires_grad_(False)
    outputs, tokens = kohya.run(real, model, list(CAPTIONS.values()), 512)
    for row, stem in enumerate(CAPTIONS):
        cache = trainer.load(f"{stem}_flux_te.npz")
        assert_close(cache["t5_out"], outputs.last_hidden_state[row].numpy())
        np.testing.assert_array_equal(cache["t5_attn_mask"], tokens.attention_mask[row].numpy())
