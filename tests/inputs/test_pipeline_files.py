"""Pipeline files as Windows saves them and as people mistype them."""

import pytest

from embedding_assets.pipeline.loading import load_pipeline
from tests.kit.data import jpeg

FILE = """\
name: photos
source:
  kind: table
  path: données/t.csv
  key: id
  images: {image: 'img/{id}.jpg'}
  texts: {caption: caption}
store: out/store
"""


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_on_windows_runs(project, encoding, caplog):
    project.write("données/t.csv", "id,caption\n1,a cat\n")
    project.write("données/img/1.jpg", jpeg(1))
    project.write("pipeline.yaml", FILE.replace("/", "\\").replace("\n", "\r\n").encode(encoding))
    project.run()
    assert project.outcomes() == {"1": ("kept", "")}
    assert (project / "out/store/manifest/00000.parquet").exists()
    assert ("read as windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-16-le", "shift_jis"])
def test_a_file_in_another_encoding_is_to_be_saved_as_utf8(project, encoding):
    project.write("pipeline.yaml", FILE.replace("données", "猫、犬").encode(encoding))
    assert "Save it as UTF-8" in project.cli("plan", "pipeline.yaml").err


@pytest.mark.parametrize("name", ["2024.10", "007", "2024-01-31", "1e3", "12"])
def test_a_name_that_looks_like_a_number_is_kept_as_written(project, name):
    project.write(
        "pipeline.yaml", FILE.replace("out/store", name).replace("key: id", f"key: {name}")
    )
    spec = load_pipeline(project.file).spec
    assert (spec.store, spec.source.key) == (name, name)


def test_numbers_are_still_numbers(project):
    limits = "limits: {max_lost_share: 0.50, max_failed_share: 1e-2, max_text_bytes: 1_000}\n"
    project.write("pipeline.yaml", FILE + limits)
    assert load_pipeline(project.file).spec.limits.settings() == {
        "max_failed_share": 0.01,
        "max_text_bytes": 1000,
    }


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("store:", "stroe:", "line 8, stroe: unknown key 'stroe'. Did you mean 'store'?"),
        ("texts:", "text:", "line 7, source.text: unknown key 'text'. Did you mean 'texts'?"),
        ("table", "TABLE", "line 3, source.kind: unknown kind 'TABLE'. Did you mean 'table'?"),
        ("données/t.csv", r'"C:\data\x.csv"', "use single quotes or slashes"),
        ("données/t.csv", r'"data\t.csv"', "use single quotes or forward slashes"),
        ("  key", "\tkey", "Indent with spaces"),
        ("name: ", "name:\xa0", "Line 1 holds a no-break space"),
        ("'img/{id}.jpg'", "img/{id}.jpg", "Put quotes around a path template"),
        ("'img/{id}.jpg'", "file", "names no column"),
        ("store: out/store", "store: a\nstore: b", "line 9: the key 'store' is a duplicate"),
        ("key: id", "delimiter: '\\t'", "in double quotes"),
        ("key: id", "encoding: hex", "unknown encoding 'hex'"),
        ("name: photos\n", "", "`name` is required"),
        (FILE, "", "is not a pipeline file"),
    ],
)
def test_a_mistake_gets_one_message_with_its_place(project, right, wrong, message):
    project.write("pipeline.yaml", FILE.replace(right, wrong))
    call = project.cli("run", "pipeline.yaml")
    assert (call.status, call.out, call.err.count("\n")) == (2, "", 1)
    assert message in call.err
    assert [path.name for path in project.root.iterdir()] == ["pipeline.yaml"]
