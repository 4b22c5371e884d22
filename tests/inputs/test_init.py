"""`init` finds a table's columns, says what it chose, and asks where it cannot tell."""

import json

import pytest
import yaml

from embedding_assets.pipeline.loading import load_pipeline
from tests.kit.data import csv_text, jpeg, read_tars, tar_bytes


def table(project, folder="", options=None, **columns):
    """Three rows, whose cells are `columns` with `{n}` filled in, and their images."""
    for n in range(3):
        project.write(f"data/{folder}p{n}.jpg", jpeg(n))
    rows = [{name: cell.format(n=n) for name, cell in columns.items()} for n in range(3)]
    project.write("data/t.csv", csv_text(rows, **options or {}))


def run_without_models(project):
    """Each exported sample's caption and image, from the source that `init` wrote."""
    load_pipeline(project.file)
    source = yaml.safe_load(project.file.read_text())["source"]
    project.configure(source=source, exports={"t": {"kind": "webdataset", "path": "shards"}}).run()
    samples = read_tars(project / "shards")
    return {key: (s.get("txt", b"").decode(), s.get("jpg")) for key, s in samples.items()}


def samples(key, caption="a photo of {n}"):
    return {key.format(n=n): (caption.format(n=n), jpeg(n)) for n in range(3)}


@pytest.mark.parametrize(
    ("folder", "columns", "key"),
    [
        ("", {"id": "00{n}", "file": "p{n}.jpg", "caption": "a photo of {n}"}, "00{n}"),
        ("img/", {"w": "48", "Path": "img\\p{n}.jpg", "Text": "a photo of {n}"}, "img/p{n}.jpg"),
        ("images/", {"photo_id": "p{n}", "user_id": "u", "alt_text": "a photo of {n}"}, "p{n}"),
        ("", {"Bild": "p{n}.jpg", "Art": "x", "Inhalt": "a photo of {n}"}, "p{n}.jpg"),
    ],
    ids=["usual names", "paths as keys", "ids as file names", "by content"],
)
@pytest.mark.parametrize("delimiter", ",;")
def test_the_columns_of_an_ordinary_table_are_found(project, folder, columns, key, delimiter):
    table(project, folder, {"delimiter": delimiter}, **columns)
    call = project.cli("init", "data/t.csv")
    assert call.status == 0, call.err
    assert f"caption: the column {list(columns)[-1]!r} (--text)" in call.out
    assert run_without_models(project) == samples(key)


def test_it_says_what_it_chose(project):
    table(project, id="{n}", file="p{n}.jpg", caption="x")
    assert project.cli("init", "data/t.csv").out.splitlines()[:4] == [
        "source: table",
        "key: the column 'id' (--key)",
        f"image: {project.root}/data/{{file}} (--image)",
        "caption: the column 'caption' (--text)",
    ]


@pytest.mark.parametrize(
    ("columns", "asked", "flags"),
    [
        ({"en": "a photo of {n}", "de": "ein Bild von {n}"}, "among: en, de", ["--text", "en"]),
        ({"copy": "p{n}.jpg", "text": "a photo of {n}"}, "among: file, copy", ["--image", "file"]),
    ],
)
def test_it_asks_for_a_flag_where_it_cannot_tell(project, columns, asked, flags):
    table(project, file="p{n}.jpg", **columns)
    call = project.cli("init", "data/t.csv")
    assert call.status == 2
    assert f"`{flags[0]} COLUMN` {asked}" in call.err
    assert not project.file.exists()

    assert project.cli("init", "data/t.csv", *flags).status == 0
    assert run_without_models(project) == samples("p{n}.jpg")


def test_images_kept_elsewhere_are_asked_for(project):
    table(project, "../far/", file="p{n}.jpg", caption="a photo of {n}")
    assert "`--images DIR`" in project.cli("init", "data/t.csv").err
    assert project.cli("init", "data/t.csv", "--images", "far").status == 0
    assert run_without_models(project) == samples("p{n}.jpg")


