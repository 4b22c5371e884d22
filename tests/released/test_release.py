"""The two promises to users, held against what commit 102f107 wrote into `format1/`.

That folder is never made again. If a test here fails, the code has broken a promise: see
docs/development.md.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import embedding_assets
from tests.kit.project import Project, computed
from tests.released.surface import surface
from tests.released.weights import add_weights

HERE = Path(__file__).parent
PIPELINES = ["table", "folder", "tars", "hdf5", "plugin"]
_FOLLOW_FILE_TIMES = ("scan", "manifest", "locks")
"""Parts of a store that a run rewrites in any copy, since the source's files have new times."""


@pytest.fixture
def release(tmp_path, monkeypatch):
    shutil.copytree(HERE / "format1", tmp_path / "release")
    hub = str(add_weights(tmp_path / "release"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", hub)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_CACHE", hub)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Project(tmp_path / "release")


def assert_holds_what_was_released(release, name):
    data = embedding_assets.open_dataset(release / f"{name}.yaml")
    table = data.table().to_json(orient="records", lines=True, double_precision=12)
    expected = (release / f"expected/{name}.json").read_text()
    assert list(map(json.loads, table.splitlines())) == list(map(json.loads, expected.splitlines()))
    with np.load(release / f"expected/{name}.npz") as arrays:
        assert {label.split("|")[1] for label in arrays} == set(data.columns)
        for label, array in arrays.items():
            key, column, item, array_name = label.split("|")
            found = data.get(key, column, item=int(item), array=array_name)
            np.testing.assert_array_equal(found, array, strict=True)


def written_files(release):
    """Each file's content and identity, so that writing the same bytes again shows too."""
    return {
        path.relative_to(release.root).as_posix(): (path.read_bytes(), path.stat().st_ino)
        for folder in ("stores", "out", "pictures")
        for path in (release / folder).rglob("*")
        if path.is_file()
        and path.relative_to(release.root).parts[2:3] not in [(p,) for p in _FOLLOW_FILE_TIMES]
        and not path.name.startswith("folder-")
    }


@pytest.mark.parametrize("name", PIPELINES)
def test_a_released_store_opens_whole_and_a_run_changes_nothing(release, name):
    file = f"{name}.yaml"
    assert_holds_what_was_released(release, name)
    before = written_files(release)
    assert release.cli("verify", file).status == 0
    planned = computed(release.cli("plan", file, "--json").json())
    planned.pop("patches/image", None)  # With `only: kept`, a plan gives an upper bound.
    assert not any(planned.values())
    assert not any(computed(release.cli("run", file, "--json").json()).values())
    after = written_files(release)
    assert [path for path in before | after if before.get(path) != after.get(path)] == []
    assert release.cli("verify", file).status == 0
    assert release.cli("gc", file).status == 0
    assert_holds_what_was_released(release, name)


@pytest.mark.parametrize("name", PIPELINES)
def test_exports_are_known_by_their_content_when_every_stage_is_built_again(release, name):
    """A ledger's own digests are compared only once something before it has changed."""
    before = written_files(release)
    store = release / "stores" / name
    # The table's scores could come out a last digit apart on another processor.
    for folder in ("scan/parts", "manifest", *(["selection"] if name != "table" else [])):
        shutil.rmtree(store / folder, ignore_errors=True)
    for path in [*store.glob("embeddings/**/*.parquet"), *store.glob("ledgers/*/*.parquet")]:
        forget_inputs(path)
    assert not any(computed(release.cli("run", f"{name}.yaml", "--json").json()).values())
    after = written_files(release)
    exported = [path for path in before | after if not path.startswith("stores/")]
    assert [path for path in exported if before.get(path) != after.get(path)] == []
    assert_holds_what_was_released(release, name)


def forget_inputs(path):
    import msgspec

    from embedding_assets.store import tables

    table, header = tables.read_table(path, dict)
    path.write_bytes(tables.encode_table(table, msgspec.structs.replace(header, inputs="")))


def test_a_released_store_takes_an_edit_at_the_cost_of_that_row(release):
    table = release / "photos.csv"
    table.write_bytes(table.read_bytes().replace(b"a bowl of plums", b"a bowl of pears"))
    result = computed(release.cli("run", "table.yaml", "--json").json())
    assert {name: count for name, count in result.items() if count} == {
        "clip_text/caption": 1,
        "tokens/caption": 1,
    }


def test_a_program_written_against_the_release_still_runs(release):
    command = [sys.executable, HERE / "program.py"]
    done = subprocess.run(command, cwd=release.root, capture_output=True, text=True, env=os.environ)
    assert done.stdout == "The program ran to its end.\n", done.stderr


def test_every_released_name_and_default_remains(release):
    released = (release / "expected/surface.txt").read_text().splitlines()
    assert sorted(set(released) - set(surface(release.root))) == []
