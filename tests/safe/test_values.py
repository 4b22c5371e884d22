"""Stored values and decisions are right under the default settings."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

from embedding_assets.api.buckets import BucketSampler
from embedding_assets.compute.device import Device
from embedding_assets.encoders.models.generating import ImageTextToText
from embedding_assets.stages import agreement
from tests.captions import tiny
from tests.encoders.plain import assert_close
from tests.kit.data import encoded, jpeg, picture, read_tars
from tests.kit.models import letter_tokenizer
from tests.kit.project import computed
from tests.safe.kit import TARS, WORDS, texts

ROWS = {f"k{n}": "x" * (n + 1) for n in range(6)}


def firsts(project):
    return project.data().matrix("w/t")[1][:, 0].tolist()


def test_a_model_whose_output_has_changed_shares_no_column_with_its_old_rows(project, monkeypatch):
    texts(project, ROWS, text_embeddings=WORDS, shard_size=2).run()
    monkeypatch.setenv("WORDS_SHIFT", "100")
    result = texts(project, ROWS | {"k6": "x" * 7}).run()
    assert firsts(project) == list(range(101, 108))
    assert ["no longer gives the values" in warning for warning in result["warnings"]] == [True]
    assert computed(project.run()) == {"w/t": 0}


@pytest.mark.parametrize(("shift", "again"), [(0, 0), (100, 6)])
def test_new_library_versions_are_tried_on_stored_rows(project, monkeypatch, shift, again):
    texts(project, ROWS, text_embeddings=WORDS, shard_size=2).run()
    installed = agreement._installed() | {"torch": "99.0"}
    monkeypatch.setattr(agreement, "_installed", lambda: installed)
    monkeypatch.setattr(torch, "__version__", "99.0")
    monkeypatch.setenv("WORDS_SHIFT", str(shift))
    assert len(project.plan()["stale_shards"]) == 3

    result = project.run()
    assert (computed(result), firsts(project)) == ({"w/t": again}, [shift + n for n in range(1, 7)])
    assert any("torch 99.0" in warning for warning in result["warnings"]) == bool(shift)
    assert project.plan()["stale_shards"] == []


def test_exact_copies_stay_only_in_the_smallest_split(project):
    rows = {f"k{n}": f"text {n % 5}" for n in range(60)}
    repacked = {"tars": TARS["tars"] | {"repack": 100}}
    texts(project, rows, splits={"train": 0.8, "val": 0.2}, exports=repacked).run()
    table = project.data().table()
    assert set(table["status"]) == {"kept", "filtered"}
    for _, copies in table.groupby("t"):
        smallest = "val" if "val" in set(copies["split"]) else "train"
        assert list(copies["status"] == "kept") == list(copies["split"] == smallest)
    assert all(r.startswith("split_copy: copy of k") for r in table["reason"] if r)
    assert len(read_tars(project / "tars")) == sum(table["status"] == "kept")


@pytest.mark.parametrize(
    ("options", "outcomes"),
    [
        (
            {"min": "2023-01-01"},
            {"02/03/2024": "kept", "2.3.2022": "filtered", "2 Mar 2024": "kept", "NaN": "filtered"},
        ),
        (
            {"max": "2024-02-15"},
            {
                "02/03/2024": "failed",
                "2.3.2024": "filtered",
                "13/02/2024": "kept",
                "soon": "failed",
            },
        ),
        (
            {"max": "2024-02-15", "day_first": False},
            {"02/03/2024": "kept", "2024-02-15 23:00": "kept", "2024:02:16 01:00:00": "filtered"},
        ),
        (
            {"equals": "2024-03-02", "blank": "keep"},
            {"2 Mar 2024": "kept", "3 Feb 2024": "filtered", "nan": "kept"},
        ),
    ],
)
def test_where_compares_dates_as_dates(project, options, outcomes):
    rows = {cell: {"t": cell, "Taken": cell} for cell in outcomes}
    texts(project, rows, filters=[{"kind": "where", "column": "taken", **options}]).run()
    assert {key: status for key, (status, _) in project.outcomes().items()} == outcomes


def test_a_parquet_export_holds_every_pooled_vector_by_default(project):
    texts(
        project, ROWS, text_embeddings=WORDS, exports={"p": {"kind": "parquet", "path": "out"}}
    ).run()
    assert pq.read_table(project / "out")["w_t"].to_pylist() == [[n] * 32 for n in range(1, 7)]


@pytest.mark.parametrize("seed", range(4))
def test_under_accelerate_every_sample_comes_and_each_batch_has_one_shape(seed):
    shard = pytest.importorskip("accelerate.data_loader").BatchSamplerShard
    shapes = np.array([[0]] * 9 + [[1]] * 6 + [[2]] * 3)
    ranks = [list(shard(BucketSampler(shapes, 4, True, False, seed, 0, 1), 2, n)) for n in (0, 1)]
    assert len(ranks[0]) == len(ranks[1])
    assert sorted(index for batch in ranks[0] + ranks[1] for index in batch) == list(range(18))
    assert all(len(set(shapes[batch, 0])) == 1 for batch in ranks[0] + ranks[1])


def test_a_kohya_export_has_its_clip_read_captions_as_the_trainer_does(project, models):
    for name, caption in {"a": "it\u2019s salt &amp; pepper", "b": "plain"}.items():
        project.write(f"in/{name}.jpg", jpeg(0))
        project.write(f"in/{name}.txt", caption)
    clip = {
        "model": models.clip,
        "output": "tokens",
        "layer": -2,
        "padding": "keep",
        "attention_mask": False,
    }
    encoders = {"l": clip, "g": clip | {"pooled": True, "projection": True}}
    project.configure(source={"kind": "folder", "path": "in"}, text_embeddings=encoders).run()
    cache = {"kind": "kohya_cache", "suffix": "sdxl", "clip_l": "l/caption", "clip_g": "g/caption"}

    assert computed(project.configure(exports={"cache": cache}).run()) == {
        "l/caption": 1,
        "g/caption": 1,
    }
    ids = letter_tokenizer(77)("it's salt & pepper", padding="max_length")["input_ids"]
    assert project.data().get("a.jpg", "l/caption:input_ids").tolist() == ids


def test_code_in_a_model_can_read_torchs_older_precision_switches():
    with Device.choose("cpu", "float32").exact():
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def captioned(project, model, **options):
    project.write("in/a.jpg", jpeg(0))
    captioner = {"model": model, "max_new_tokens": 6, **options}
    project.configure(source={"kind": "folder", "path": "in"}, generated_texts={"auto": captioner})
    return project.cli("run", "pipeline.yaml", "--job-offset", "0", "--job-count", "1")


def test_a_caption_starts_after_the_prompt_though_generate_scores_one_more_step(
    project, models, monkeypatch
):
    generate, model = ImageTextToText._generate, models.made_by(tiny.llava)

    def one_more(self, batch, **settings):
        found = generate(self, batch, **settings)
        for processor in settings.get("logits_processor", ()):
            processor(found.sequences, torch.rand(len(found.sequences), 9))
        return found

    monkeypatch.setattr(ImageTextToText, "_generate", one_more)
    assert captioned(project, model, prompt="a").status == 0
    expected = tiny.plain_caption(model, project / "in/a.jpg", "a", 6)
    assert list(project.data().table()["auto"]) == [expected]


def test_a_caption_that_a_forced_end_token_cuts_is_counted(project, models):
    folder = shutil.copytree(models.made_by(tiny.llava), project / "model")
    settings = json.loads((folder / "generation_config.json").read_text())
    ends = np.ravel(settings["eos_token_id"]).tolist()
    settings |= {"forced_eos_token_id": ends[0], "min_new_tokens": 5}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert "1 text cut short" in captioned(project, "model").out


def thinker(folder):
    """Each word is followed by the next of one sentence, whatever the image."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<unk>", "<think>", "hmm", "well", "</think>", "A", "car.", "</s>"]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="</s>",
        additional_special_tokens=["<image>"],
    )
    size = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **size),
        text_config=transformers.LlamaConfig(vocab_size=10, **size),
        image_token_index=9,
        vision_feature_layer=-1,
        tie_word_embeddings=False,
    )
    model = transformers.LlavaForConditionalGeneration(config).requires_grad_(False)
    for weight in model.model.language_model.layers.parameters():
        weight.zero_()
    model.get_input_embeddings().weight.copy_(torch.eye(10, 16))
    model.lm_head.weight.copy_(torch.eye(10, 16).roll(1, 0))
    model.generation_config.eos_token_id = 8
    model.save_pretrained(folder)
    template = "<image> <think>{% if enable_thinking is false %} </think>{% endif %}"
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    extra = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(
        images, tokenizer, 4, chat_template=template, **extra
    ).save_pretrained(folder)