@pytest.mark.parametrize("url", ["https://example.org/{n}.jpg", "https://example.org/p?id={n}"])
def test_web_addresses_are_not_passed_over(project, url):
    table(project, url=url, caption="a photo of {n}")
    assert "image: downloaded from {url}" in project.cli("init", "data/t.csv").out
    assert not load_pipeline(project.file).spec.download.allow_private
    assert project.cli("init", "data/t.csv", "--image", "none", "--force").status == 0
    assert list(map(str, load_pipeline(project.file).spec.columns)) == ["minilm/caption"]
    assert sorted(run_without_models(project).values()) == [
        (f"a photo of {n}", None) for n in range(3)
    ]


def test_several_captions_of_one_image_become_candidates(project):
    table(project, image="p0.jpg", caption="view {n}")
    assert "on_duplicate: merge" in project.cli("init", "data/t.csv").out
    assert run_without_models(project) == {"p0.jpg": ("view 0\nview 1\nview 2", jpeg(0))}


def test_a_folder_and_tars_need_no_flags(project):
    files = {f"{n}.jpg": jpeg(n) for n in range(3)} | {f"{n}.txt": f"of {n}" for n in range(3)}
    project.write("tars/0.tar", tar_bytes(files))
    for name, content in files.items():
        project.write(f"folder/{name}", content)

    assert "source: folder" in project.cli("init", "folder").out
    assert run_without_models(project) == samples("{n}.jpg", "of {n}")
    assert "`--force`" in project.cli("init", "tars").err
    assert "source: webdataset" in project.cli("init", "tars", "--force").out
    assert run_without_models(project) == samples("{n}", "of {n}")


def test_a_folder_whose_captions_are_in_a_table_points_to_the_table(project):
    table(project, file="p{n}.jpg", caption="a photo of {n}")
    call = project.cli("init", "data")
    assert "caption: none" in call.out
    assert "run `init` on that table" in call.out
    assert list(map(str, load_pipeline(project.file).spec.columns)) == ["siglip_image/image"]


@pytest.mark.parametrize("row", ["p{n}.jpg\ta photo of {n}", "{n},p{n}.jpg,a photo of {n}"])
def test_a_table_with_no_header_is_found_and_loses_no_row(project, row):
    table(project, unused="")
    project.write("data/t.csv", "\n".join(row.format(n=n) for n in range(3)))
    assert "header: none" in project.cli("init", "data/t.csv").out
    assert run_without_models(project) == samples("p{n}.jpg")


@pytest.mark.parametrize(("flag", "first"), [("--no-header", 0), ("--header", 1)])
def test_it_asks_whether_a_first_line_of_prose_is_a_header(project, flag, first):
    lines = ["a black cat", "a brown dog", "a red hen"]
    project.write("t.txt", "\n".join(lines))
    assert "`--header` or `--no-header`" in project.cli("init", "t.txt").err
    assert project.cli("init", "t.txt", flag).status == 0
    assert sorted(text for text, _ in run_without_models(project).values()) == lines[first:]


def test_a_caption_inside_an_object_is_found(project):
    table(project, unused="")
    rows = [
        {"file": f"p{n}.jpg", "sentences": [{"raw": f"a photo of {n}", "tokens": ["my", "photo"]}]}
        for n in range(3)
    ]
    project.write("data/t.json", json.dumps({"images": rows}))
    assert "the column 'sentences.raw'" in project.cli("init", "data/t.json").out
    assert run_without_models(project) == samples("p{n}.jpg")


def test_it_asks_which_name_inside_a_caption_object_is_the_text(project):
    project.write("t.jsonl", json.dumps({"caption": {"tokens": ["un", "café"], "raw": "Café."}}))
    assert "among: caption.tokens, caption.raw" in project.cli("init", "t.jsonl").err
    assert project.cli("init", "t.jsonl", "--text", "caption.raw").status == 0
    assert list(run_without_models(project).values()) == [("Café.", None)]


def test_a_legacy_encoding_is_asked_for(project):
    project.write("t.csv", "id,text\n1,一只猫坐在沙发上\n".encode("gbk"))
    assert "`--encoding`" in project.cli("init", "t.csv").err
    assert "unknown encoding" in project.cli("init", "t.csv", "--encoding", "gkb").err
    assert project.cli("init", "t.csv", "--encoding", "gbk").status == 0
    assert run_without_models(project) == {"1": ("一只猫坐在沙发上", None)}
