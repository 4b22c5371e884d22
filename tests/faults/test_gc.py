"""`gc` frees what no current option uses, and nothing else."""

import os
from contextlib import closing

import h5py
import pytest

from tests.faults.outputs import Everything, contents, copy_of, results
from tests.inputs.scanning import run_source
from tests.kit.data import jpeg, tar_bytes
from tests.kit.project import computed


@pytest.fixture(scope="module")
def original(tmp_path_factory, models):
    """A store with an option that is no longer used, and shards that edits have fragmented."""
    project = Everything(tmp_path_factory.mktemp("gc") / "p", models)
    project.run()
    project.spec["image_embeddings"]["dino"]["normalize"] = True
    project.configure().run()
    project.edit()
    project.run()
    return project


@pytest.fixture
def fragmented(original, tmp_path):
    return copy_of(original, tmp_path / "p")


def gc(project, *flags):
    call = project.cli("gc", "pipeline.yaml", *flags)
    assert call.status == 0, call.err
    return call.out


def test_it_removes_old_options_and_compacts_and_changes_no_result(fragmented, original):
    assert len(list(fragmented.root.glob("store/embeddings/dino/image/*/"))) == 2
    assert len(list(fragmented.root.glob("store/embeddings/bert/*/*/00000-*.h5"))) == 2
    gc(fragmented)

    assert len(list(fragmented.root.glob("store/embeddings/dino/image/*/"))) == 1
    [segment] = fragmented.root.glob("store/embeddings/bert/*/*/00000-*.h5")
    with h5py.File(segment) as file:
        assert len(file["hidden_state/shapes"]) == 2
    assert results(fragmented) == results(original)
    assert set(computed(fragmented.run()).values()) == {0}
    assert fragmented.cli("verify", "pipeline.yaml").status == 0
    assert gc(fragmented) == "Removed 0 files and compacted 0, freeing 0 B.\n"


def test_a_dry_run_changes_nothing_and_names_what_goes(fragmented):
    before = contents(fragmented.root)
    said = gc(fragmented, "--dry-run")
    assert contents(fragmented.root) == before

    gc(fragmented)
    gone = {name for name, data in before.items() if data and not (fragmented / name).exists()}
    lines = [line.split() for line in said.splitlines()]
    removed = {line[2] for line in lines if line[:2] == ["would", "remove"]}
    assert any(line[1] == "compact" for line in lines)
    assert removed == gone


def test_files_that_we_did_not_write_stay(fragmented):
    folders = [
        fragmented / "store",
        fragmented / "store/jobs",
        *fragmented.root.glob("store/embeddings/dino/*/*/"),
    ]
    theirs = [fragmented.write(f / name, "mine") for f in folders for name in ("notes.txt", "a.h5")]
    gc(fragmented)
    assert [path.read_text() for path in theirs] == ["mine"] * 8


def test_what_readers_follow_and_what_the_file_asks_for_both_stay(fragmented, original):
    del fragmented.spec["image_embeddings"]["dino"]["normalize"]
    gc(fragmented.configure())
    assert results(fragmented) == results(original)
    assert (
        computed(fragmented.run())["dino/image"] == 2
    )  # Only the rows added since it was last used.


def test_a_removed_encoder_is_collected(fragmented):
    del fragmented.spec["exports"]["kohya"]
    fragmented.configure(text_embeddings={}).run()
    gc(fragmented)
    assert [path.name for path in (fragmented / "store/embeddings").iterdir()] == ["dino"]


def test_the_arrays_of_a_gated_sample_survive_compaction(fragmented):
    for number, row in enumerate(fragmented.rows):
        row["ok"] = "yes" if number else ""
    fragmented.save()
    fragmented.configure(source=fragmented.spec["source"] | {"require": "ok"})
    assert fragmented.run()["filtered"] == 1
    gc(fragmented)
    del fragmented.spec["source"]["require"]
    assert computed(fragmented.configure().run())["bert/caption"] == 0


@pytest.mark.parametrize("command", ["gc", "verify"])
def test_a_running_job_keeps_it_out_and_is_named(fragmented, command):
    with closing(fragmented.graph().store) as store:
        store.open()
        store.temporary().write_bytes(b"half a segment")
        before = contents(fragmented.root)
        call = fragmented.cli(command, "pipeline.yaml")
        assert contents(fragmented.root) == before
    assert call.status == 1
    assert f"pid{os.getpid()}@" in call.err


def test_the_listing_of_a_deleted_tar_is_collected(project):
    for number in range(2):
        project.write(f"in/{number}.tar", tar_bytes({f"{number}.jpg": jpeg(number)}))
    run_source(project, "webdataset", "in")
    (project / "in/0.tar").unlink()
    project.run()
    gc(project)
    assert len(list((project / "store/scan/parts").iterdir())) == 2  # An outline and a chunk.
    assert project.outcomes() == {"1": ("kept", "")}
