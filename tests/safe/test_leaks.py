"""Nothing private is published unasked, and a takedown leaves nothing behind."""

import base64
import json
import re
import sqlite3
from contextlib import closing

import pyarrow.parquet as pq
import pytest
import yaml

import embedding_assets
from tests.kit.data import csv_text, jpeg, read_tars, tar_bytes
from tests.kit.project import computed
from tests.safe.kit import HUB, TARS, WORDS, drafted, lines, texts

PRIVATE = {f"k{n}": {"t": f"text {n}", "email": f"{n}@example.org", "size": n} for n in range(4)}


def test_a_huggingface_export_holds_only_listed_columns_and_its_card_no_value(project):
    project.write("private/list.txt", "k3")
    filters = [
        {"kind": "where", "name": "opt_out", "column": "email", "not_in": ["1@example.org"]},
        {"kind": "where", "column": "size", "max": 77},
        {"kind": "exclude", "keys": "private/list.txt"},
    ]
    texts(project, PRIVATE, text_embeddings=WORDS, filters=filters, exports=HUB).run()
    assert pq.read_schema(project / "hub/data/train-00000.parquet").names == [
        "key",
        "t",
        "t_all",
        "w_t",
    ]
    card = (project / "hub/README.md").read_text()
    assert [word for word in ("example.org", "private", "words:") if word in card] == []
    assert all(word in card for word in ("email", "size", "77", "exclude"))

    project.configure(exports={"hub": HUB["hub"] | {"columns": ["size"]}}).run()
    assert pq.read_table(project / "hub/data/train-00000.parquet")["size"].to_pylist() == [0, 2]


def test_tars_take_columns_which_init_writes_out_and_plan_shows(project):
    project.write("a.jpg", jpeg(0))
    project.write("t.csv", "id,file,caption,email\n1,a.jpg,a red car,a@example.org\n")
    assert project.cli("init", "t.csv").status == 0
    written = yaml.safe_load(project.file.read_text())["exports"]["filtered_shards"]
    assert written["columns"] == ["id", "file", "caption", "email"]

    drafted(project, "t.csv", exports=TARS)
    assert "source columns id, file, caption, email" in project.cli("plan", "pipeline.yaml").out
    project.configure(exports={"tars": TARS["tars"] | {"columns": ["caption"]}}).run()
    assert project.plan()["export_columns"] == {"tars": ["caption"]}
    assert read_tars(project / "tars")["1"]["json"] == {"caption": "a red car", "source_key": "1"}


def decoded(path):
    """A file's bytes, and all that they hold in a compressed or encoded form."""
    found = [path.read_bytes()]
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        found.append(repr((table.to_pylist(), pq.read_metadata(path).metadata)).encode())
    elif path.suffix == ".db":
        with closing(sqlite3.connect(path)) as database:
            found.append("\n".join(database.iterdump()).encode())
    for code in re.findall(rb"base64,([\w+/]+)", b"".join(found)):
        found.append(base64.b64decode(code + b"=="))
    return b"".join(found)


def holders(project, *secrets):
    folders = ("store", "tars", "hub", "dagster_home")
    files = [p for name in folders for p in (project / name).rglob("*") if p.is_file()]
    assert files
    spelt = [form for secret in secrets for form in (secret, repr(secret)[2:-1].encode())]
    return [str(p.relative_to(project.root)) for p in files if any(s in decoded(p) for s in spelt)]


def write_source(project, kind):
    """Sample 1 is taken down. Sample 4 is a copy of its picture."""
    rows = [
        {"id": f"k{n}", "caption": f"{'SECRET' * (n in (1, 4))} photo {n}", "mail": f"m{n}@x.org"}
        for n in range(6)
    ]
    images = [jpeg(1 if n == 4 else n) for n in range(6)]
    table = {"kind": "table", "key": "id", "texts": {"caption": "caption"}}
    if kind == "tars":
        members = {}
        for row, image in zip(rows, images, strict=True):
            members |= {f"{row['id']}.jpg": image, f"{row['id']}.json": json.dumps(row)}
        project.write("in/0.tar", tar_bytes(members))
        return {"kind": "webdataset", "path": "in"}
    if kind == "base64":
        cells = (base64.b64encode(image).decode() for image in images)
        project.write("t.jsonl", lines(r | {"image": c} for r, c in zip(rows, cells, strict=True)))
        return table | {"path": "t.jsonl", "images": {"image": "{image}"}}
    for row, image in zip(rows, images, strict=True):
        project.write(f"in/{row['id']}.jpg", image)
    project.write("in/a.csv", csv_text(rows[:3]))
    project.write("in/b.csv", csv_text(rows[3:]))
    return table | {"path": "in", "images": {"image": "{id}.jpg"}}


@pytest.mark.parametrize("kind", ["tables", "tars", "base64"])
def test_after_a_takedown_and_gc_no_file_holds_the_text_the_row_or_the_picture(
    project, models, kind
):
    project.write("takedowns.txt", "")
    project.configure(
        source=write_source(project, kind),
        shard_size=3,
        image_embeddings={"dino": {"model": models.dino}},
        filters=[
            {"kind": "exclude", "keys": "takedowns.txt"},
            {"kind": "where", "column": "mail", "max": "m4"},
        ],
        exports=TARS | HUB,
    )

    def do(*commands):
        for command in commands:
            call = project.cli(command, "pipeline.yaml", *["v1"] * (command == "tag"))
            assert call.status == 0, call.err

    do("run", "tag")
    before = project.outcomes()
    secrets = b"SECRET", b"m1@x.org", b"m4@x.org", jpeg(1)
    assert all(holders(project, secret) for secret in secrets)

    project.write("takedowns.txt", "k1")
    do("run")
    excluded = project.outcomes()
    do("gc", "verify")
    assert holders(project, *secrets) == []
    assert project.plan()["stale_shards"] == []

    project.configure(limits={"max_failed_share": 0.2})  # The source is read again.
    assert computed(project.run()) == {"dino/image": 0}
    do("run", "gc")
    assert (holders(project, *secrets), project.outcomes()) == ([], excluded)

    project.write("takedowns.txt", "")
    project.run()
    assert project.outcomes() == before
    assert read_tars(project / "tars")["k1"]["txt"] == b"SECRET photo 1"


def test_an_erased_copy_comes_back_once_its_image_is_replaced(project):
    project.write("takedowns.txt", "k1")
    filters = [{"kind": "exclude", "keys": "takedowns.txt"}]
    project.configure(source=write_source(project, "tables"), filters=filters, exports=TARS).run()
    assert project.cli("gc", "pipeline.yaml").status == 0
    project.write("in/k4.jpg", jpeg(44))
    project.run()
    assert read_tars(project / "tars")["k4"]["txt"] == b"SECRET photo 4"
    assert project.outcomes()["k1"][0] == "filtered"


def test_search_never_returns_an_excluded_sample(photos):
    photos.write("takedowns.txt", "")
    photos.configure(filters=[{"kind": "exclude", "keys": "takedowns.txt"}]).run()
    query = {"image": photos / "img/0002.jpg", "column": "dino/image"}
    assert photos.data().search(**query)["key"][0] == "0002"

    photos.write("takedowns.txt", "0002")
    photos.run()
    for data in (photos.data(), embedding_assets.open_dataset(photos.file, 1)):
        assert sorted(data.search(**query)["key"]) == [f"000{n}" for n in range(8) if n != 2]
