"""Work follows the change and not the dataset, and each short cut gives the long way's result."""

import io
import json
import random
import tarfile

import pytest

from embedding_assets.execution.plan import Plan
from embedding_assets.exports.counts import Counts
from embedding_assets.sources import tabular
from embedding_assets.sources.table import _Table
from embedding_assets.sources.tar_reader import QuickMember
from embedding_assets.store.samples import samples_if_any
from tests.kit.dagster import History
from tests.kit.data import csv_text, jpeg, read_tars

TEXTS = {"kind": "table", "path": "t.csv", "key": "id", "texts": {"caption": "text"}}
TARS = {"out": {"kind": "webdataset", "path": "out"}}


def texts(project, captions, **sections):
    project.write("t.csv", csv_text([{"id": n, "text": text} for n, text in enumerate(captions)]))
    return project.configure(source=TEXTS, shard_size=1, exports=TARS, **sections)


def test_with_a_dataset_filter_an_edit_records_only_the_shards_that_it_changes(project):
    history = History(texts(project, "abcd", filters=[{"kind": "duplicates"}]))
    history.refresh()
    texts(project, "dbcd")
    history.refresh()
    assert history.shards("out")[4:] == ["00000", "00003"]
    assert sorted(read_tars(project / "out")) == ["0", "1", "2"]
    assert history.unsynced("out") == []

    # By hand, nothing follows, so Dagster must be told that the exports may be behind.
    texts(project, "abcd")
    shards = "00000", "00003"
    assert history.materialize(["raw_manifest", "preprocessed_hdf5", "selection"], shards).success
    assert history.materialize(["dataset_selection"]).success
    assert "00003" in history.unsynced("out")
    history.refresh()
    assert (history.unsynced("out"), len(read_tars(project / "out"))) == ([], 4)


def test_a_large_index_is_written_in_steps_and_ends_whole(project, monkeypatch):
    write, calls = Counts.write, []
    monkeypatch.setattr(Counts, "write", lambda *a: calls.append(1) or write(*a))
    texts(project, map(str, range(101))).run()
    assert len(calls) < 50
    sizes = json.loads((project / "out/sizes.json").read_text())
    assert sizes == {f"{n:05d}.tar": 1 for n in range(101)}
    assert project.plan()["stale_shards"] == []


def test_of_many_tables_only_the_new_one_is_read(project, monkeypatch):
    def add(number):
        project.write(f"img/{number}.jpg", jpeg(number))
        rows = [{"id": number, "text": "{'a': 'b'}" if number == 0 else "a photo"}]
        project.write(f"in/{number}.csv", csv_text(rows))

    read_rows, read = tabular.read_rows, []
    monkeypatch.setattr(tabular, "read_rows", lambda p, r: read.append(p.name) or read_rows(p, r))
    for number in range(3):
        add(number)
    source = TEXTS | {"path": "in", "images": {"image": "../img/{id}.jpg"}}
    first = project.configure(source=source, exports=TARS).run()
    add(3)
    second = project.run()
    assert (read[3:], second["kept"]) == (["3.csv"], 4)
    assert second["warnings"] == first["warnings"] != []

    project.write("img/1.jpg", jpeg(9))
    project.run()
    assert read[4:] == ["1.csv"]
    assert read_tars(project / "out")["1"]["jpg"] == jpeg(9)
    project.write("in/4.csv", csv_text([{"id": 2, "text": "again"}]))
    assert "at 2.csv line 2 and at 4.csv line 2" in project.cli("plan", "pipeline.yaml").err


ODD = ["", " ", None, " 7 ", "7.0", "a\0", "\ud800", 3, 2.5, True, ["x", "y"], "['x']", "x" * 300]


@pytest.mark.parametrize("column", ["id", "text", "other"])
def test_rows_read_a_block_at_a_time_are_those_read_one_by_one(project, monkeypatch, column):
    source = TEXTS | {"path": "t.jsonl", "texts": {"caption": ["text", "more"]}}
    plain, taken = _Table.plain, []

    def scanned(store, read):
        monkeypatch.setattr(_Table, "plain", read)
        project.configure(source=source, store=store, limits={"max_text_bytes": 200})
        warnings = project.run()["warnings"]
        return samples_if_any(project.graph().store.listing("00000")), warnings

    for number, odd in enumerate(ODD):
        rows = [{"id": f"k{n}", "text": f"t{n}", "more": "m", "other": n} for n in range(3)]
        rows[1][column] = odd
        project.write("t.jsonl", "\n".join(map(json.dumps, rows)))
        quick = scanned(f"a{number}", lambda *a: taken.append(plain(*a)) or taken[-1])
        assert quick == scanned(f"b{number}", lambda *_: None), odd
    assert any(taken)


def test_new_texts_are_planned_as_they_are_one_by_one_and_as_they_run(project, models, monkeypatch):
    chance = random.Random(0)
    words = ["", "", "a", "b", "é" * 40, "a long one " * 9, *map(str, range(30))]
    rows = [
        {
            "id": n,
            "text": chance.choice(words),
            "more": chance.choice(words[:5]),
            "ok": "y" * (n % 7),
        }
        for n in range(90)
    ]
    project.write("t.csv", csv_text(rows))
    tokens = {"model": models.bert, "output": "tokens"}
    project.configure(
        source=TEXTS | {"texts": {"caption": ["text", "more"]}, "require": "ok"},
        shard_size=30,
        text_embeddings={"skips": tokens, "all": tokens | {"empty_text": "encode"}},
        exports={"out": TARS["out"] | {"arrays": {"v.npy": "skips/caption"}}},
    )
    quick = project.plan()
    monkeypatch.setattr(Plan, "_is_new_text", lambda *_: False)
    assert project.plan() == quick
    for name, rows in project.run()["columns"].items():
        assert rows.items() <= quick["columns"][name].items()


@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tars_headers_are_read_as_tarfile_reads_them(kind):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=kind) as tar:
        for size, name in enumerate(
            ["a.jpg", "é/ü.txt", "x" * 100, "d" * 90 + "/" + "n" * 90, "z"]
        ):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = 300 * size, 1.5 if size % 2 else 2
            tar.addfile(member, io.BytesIO(bytes(member.size)))
    data = bytearray(file.getvalue())
    data[data.rindex(b"z\0\0\0")] = ord("y")  # The last header's checksum is now wrong.

    def members(reader):
        with tarfile.open(fileobj=io.BytesIO(data), tarinfo=reader) as tar:
            return [(m.name, m.size, m.offset_data, m.type) for m in tar]

    assert members(QuickMember) == members(tarfile.TarInfo)
    assert len(members(QuickMember)) == 4
