"""Keys, texts and numbers reach every output exactly, or their sample says why not."""

import json
import shutil

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file, save_file

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from tests.inputs.scanning import run_source, scan, scan_table
from tests.kit import reference
from tests.kit.data import csv_text, jpeg, read_tars, tar_bytes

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


def scan_row(project, form, caption, name):
    """One sample whose metadata has `caption`, read with `name` as its text."""
    row, texts = {"id": "a", "caption": caption}, {"caption": name}
    if form in ("csv", "jsonl", "parquet"):
        frame = pd.DataFrame([row])
        saved = {"csv": frame.to_csv, "parquet": frame.to_parquet, "jsonl": lambda: json.dumps(row)}
        return scan_table(project.root, saved[form](), texts=texts)
    if form == "hdf5":
        with h5py.File(project / "a.h5", "w") as file:
            file["a/caption"] = json.dumps(caption)
        return scan("hdf5", project / "a.h5", texts=texts)
    files = {"a.jpg": jpeg(0), "a.json": json.dumps(row)}
    if form == "webdataset":
        return scan(form, project.write("a.tar", tar_bytes(files)), texts=texts)
    if form == "metadata":
        files = {"a.jpg": jpeg(0), "metadata.jsonl": json.dumps(row | {"file_name": "a.jpg"})}
    for path, content in files.items():
        project.write(f"in/{path}", content)
    return scan("folder", project / "in", caption_column=name)


TYPED = ["jsonl", "parquet", "webdataset", "folder", "metadata"]
SENTENCES = [{"raw": "Un café.", "tokens": ["un", "café"]}, {"raw": "Noir.", "tokens": ["noir"]}]


@pytest.mark.parametrize("form", [*TYPED, "csv", "hdf5"])
@pytest.mark.parametrize(
    ("caption", "name", "expected"),
    [
        (SENTENCES[0], "caption.raw", ["Un café."]),
        (SENTENCES, "caption.raw", ["Un café.", "Noir."]),
        ({"fr": SENTENCES[1]}, "caption.fr.raw", ["Noir."]),
    ],
)
def test_a_dotted_name_reaches_inside_an_object(project, form, caption, name, expected):
    found = scan_row(project, form, caption, name)
    assert (found.samples[0].texts, found.warnings) == ({"caption": expected}, [])


@pytest.mark.parametrize("form", TYPED)
@pytest.mark.parametrize("caption", [SENTENCES[0], SENTENCES])
def test_an_object_as_a_caption_fails_with_the_names_inside_it(project, form, caption):
    [reason] = scan_row(project, form, caption, "caption").failures.values()
    assert reason.startswith("bad_text")
    assert "caption.raw, caption.tokens" in reason


def test_a_parquet_map_is_an_object(project):
    kind = pa.map_(pa.string(), pa.string())
    captions = pa.array([[("en", "a cat"), ("de", "eine Katze")]], kind)
    pq.write_table(pa.table({"caption": captions}), project / "t.parquet")
    found = scan("table", project / "t.parquet", texts={"caption": "caption.de"})
    assert found.samples[0].texts == {"caption": ["eine Katze"]}


def test_a_dotted_name_that_no_row_has_is_named_and_a_column_of_that_name_wins(project):
    with pytest.raises(PipelineError, match=r"Did you mean 'caption\.raw'"):
        scan_row(project, "jsonl", SENTENCES, "caption.rwa")
    [warning] = scan_row(project, "webdataset", SENTENCES, "caption.rwa").warnings
    assert "Did you mean 'caption.raw'" in warning
    row = json.dumps({"id": 1, "a": {"b": "inside"}, "a.b": "column"})
    assert scan_table(project.root, row, texts={"caption": "a.b"}).captions == [("1", ["column"])]


@pytest.mark.parametrize("form", [*TYPED, "csv"])
@pytest.mark.parametrize(
    ("caption", "texts", "warnings"),
    [
        ("['a cat', \"it's\"]", ["a cat", "it's"], 0),
        ("['a'\n 'b']", ["a", "b"], 0),
        ('{"raw": "a"}', ['{"raw": "a"}'], 1),
        ("[draft] a cat [1]", ["[draft] a cat [1]"], 0),
    ],
)
def test_a_printed_list_gives_its_candidates(project, form, caption, texts, warnings):
    found = scan_row(project, form, caption, "caption")
    assert found.samples[0].texts == {"caption": texts}
    assert ["printed object" in warning for warning in found.warnings] == [True] * warnings


@pytest.mark.parametrize("form", ["folder", "webdataset", "table", "hdf5"])
@pytest.mark.parametrize(
    ("encoding", "caption"),
    [
        ("gbk", "一只猫坐在沙发上"),
        ("shift_jis", "猫がソファに座る"),
        ("cp1251", "кошка спит на диване"),
    ],
)
def test_a_legacy_encoding_fails_its_sample_until_it_is_named(project, form, encoding, caption):
    files, options = {"a.jpg": jpeg(0), "a.txt": caption.encode(encoding)}, {}
    if form == "folder":
        for name, content in files.items():
            project.write(f"in/{name}", content)
    elif form == "webdataset":
        project.write("in/a.tar", tar_bytes(files))
    else:
        options = {"texts": {"caption": "text"}}
        project.write("in/a.csv", b"text\n" + files["a.txt"])
        with h5py.File(project / "in/a.h5", "w") as file:
            file["a/text"] = np.bytes_(files["a.txt"])
    [reason] = scan(form, project / "in", **options).failures.values()
    assert reason.startswith("bad_text")
    assert "source.encoding" in reason
    found = scan(form, project / "in", encoding=encoding, **options)
    assert (found.samples[0].texts, found.warnings) == ({"caption": [caption]}, [])


def test_a_caption_file_in_utf16_with_no_mark_fails_until_it_is_named(project):
    project.write("in/a.jpg", jpeg(0))
    project.write("in/a.txt", "a cat".encode("utf-16-le"))
    assert "source.encoding" in scan("folder", project / "in").failures["a.jpg"]
    assert scan("folder", project / "in", encoding="utf-16-le").captions == [("a.jpg", ["a cat"])]