@pytest.mark.parametrize(
    ("thinks", "most", "caption"), [(None, 3, "A car."), (True, 6, "A car."), (True, 2, "")]
)
def test_a_captioners_reasoning_is_not_its_caption(project, models, thinks, most, caption):
    template = {"enable_thinking": thinks} if thinks else {}
    call = captioned(project, models.made_by(thinker), max_new_tokens=most, chat_template=template)
    assert call.status == 0, call.err
    assert list(project.data().table()["auto"]) == [caption]


def test_openclip_embeds_images_without_its_text_towers_repository(project, models):
    open_clip = pytest.importorskip("open_clip")

    def configure(name):
        text = {"hf_model_name": name, "hf_pooler_type": "mean_pooler", "hf_proj_type": "linear"}
        vision = {"image_size": 32, "patch_size": 8, "width": 64, "layers": 1}
        settings = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": text}
        project.write("clip/open_clip_config.json", json.dumps({"model_cfg": settings}))

    configure(models.bert)
    model, _, steps = open_clip.create_model_and_transforms(f"local-dir:{project / 'clip'}")
    safetensors.torch.save_file(model.state_dict(), project / "clip/open_clip_model.safetensors")
    configure(str(project / "gone"))
    image = project.write("in/a.png", encoded(picture(0), "PNG"))
    encoders = {"clip": {"model": "clip", "precision": "float32"}}
    project.configure(source={"kind": "folder", "path": "in"}, image_embeddings=encoders).run()
    expected = model.eval().encode_image(steps(Image.open(image))[None], normalize=False)[0]
    assert_close(project.data().get("a.png", "clip/image"), expected.detach().numpy())
