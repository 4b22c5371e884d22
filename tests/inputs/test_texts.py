"""Keys, texts and numbers reach every output exactly, or their sample says why not."""

import json
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

from embedding_assets.core.errors import EmbeddingAssetsError
from tests.inputs.scanning import run_source
from tests.kit import reference
from tests.kit.data import csv_text, read_tars

TABLE = {"kind": "table", "path": "t.csv", "key": "id", "texts": {"caption": "caption"}}


def table(project, captions, **sections):
    project.write("t.csv", csv_text([{"id": k, "caption": c} for k, c in captions.items()]))
    return project.configure(source=TABLE, **sections)


def test_ids_and_captions_that_look_like_values_stay_as_written_in_every_output(project):
    captions = {"007": "None", "7": "null", "1e3": "nan", "NA": "NA", "1234567890123456789": "1.0"}
    exports = {
        "tars": {"kind": "webdataset", "path": "shards"},
        "vectors": {"kind": "parquet", "path": "vectors"},
        "each": {"kind": "sample_h5", "path": "each/{id}.h5"},
        "one": {"kind": "embeddings_h5", "path": "one.h5"},
    }
    table(project, captions, exports=exports).run()

    for frame in (project.data().table(), pd.read_parquet(project / "vectors")):
        assert dict(frame[["key", "caption"]].values) == captions
    tars = read_tars(project / "shards")
    assert {key: sample["txt"].decode() for key, sample in tars.items()} == captions
    assert {s["json"]["id"]: s["json"]["caption"] for s in tars.values()} == captions
    for key, caption in captions.items():
        with h5py.File(project / f"each/{key}.h5") as file:
            assert file["text"][0].decode() == caption
    with h5py.File(project / "one.h5") as file:
        assert [file[str(n)].attrs["key"] for n in range(5)] == list(captions)


def test_a_repeated_key_is_refused_and_the_options_keep_the_first_or_merge(project):
    project.write("t.csv", "id,caption\na,one\nb,other\na,two\na,one\n")
    call = project.configure(source=TABLE).cli("plan", "pipeline.yaml")
    assert call.status == 2
    assert all(part in call.err for part in ("line 2", "line 4", "on_duplicate: first", "merge"))

    result = project.configure(source=TABLE | {"on_duplicate": "first"}).run()
    assert project.data().table()["caption"].tolist() == ["one", "other"]
    assert result["warnings"] == ["2 row(s) repeat an earlier key and were left out."]
    project.configure(source=TABLE | {"on_duplicate": "merge"}).run()
    assert project.data().table()["caption"].tolist() == [["one", "two"], ["other"]]


@pytest.mark.parametrize("order", [1, -1])
def test_a_bad_row_neither_hides_nor_clashes_with_a_good_row_of_its_key(project, order):
    project.write("t.csv", "id,caption\n" + "".join(["a,good\n", "a,too,many\n"][::order]))
    result = project.configure(source=TABLE).run()
    assert (result["kept"], result["failed"]) == (1, 1)
    assert project.data().table().set_index("key")["caption"]["a"] == "good"


def test_empty_text_is_filtered_only_if_an_encoder_needs_it(project, models):
    table(project, {"a": "words", "b": "", "c": "  "}).run()
    assert set(project.outcomes().values()) == {("kept", "")}

    project.configure(text_embeddings={"bert": {"model": models.bert}}).run()
    no_text = "filtered", "no_text"
    assert project.outcomes() == {"a": ("kept", ""), "b": no_text, "c": no_text}


def test_a_long_text_is_truncated_with_its_end_token_and_stored_in_full(project, models):
    long = "many words " * 30
    table(project, {"a": long, "b": "short"}, text_embeddings={"bert": {"model": models.bert}})
    project.spec["text_embeddings"]["states"] = {"model": models.bert, "output": "tokens"}
    call = project.configure().cli("run", "pipeline.yaml")

    assert "bert/caption: 1 text truncated" in call.out
    data = project.data()
    ids = data.get("a", "states/caption", array="input_ids")
    assert (len(ids), ids[-1]) == (64, reference.tokenizer(models.bert).eos_token_id)
    expected = reference.text_vector(models.bert, long)
    np.testing.assert_allclose(data.get("a", "bert/caption"), expected, atol=1e-4)
    assert data.table()["caption"][0] == long


def test_odd_characters_are_read_back_and_a_lone_surrogate_fails_alone(project, models):
    good = {"nul": "a\0b", "emoji": "👩‍💻 ✅", "שלום": "مرحبا \u202ebye", "escape": "\x1b[31m"}
    rows = good | {"half": "a \ud83d", "\udc00": "bad key", "k\0": "bad key"}
    lines = (json.dumps({"id": key, "caption": caption}) for key, caption in rows.items())
    project.write("t.jsonl", "\n".join(lines))
    project.spec["text_embeddings"] = {"bert": {"model": models.bert}}
    result = run_source(project, **TABLE | {"path": "t.jsonl"})

    assert result["reasons"] == {"bad_text": 2, "bad_key": 1}
    assert {k: s["txt"].decode() for k, s in read_tars(project / "shards").items()} == good
    for key, caption in good.items():
        expected = reference.text_vector(models.bert, caption)
        np.testing.assert_allclose(project.data().get(key, "bert/caption"), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("bias", "dtype", "remedy"),
    [(np.nan, "float32", "set `model`"), (1e6, "float16", "set `dtype: float32`")],
)
def test_values_that_are_not_finite_are_never_stored(project, models, bias, dtype, remedy):
    shutil.copytree(models.bert, project / "bert")
    weights = load_file(project / "bert/model.safetensors")
    weights["encoder.layer.1.output.LayerNorm.bias"][0] = bias
    save_file(weights, project / "bert/model.safetensors", {"format": "pt"})
    encoder = {"model": "bert", "output": "tokens", "dtype": dtype}
    table(project, {"a": "words"}, text_embeddings={"bert": encoder})

    with pytest.raises(EmbeddingAssetsError, match=f"not_finite: .*{remedy}"):
        project.run()
    with pytest.raises(KeyError, match="not_finite"):
        project.data().get("a", "bert/caption")
    assert not list((project / "store/embeddings").rglob("*.h5"))
