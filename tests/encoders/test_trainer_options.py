"""bfloat16, plugins' named arrays, long CLIP prompts, single files and trigger words."""

import io

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch
import transformers
from safetensors.torch import load_file, save_file

from embedding_assets.core.dtypes import rounded
from embedding_assets.core.errors import PipelineError
from embedding_assets.exports.safetensors_file import write_safetensors
from tests.kit.data import csv_text, jpeg
from tests.kit.models import letter_tokenizer

TEXTS = {
    "short": "a cat",
    "exact": "x" * 75,
    "long": "a dog runs far. " * 7,
    "cut": "many words " * 30,
}


def with_texts(project, encoders, **sections):
    project.write("t.csv", csv_text([{"id": key, "text": text} for key, text in TEXTS.items()]))
    source = {"kind": "table", "path": "t.csv", "key": "id", "texts": {"text": "text"}}
    return project.configure(source=source, text_embeddings=encoders, **sections)


def test_rounding_to_bfloat16_equals_torch_s():
    values = np.random.default_rng(0).integers(0, 1 << 32, 100_000, np.uint32)
    values = np.concatenate([values, values & 0xFFFF8000]).view(np.float32)

    np.testing.assert_array_equal(
        rounded(values, "bfloat16"), torch.from_numpy(values).bfloat16().float()
    )


def test_our_safetensors_files_have_the_library_s_bytes():
    kinds = ["u8", "i8", "f8", "f4", "u4", "i4", "f2", "u2", "i2", "i1", "u1", "?"]
    arrays = {
        f"é{9 - n % 10}{n}": np.arange(6).reshape(2, 3).astype(kind)
        for n, kind in enumerate(kinds * 2)
    }
    write_safetensors(file := io.BytesIO(), arrays, ())

    assert file.getvalue() == safetensors.numpy.save(arrays)


def test_bfloat16_takes_half_the_room_and_reaches_every_reader(project, models):
    tokens = {"model": models.bert, "output": "tokens", "padding": "keep"}
    encoders = {
        "wide": tokens,
        "half": tokens | {"dtype": "bfloat16"},
        "v": {"model": models.bert, "dtype": "bfloat16"},
    }
    exports = {
        "stored": {
            "kind": "sample_arrays",
            "path": "a/{key}.safetensors",
            "arrays": {"x": "half/text", "ids": "half/text:input_ids"},
        },
        "cast": {
            "kind": "sample_arrays",
            "path": "b/{key}.safetensors",
            "arrays": {"x": "wide/text"},
            "dtype": "bfloat16",
        },
        "rows": {"kind": "parquet", "path": "rows"},
    }
    with_texts(project, encoders, exports=exports).run()
    project.write("t.csv", (project / "t.csv").read_text().replace("many", "some"))
    project.run()
    assert project.cli("gc").status == project.cli("verify").status == 0

    data = project.data()
    expected = torch.from_numpy(data.get("short", "wide/text")).bfloat16()
    np.testing.assert_array_equal(data.get("short", "half/text"), expected.float())
    for folder in "ab":
        torch.testing.assert_close(
            load_file(project / f"{folder}/short.safetensors")["x"], expected, rtol=0, atol=0
        )
    keys, matrix = data.matrix("v/text")
    np.testing.assert_array_equal(matrix, [data.get(key, "v/text") for key in keys])
    np.testing.assert_array_equal(matrix, pq.read_table(project / "rows")["v_text"].to_pylist())
    import h5py

    [segment] = (project / "store/embeddings/half").rglob("*.h5")
    with h5py.File(segment) as file:
        assert file["hidden_state/values"].dtype.itemsize == 2


PLUGIN = """
import numpy as np
from embedding_assets.plugins import TextEncoder

class Letters(TextEncoder):
    array_names = ("grid", "codes", "embedding")

    def encode(self, model, texts):
        return {
            "codes": [np.array(list(text.encode())) for text in texts],
            "grid": [np.full((len(text), 2, 3), 0.5) for text in texts],
            "embedding": [[len(text), 1] for text in texts],
        }

class Undeclared(TextEncoder):
    def encode(self, model, texts):
        return {"codes": np.ones((len(texts), 2))}
"""


def test_a_plugin_may_return_named_arrays_of_any_shape(project):
    project.write("named_arrays.py", PLUGIN)
    exports = {
        "files": {"kind": "sample_arrays", "path": "a/{key}.npz", "arrays": {"c": "p/text:codes"}}
    }
    with_texts(
        project, {"p": {"kind": "named_arrays:Letters", "dtype": "float16"}}, exports=exports
    ).run()

    for key, text in TEXTS.items():
        grid = project.data().get(key, "p/text")
        assert (grid.dtype, grid.shape, grid.min()) == (np.float16, (len(text), 2, 3), 0.5)
        assert np.load(project / f"a/{key}.npz")["c"].astype(np.uint8).tobytes() == text.encode()
    with pytest.raises(PipelineError, match=r"array_names = \('codes',\)"):
        with_texts(project, {"p": {"kind": "named_arrays:Undeclared"}}, exports={}).run()


