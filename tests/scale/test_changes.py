"""A change decodes only what it touches, and gives what a clean build gives."""

import random
import shutil
from collections import Counter
from contextlib import suppress
from itertools import count
from types import SimpleNamespace
from unittest import mock

import pyarrow.parquet as pq
import pytest
import xxhash

from embedding_assets.core import hashes
from embedding_assets.core.errors import PipelineError
from embedding_assets.scan import parts
from embedding_assets.scan.scan import Scan
from embedding_assets.sources import tabular
from embedding_assets.store.census import Census
from embedding_assets.store.locations import Location
from tests.kit.data import jpeg, read_tars, tar_bytes
from tests.kit.project import computed
from tests.scale.kit import Files, numbered, vector

EVERY_STEP = {
    "shard_size": 7,
    "splits": {"train": 0.7, "val": 0.3},
    "limits": {"max_lost_share": 1},
    "filters": [
        {"kind": "text_length", "min": 1},
        {"kind": "exclude", "keys": "gone.txt"},
        {"kind": "duplicates", "column": "v/t"},
        {"kind": "top_fraction", "score": "text_length", "fraction": 0.8},
    ],
    "exports": {
        "hub": {"kind": "huggingface", "path": "hub", "shuffle": True, "repack": 6},
        "tars": {"kind": "webdataset", "path": "tars", "repack": 5, "arrays": {"v.npy": "v/t"}},
    },
}


def results(project):
    """All but which shard and file a sample is in, which follows from its history."""
    table = project.data().table().drop(columns="shard").round(5).to_json(orient="records")
    hub = [
        (path.name.partition("-")[0], str(row))
        for path in (project / "hub/data").iterdir()
        for row in pq.read_table(path).to_pylist()
    ]
    tars = {k: (s["txt"], s["v.npy"].tobytes()) for k, s in read_tars(project / "tars").items()}
    return table, sorted(hub), tars, (project / "hub/README.md").read_text()


def edit_at_random(project, chance, keys):
    def row():
        key = f"k{chance.randrange(60)}" if chance.random() < 0.2 else f"new{next(keys)}"
        return key, f"topic{chance.randrange(70)}" + chance.choice(["", "", " a", " bb"])

    files = project.files
    rows = files[name := chance.choice(sorted(files))]
    at = chance.randrange(len(rows))
    match chance.choice(["edit", "insert", "delete", "move", "reorder", "add a file", "rename"]):
        case "edit":
            rows[at] = rows[at][0], row()[1]
        case "insert":
            rows.insert(at, row())
        case "delete" if len(rows) > 1:
            del rows[at]
        case "move" if len(rows) > 1:
            files[chance.choice(sorted(files))].append(rows.pop(at))
        case "reorder":
            chance.shuffle(rows)
        case "add a file":
            files[100 + next(keys)] = [row() for _ in range(9)]
        case _:
            files[100 + next(keys)] = files.pop(name)


