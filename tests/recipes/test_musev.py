"""The recipe `musev`, against the trainer's own steps written out plainly."""

import math
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

from embedding_assets.exports import EXPORT_KINDS
from tests.kit.data import csv_text
from tests.kit.models import letter_tokenizer
from tests.recipes.musubi import VAE_2D
from tests.video.kit import decoded, panning, written

diffusers = pytest.importorskip("diffusers")
PREFIX = "CompVis_stable-diffusion-v1-4"


def musev_models(folder):
    import transformers

    shape = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    text = transformers.CLIPTextConfig(vocab_size=99, bos_token_id=2, eos_token_id=98, **shape)
    transformers.CLIPTextModel(text).save_pretrained(folder / "text_encoder")
    letter_tokenizer(77).save_pretrained(folder / "tokenizer")
    diffusers.AutoencoderKL(**VAE_2D).save_pretrained(folder / "vae")
    vision = transformers.CLIPVisionConfig(patch_size=32, projection_dim=24, **shape)
    transformers.CLIPVisionModelWithProjection(vision).save_pretrained(
        folder / "models/image_encoder"
    )


def cropped(frame, width, height):
    image, (h, w) = Image.fromarray(frame), frame.shape[:2]
    if w / h >= width / height:
        spare = (w - h * width / height) / 2
        box = math.ceil(spare), 0, min(math.ceil(w - spare), w - 1), h - 1
    else:
        spare = (h - w * height / width) / 2
        box = 0, math.ceil(spare), w - 1, min(math.ceil(h - spare), h - 1)
    return image.crop(box).resize((width, height), Image.Resampling.BICUBIC)


def test_the_recipe_writes_every_dataset_and_the_csv_file(project, models, monkeypatch):
    import transformers

    folder = models.made_by(musev_models)
    videos = {"1": written(panning(1, 9, (100, 40))), "2": written(panning(2, 4, (40, 70)))}
    for name, data in videos.items():
        project.write(f"clips/{name}.mp4", data)
    rows = [
        {"videoid": n, "page_dir": d, "name": f'say "{n}", twice'}
        for n, d in (("1", "p1"), ("2", ""), ("3", "p1"))
    ]
    project.write("webvid.csv", csv_text(rows))
    assert project.cli("init", "webvid.csv", "--recipe", "musev").status == 0
    text = project.file.read_text().replace("512", "64").replace("320", "40")
    for name in ("CompVis/stable-diffusion-v1-4", "h94/IP-Adapter"):
        text = text.replace(name, folder)
    project.spec = yaml.safe_load(text)

    project.configure().run()

    table = pd.read_csv(project / "musev.csv")
    paths = [str(project / f"embeddings/{name}.h5py") for name in ("p1/1", "pagedir_none/2")]
    assert table.to_dict("list") == {
        "prompt": [row["name"] for row in rows[:2]],
        "emb_path": paths,
        "frames_num": [5, 2],
    }
    vae = diffusers.AutoencoderKL.from_pretrained(f"{folder}/vae").requires_grad_(False)
    clip = transformers.CLIPVisionModelWithProjection.from_pretrained(
        f"{folder}/models/image_encoder"
    ).requires_grad_(False)
    for path, data in zip(paths, videos.values(), strict=True):
        frames = [cropped(frame, 64, 40) for frame in decoded(data)[::2]]
        pixels = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2) / 127.5 - 1
        expected = {
            f"{PREFIX}_vae_w=64_h=40_encoder_quant_emb": vae.quant_conv(vae.encoder(pixels)),
            "CLIPVisionModelWithProjection_ip_adapter_w=64_h=40_image_embeds": clip(
                **transformers.CLIPImageProcessorPil()(frames, return_tensors="pt")
            ).image_embeds,
        }
        with h5py.File(path) as file:
            for name, values in expected.items():
                assert file[name].dtype == np.float16
                np.testing.assert_allclose(file[name][()], values, rtol=2e-3, atol=2e-3)
            numbers = file[f"{PREFIX}_vae_w=64_h=40_sample_indexs"][()]
            assert (numbers.dtype, numbers.tolist()) == (
                np.uint32,
                list(range(0, 2 * len(frames), 2)),
            )
            assert file[f"{PREFIX}_CLIPEncoderLayer_last_hidden_state_0"].shape == (1, 77, 32)
            assert len(file["tag"]) == 20

    shutil.move(project.root, moved := project.root.with_name("moved"))
    project.root = moved
    project.run()
    assert pd.read_csv(project / "musev.csv").emb_path[0] == str(moved / "embeddings/p1/1.h5py")
    before = (project / "musev.csv").stat().st_mtime_ns
    monkeypatch.setattr(EXPORT_KINDS["csv"], "code_version", 2)
    project.run()
    assert (project / "musev.csv").stat().st_mtime_ns != before
