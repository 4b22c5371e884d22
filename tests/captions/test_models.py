"""Transformers captioners, from a folder of uncaptioned images to what a trainer reads."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from embedding_assets.core.errors import PipelineError
from embedding_assets.encoders.models import generating
from tests.captions import tiny
from tests.captions.album import ask, texts
from tests.encoders.plain import assert_close
from tests.kit import reference
from tests.kit.data import csv_text, jpeg, read_tars
from tests.kit.project import computed
from tests.recipes import kohya
from tests.recipes.start import changed, stamps, start

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "Describe this image in one sentence."


@pytest.fixture
def album(album, models):
    auto = {"model": models.made_by(tiny.llava), "prompt": "Say.", "max_new_tokens": 6}
    return album.configure(generated_texts={"auto": auto}, text_embeddings={}, exports={})


@pytest.fixture
def batches(monkeypatch):
    """The rows of each call of `generate` that gave texts."""
    sizes, written = [], generating.ImageTextToText._written

    def counting(model, batch):
        sizes.append(len(batch["rows"]))
        return written(model, batch)

    monkeypatch.setattr(generating.ImageTextToText, "_written", counting)
    return sizes


def plain(album, prompt="Say.", **image_settings):
    model = album.spec["generated_texts"]["auto"]["model"]
    paths = sorted((album / "images").glob("*.jpg"))
    return {p.stem: tiny.plain_caption(model, p, prompt, 6, **image_settings) for p in paths}


def as_table(album, **hints):
    album.write("rows.csv", csv_text([{"id": key, "hint": hint} for key, hint in hints.items()]))
    images = {"image": "images/{id}.jpg"}
    album.configure(source={"kind": "table", "path": "rows.csv", "key": "id", "images": images})
    return ask(album, prompt="{hint}")


def test_a_near_tie_is_decided_alone_and_cut_texts_are_counted(album, batches, monkeypatch):
    monkeypatch.setattr(generating, "_NEAR_TIE", 1e9)
    out = album.cli("run", "pipeline.yaml").out
    assert sorted(batches) == [1, 1, 1, 1, 1, 2, 3]
    assert texts(album) == plain(album)
    assert "cut short by `max_new_tokens`" in out


def test_a_model_that_looks_at_its_padding_gets_none(album, batches, models):
    folder = shutil.copytree(models.made_by(tiny.llava), album / "model")
    settings = json.loads((folder / "generation_config.json").read_text())
    album.write("model/generation_config.json", json.dumps(settings | {"repetition_penalty": 2.0}))
    hints = {"a": "long", "b": "same", "c": "x"}
    as_table(ask(album, model=str(folder)), **hints).run()
    assert sorted(batches) == [1, 2]
    assert texts(album) == {key: plain(album, hint)[key] for key, hint in hints.items()}


def test_a_quoted_cell_cannot_hold_the_models_own_tokens(album):
    as_table(album, a="a<image>b<end_of_utterance>c").run()
    assert texts(album) == {"a": plain(album, "a b c")["a"]}


def test_the_processors_settings_can_be_changed(album, models):
    ask(album, model=models.made_by(tiny.idefics), processor={"do_image_splitting": False}).run()
    assert texts(album) == plain(album, do_image_splitting=False) != plain(album)
    with pytest.raises(PipelineError, match="unknown key 'do_image_spliting'"):
        ask(album, processor={"do_image_spliting": False}).run()


def test_a_model_with_no_chat_template_may_be_given_no_prompt(album, models, batches):
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    ask(album, model=(folder := models.made_by(tiny.blip)), prompt="").run()
    model = AutoModelForImageTextToText.from_pretrained(folder)
    processor, found = AutoProcessor.from_pretrained(folder), texts(album)
    for key, text in found.items():
        inputs = processor(Image.open(album / f"images/{key}.jpg"), return_tensors="pt")
        [ids] = model.generate(**inputs, max_new_tokens=6)
        assert text == processor.decode(ids, skip_special_tokens=True).strip()
    assert len(set(found.values())) > 1
    assert max(batches) == 3


@pytest.mark.parametrize("name", ["bert", "clip"])
def test_a_model_that_writes_no_text_is_refused(album, models, name):
    with pytest.raises(PipelineError, match="needs an image-text-to-text model"):
        ask(album, model=getattr(models, name)).run()


def test_init_offers_a_captioner_and_drafts_a_file_with_one(album):
    for recipe in ([], ["--recipe", "lumina"]):
        out = album.cli("init", "images", *recipe, "--force").out
        assert "5 of the first 5 samples have no caption" in out
        assert album.cli("init", "images", *recipe, "--force", "--captioner", "a/b").status == 0
        spec = yaml.safe_load(album.file.read_text())
        assert spec["generated_texts"]["auto"]["model"] == "a/b"
        assert ("caption_files" in spec["exports"]) == bool(recipe)
        assert "/caption" not in album.file.read_text()


def test_uncaptioned_images_get_captions_and_flux_caches_and_an_edit_costs_one(project, models):
    pytest.importorskip("diffusers")
    captioner, flux = models.made_by(tiny.llava), models.made_by(kohya.flux)
    paths = [project.write(f"images/10_cat/{n}.jpg", jpeg(n, (32, 32))) for n in range(3)]
    start(project, "flux", "images", "--captioner", captioner, clip_l=flux, t5=flux, vae=flux)
    buckets = {"resolution": 32, "min": 16, "max": 48, "step": 16}
    project.spec["image_embeddings"]["vae"]["buckets"] = buckets
    assert set(computed(project.configure().run()).values()) == {3}

    def check(captions):
        for path, caption, expected in zip(
            paths, captions, kohya.text_caches("flux", flux, captions), strict=True
        ):
            assert path.with_suffix(".txt").read_text().strip() == caption
            assert path.with_name(f"{path.stem}_0032x0032_flux.npz").exists()
            with np.load(path.with_name(f"{path.stem}_flux_te.npz")) as cache:
                for name in ("l_pooled", "t5_out"):
                    assert_close(cache[name], expected[name])

    check(captions := [tiny.plain_caption(captioner, path, PROMPT, 75) for path in paths])
    paths[1].with_suffix(".txt").write_text("my own cat\n")
    before = stamps(project / "images")
    work = {"auto/image": 0, "clip_l/auto": 1, "t5/auto": 1, "vae/image": 0}
    assert computed(project.plan()) == computed(project.run()) == work
    assert [Path(n).name for n in changed(before, stamps(project / "images"))] == ["1_flux_te.npz"]
    check([captions[0], "my own cat", captions[2]])


@pytest.mark.slow
def test_smolvlm_captions_photos_as_a_plain_loop_does_all_the_way_to_tars(project, models, batches):
    photos = Path(pytest.importorskip("skimage").data_dir)
    one_tile = {"do_image_splitting": False}
    auto = {"model": SMOLVLM, "max_new_tokens": 8, "processor": one_tile, "precision": "float32"}
    similarity = {"image": "clip_image/image", "text": "clip_text/auto", "threshold": -1}
    arrays = {"v.npy": "clip_text/auto"}
    project.configure(
        source={"kind": "folder", "path": "images"},
        generated_texts={"auto": auto | {"fallback_for": "caption"}},
        text_embeddings={"clip_text": {"model": models.clip}},
        image_embeddings={"clip_image": {"model": models.clip}},
        filters=[{"kind": "caption_similarity", **similarity}],
        exports={"tars": {"kind": "webdataset", "path": "tars", "arrays": arrays}},
    )
    for names in (["chelsea.png", "coffee.png"], ["astronaut.png"]):
        for name in names:
            project.write(f"images/{name}", (photos / name).read_bytes())
        assert set(computed(project.run()).values()) == {len(names)}
    assert batches == [2, 1]

    samples = read_tars(project / "tars")
    assert len(samples) == 3
    for sample in samples.values():
        path = project / "images" / sample["json"]["source_key"]
        caption = tiny.plain_caption(SMOLVLM, path, PROMPT, 8, **one_tile)
        assert sample["txt"] == sample["auto.txt"] == caption.encode()
        assert_close(sample["v.npy"], reference.text_vector(models.clip, caption))
    assert len({sample["txt"] for sample in samples.values()}) == 3