def run_with_a_kill(project, chance):
    """The run ends at one of its renames, as a killed one would."""
    publish, left = Location.publish, count(chance.randrange(30), -1)

    def dying(path, *arguments, **options):
        if next(left) <= 0:
            raise KeyboardInterrupt
        return publish(path, *arguments, **options)

    with mock.patch.object(Location, "publish", dying), suppress(KeyboardInterrupt):
        project.run()


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 6))]
)
def test_random_edits_and_kills_give_what_a_clean_build_gives(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("embedding_assets.sources.base._BLOCK", 4)
    monkeypatch.setattr(parts, "_CHUNK_ROWS", 8)
    chance, keys = random.Random(seed), count()
    files = {f: [(f"k{f * 12 + n}", f"topic{f * 12 + n}") for n in range(12)] for f in range(4)}
    project = Files(tmp_path / "edited", files, **EVERY_STEP)
    project.configure(source=project.spec["source"] | {"on_duplicate": "merge"})
    for _ in range(6):
        project.write("gone.txt", listed := chance.choice(["", "unknown"]))
        for _ in range(3):
            edit_at_random(project, chance, keys)
        run_with_a_kill(project.save(), chance)
        edit_at_random(project, chance, keys)
        project.save().run()
        if chance.random() < 0.3:
            assert project.cli("gc", "pipeline.yaml").status == 0
        shutil.rmtree(tmp_path / "clean", ignore_errors=True)
        clean = Files(tmp_path / "clean", project.files, **project.spec)
        clean.write("gone.txt", listed)
        clean.run()
        assert results(project) == results(clean)
    project.write("gone.txt", listed := chance.choice(sorted(read_tars(project / "tars"))))
    clean.write("gone.txt", listed)
    assert project.run()["reasons"] == clean.run()["reasons"] != {}
    assert results(project) == results(clean)
    assert project.cli("verify", "pipeline.yaml").status == 0


@pytest.fixture
def built(tmp_path):
    project = Files(tmp_path, numbered(5, 7), **EVERY_STEP)
    project.write("gone.txt", "k0-0")
    project.run()
    return project


def work_of_a_run(project):
    """The source files that it reads, and the shards that it lists and counts."""
    with (
        mock.patch.object(tabular, "read_rows", wraps=tabular.read_rows) as read,
        mock.patch.object(Scan, "table", autospec=True, side_effect=Scan.table) as listed,
        mock.patch.object(Census, "_make", autospec=True, side_effect=Census._make) as counted,
    ):
        project.save().run()
    shards = (Counter(call.args[1] for call in calls.mock_calls) for calls in (listed, counted))
    return [call.args[0].name for call in read.mock_calls], *shards


def test_an_edit_reads_one_file_and_decodes_one_shard(built):
    built.files[2][3] = "k2-3", "topicX-3"
    assert work_of_a_run(built) == (["2.parquet"], {"00002": 1}, {"00002": 4})


def test_an_appended_file_adds_one_page_of_keys(built):
    pages = set((built / "store/scan/keys").iterdir())
    built.files[9] = [("z", "topic0-1")]
    assert work_of_a_run(built)[:2] == (["9.parquet"], {"00005": 1})
    assert len(set((built / "store/scan/keys").iterdir()) - pages) == 1
    assert built.outcomes()["z"] == ("filtered", "duplicates: copy of k0-1")


@pytest.mark.parametrize("lost", ["census", "scan/parts", "scan/keys", "versions/pages"])
def test_lost_state_is_made_again(built, lost):
    expected = results(built)
    for number, path in enumerate(p for p in (built / "store" / lost).rglob("*") if p.is_file()):
        path.write_bytes(path.read_bytes()[:-9]) if number % 2 else path.unlink()
    built.files[1].reverse()
    built.save().run()
    built.files[1].reverse()
    assert computed(built.save().run()) == {"v/t": 0}
    assert results(built) == expected


def test_keys_that_share_a_hash_stay_apart(tmp_path, monkeypatch):
    def few_hashes(data):
        return xxhash.xxh3_64_intdigest(b"k0-0" if data == b"k1-1" else data)

    monkeypatch.setattr(hashes, "xxhash", SimpleNamespace(xxh3_64_intdigest=few_hashes))
    project = Files(tmp_path, numbered(2, 4), shard_size=4, exports=EVERY_STEP["exports"])
    project.run()
    project.files[0].append(("z", "new"))
    project.save().run()
    rows = dict(row for rows in project.files.values() for row in rows)
    assert {k: s["txt"].decode() for k, s in read_tars(project / "tars").items()} == rows
    for key in ("k0-0", "k1-1"):
        assert project.data().get(key, "v/t").tolist() == vector(rows[key]).tolist()


def test_a_changed_key_that_meets_another_rows_key_is_still_a_repeat(project):
    project.write("in/a.tar", tar_bytes({"x.txt": "one", "x.jpg": jpeg(0)}))
    project.write("in/b.tar", tar_bytes({"x.txt": "two", "x.jpg": jpeg(1)}))
    project.write("in/c.tar", tar_bytes({"b.tar/x.txt": "three", "b.tar/x.jpg": jpeg(2)}))
    with pytest.raises(PipelineError, match="is a duplicate"):
        project.configure(source={"kind": "webdataset", "path": "in"}).run()