def projected_clip(folder):
    shape = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 48,
    }
    config = transformers.CLIPTextConfig(
        vocab_size=99, bos_token_id=2, eos_token_id=98, projection_dim=32, **shape
    )
    transformers.CLIPTextModelWithProjection(config).save_pretrained(folder)
    letter_tokenizer(77).save_pretrained(folder)


CLIP = {
    "output": "tokens",
    "layer": -2,
    "padding": "keep",
    "attention_mask": False,
    "pooled": True,
    "projection": True,
}


@pytest.mark.parametrize("pad", [0, 98])
def test_long_prompts_are_read_in_windows_as_sd_scripts_reads_them(project, models, pad):
    folder = models.made_by(projected_clip)
    with_texts(
        project, {"g": CLIP | {"model": folder, "max_token_length": 225, "pad_token_id": pad}}
    ).run()

    model = transformers.CLIPTextModelWithProjection.from_pretrained(folder).requires_grad_(False)
    for key, text in TEXTS.items():
        ids = letter_tokenizer(77)(text, truncation=True, max_length=227).input_ids
        ids += [pad] * (227 - len(ids))
        windows = [[ids[0], *ids[start : start + 75], ids[-1]] for start in (1, 76, 151)]
        for window in windows if pad == 0 else ():
            window[-1] = window[-1] if window[-2] in (0, 98) else 98
            window[1] = window[1] or 98
        outputs = model(torch.tensor(windows), output_hidden_states=True)
        states = outputs.hidden_states[-2].flatten(0, 1)
        expected = states[[0, *range(1, 76), *range(78, 153), *range(155, 230), 230]]
        np.testing.assert_allclose(project.data().get(key, "g/text"), expected, atol=1e-5)
        np.testing.assert_allclose(
            project.data().get(key, "g/text:pooled"), outputs.text_embeds[0], atol=1e-5
        )


def as_open_clip(weights):
    found = {"text_projection": weights.pop("text_projection.weight").T.contiguous()}
    for name, weight in weights.items():
        if "k_proj" in name or "v_proj" in name:
            continue
        if "q_proj" in name:
            weight = torch.cat([weights[name.replace("q_proj", f"{x}_proj")] for x in "qkv"])
        for ours, theirs in {
            "text_model.": "",
            "embeddings.position_embedding.weight": "positional_embedding",
            "embeddings.": "",
            "encoder.layers": "transformer.resblocks",
            "final_layer_norm": "ln_final",
            "layer_norm": "ln_",
            "self_attn": "attn",
            "q_proj.": "in_proj_",
            "fc1": "c_fc",
            "fc2": "c_proj",
        }.items():
            name = name.replace(ours, theirs)
        found[name] = weight
    return found


@pytest.mark.parametrize("form", ["alone", "in a checkpoint"])
def test_a_clip_is_found_in_a_single_file(project, models, form):
    folder = models.made_by(projected_clip)
    weights = load_file(f"{folder}/model.safetensors")
    if form == "in a checkpoint":
        smaller = {
            f"conditioner.embedders.0.transformer.{n}": w[:8].clone() for n, w in weights.items()
        }
        weights = smaller | {
            f"conditioner.embedders.1.model.{n}": w for n, w in as_open_clip(weights).items()
        }
    save_file(weights, project / "one.safetensors")
    encoders = {
        "folder": CLIP | {"model": folder},
        "file": CLIP | {"model": folder, "weights": "one.safetensors"},
    }

    assert with_texts(project, encoders).run()["columns"]["file/text"]["computed"] == 4

    for array in ("hidden_state", "pooled"):
        np.testing.assert_array_equal(
            *(project.data().get("long", f"{n}/text:{array}") for n in encoders)
        )
    save_file({n: w * 2 for n, w in weights.items()}, project / "one.safetensors")
    assert project.plan()["columns"]["file/text"]["computed"] == 4


def test_a_trigger_word_goes_before_the_captions_that_lack_it(project):
    for name, caption in {"a": "a dog", "b": "an ohwx dog", "c": "ohwxy", "d": None}.items():
        project.write(f"images/{name}.jpg", jpeg(ord(name)))
        if caption:
            project.write(f"images/{name}.txt", caption)

    project.configure(source={"kind": "folder", "path": "images", "trigger_word": "ohwx"}).run()

    assert project.data().table().caption.tolist() == [
        "ohwx, a dog",
        "an ohwx dog",
        "ohwx, ohwxy",
        "ohwx",
    ]
