"""The two promises to users, held against what commit 102f107 wrote into `format1/`.

That folder is never made again. If a test here fails, the code has broken a promise: see
docs/development.md.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile

import msgspec
import numpy as np
import pytest

import embedding_assets
from embedding_assets.store import tables
from embedding_assets.store.locations import local
from tests.faults.processes import Run
from tests.kit.data import read_tars
from tests.kit.project import Project, computed
from tests.released.fixture import HERE, needs_the_extras
from tests.released.surface import surface

PIPELINES = ["table", pytest.param("folder", marks=needs_the_extras), "tars", "hdf5", "plugin"]


def assert_holds_what_was_released(release, name, erased=()):
    """`erased` names the text fields that `gc` has since emptied in excluded samples."""
    data = embedding_assets.open_dataset(release / f"{name}.yaml")
    table = data.table().to_json(orient="records", lines=True, double_precision=12)
    expected = list(map(json.loads, (release / f"expected/{name}.json").read_text().splitlines()))
    for row in expected:
        row |= dict.fromkeys(erased if row["reason"].startswith("exclude") else (), "")
    assert list(map(json.loads, table.splitlines())) == expected
    with np.load(release / f"expected/{name}.npz") as arrays:
        assert {label.split("|")[1] for label in arrays} == set(data.columns)
        for label, array in arrays.items():
            key, column, item, array_name = label.split("|")
            found = data.get(key, column, item=int(item), array=array_name)
            np.testing.assert_array_equal(found, array, strict=True)


def tar_contents(release):
    """Each exported tar's members. An image goes without its extension, as those of one field have
    been given the same."""

    def members(path):
        with tarfile.open(path) as tar:
            return [
                (re.sub(r"\.(jpg|png|webp)$", "", m.name), tar.extractfile(m).read()) for m in tar
            ]

    return {path: members(path) for path in release.root.glob("out/*/*.tar")}


def changed_files(before, after):
    """Those that `tar_contents` does not cover."""
    changed = (path for path in before | after if before.get(path) != after.get(path))
    return [path for path in changed if not re.search(r"\.tar$|ledgers/webdataset", path)]


def written_files(release):
    """The identity and bytes of each segment, selection and exported file, and each receipt's and
    ledger's version. In a copy the scan's files are written again, as they follow file times."""

    def state(path):
        if path.suffix == ".parquet" and {"embeddings", "preprocessed", "ledgers"} & {*path.parts}:
            header = tables.header_of(local(path), dict)
            return header.version, header.inputs if "ledgers" not in path.parts else None
        return path.stat().st_ino, path.read_bytes()

    parts = "preprocessed", "embeddings", "selection", "ledgers"
    folders = ["out", "pictures", *(f"stores/*/{part}" for part in parts)]
    return {
        path.relative_to(release.root).as_posix(): state(path)
        for folder in folders
        for path in release.root.glob(f"{folder}/**/*")
        if path.is_file()
    }


@pytest.mark.parametrize("name", PIPELINES)
@needs_the_extras
def test_a_released_store_opens_whole_and_a_run_changes_nothing(release, name):
    file = f"{name}.yaml"
    assert_holds_what_was_released(release, name)
    before, tars = written_files(release), tar_contents(release)
    assert release.cli("verify", file).status == 0
    planned = computed(release.cli("plan", file, "--json").json())
    planned.pop("patches/image", None)  # With `only: kept`, a plan gives an upper bound.
    assert not any(planned.values())
    assert not any(computed(release.cli("run", file, "--json").json()).values())
    assert changed_files(before, written_files(release)) == []
    assert tar_contents(release) == tars
    assert release.cli("verify", file).status == 0
    assert release.cli("gc", file).status == 0
    assert_holds_what_was_released(release, name)


@pytest.mark.parametrize("name", [pytest.param("table", marks=needs_the_extras), *PIPELINES[1:]])
def test_exports_are_known_by_their_content_when_every_stage_is_built_again(release, name):
    """A ledger's own digests are compared only once something before it has changed."""
    before, tars = written_files(release), tar_contents(release)
    store = release / "stores" / name
    # The table's scores could come out a last digit apart on another processor. So its selection
    # stays, which takes the release's decoders.
    for folder in ("scan/parts", "manifest", *(["selection"] if name != "table" else [])):
        shutil.rmtree(store / folder, ignore_errors=True)
    for path in [*store.glob("embeddings/**/*.parquet"), *store.glob("ledgers/*/*.parquet")]:
        forget_inputs(path)
    assert not any(computed(release.cli("run", f"{name}.yaml", "--json").json()).values())
    changed = changed_files(before, written_files(release))
    assert [path for path in changed if not path.startswith("stores/")] == []
    assert tar_contents(release) == tars
    assert_holds_what_was_released(release, name)


def forget_inputs(path):
    table, header = tables.read_table(local(path), dict)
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


@needs_the_extras
def test_only_the_rows_that_the_release_got_wrong_are_computed_again(release, tmp_path):
    """`format1_wrong/` is what 102f107 made of inputs that it misread."""
    old = Project(release / "wrong")
    clean = Project(shutil.copytree(old.root, tmp_path / "clean"))
    for folder in ("store", "tars"):
        shutil.rmtree(clean / folder)
    before = old.outcomes()
    assert (before["cut.jpg"][0], before["large_xmp.png"][0]) == ("kept", "failed")

    plan = old.plan()["columns"]
    assert plan["text/caption"]["why"] == "1 with a text that was not lower-cased"
    assert set(plan["image/image"]["why"].split(", ")) == {
        "1 with a deep image that was scaled wrongly",
        "1 with an image whose missing part was filled in",
        "1 with a whole image that was refused",
    }
    assert computed(old.run()) == {"text/caption": 1, "image/image": 2}
    assert old.plan()["stale_shards"] == []

    clean.run()
    assert old.outcomes() == clean.outcomes() != before
    np.testing.assert_allclose(*(p.data().table()["prompts"] for p in (old, clean)), atol=1e-5)
    upgraded, expected = read_tars(old / "tars"), read_tars(clean / "tars")
    assert set(upgraded) == set(expected) == set(before) - {"cut.jpg"}
    for key, sample in expected.items():
        for member in ("i.npy", "t.npy"):
            np.testing.assert_allclose(upgraded[key][member], sample[member], atol=1e-5)


@pytest.mark.slow
def test_an_upgrade_that_is_killed_is_finished_by_the_next_run(release, tmp_path):
    def copy(name):
        return Project(shutil.copytree(release / "wrong", tmp_path / name))

    steps = Run(undisturbed := copy("undisturbed")).wait().steps
    renames = [step for step in steps if step.action == "renamed"]
    assert {"preprocessed_hdf5", "image_embeddings/image", "tars"} <= {s.stage for s in renames}
    tars = {path.name: path.read_bytes() for path in (undisturbed / "tars").iterdir()}

    for number, step in enumerate(renames):
        project = copy(str(number))
        assert Run(project, None, signal.SIGKILL, step).wait().status == -signal.SIGKILL
        project.run()
        assert project.outcomes() == undisturbed.outcomes(), step
        assert {path.name: path.read_bytes() for path in (project / "tars").iterdir()} == tars
        assert project.cli("verify", "pipeline.yaml").status == 0
