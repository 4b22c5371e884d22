"""Edits after which files were once left stale, or lost, in silence."""

import errno
import re
import shutil
import warnings
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

from embedding_assets import EmbeddingAssetsError, PipelineError
from tests.faults.outputs import contents
from tests.kit.data import jpeg, read_tars, tar_bytes
from tests.kit.project import Photos, Project, computed

TARS = {"out": {"kind": "webdataset", "path": "out"}}


@pytest.fixture
def plain(tmp_path, models):
    """Twelve photos in four shards, into tars, with no model."""
    photos = Photos(tmp_path / "plain", models, count=12)
    return photos.configure(text_embeddings={}, image_embeddings={}, filters=[], exports=TARS)


@pytest.mark.parametrize("kind", ["table", "webdataset"])
def test_the_first_text_field_is_the_one_that_comes_first_now(project, models, kind):
    project.write("t.csv", "id,a,b\n1,short,a longer text\n2,a longer text,short\n")
    members = {"1.a": "short", "1.b": "a longer text", "2.a": "a longer text", "2.b": "short"}
    project.write("t.tar", tar_bytes(members))
    source = {"path": "t.csv", "key": "id"} if kind == "table" else {"path": "t.tar", "images": {}}
    exports = TARS | {"table": {"kind": "parquet", "path": "table"}}
    project.configure(filters=[{"kind": "text_length", "min": 8}], exports=exports)
    project.configure(text_embeddings={"it": {"model": models.bert}})
    for order, kept in (("ab", "2"), ("ba", "1"), ("ab", "2")):
        project.configure(source={"kind": kind, **source, "texts": {f: f for f in order}}).run()
        samples = read_tars(project / "out")
        assert {key: s["txt"] for key, s in samples.items()} == {kept: b"a longer text"}
        assert project.data().get(kept, "it/a").shape == (32,)
        assert pq.read_schema(project / "table/00000.parquet").names[1] == order[0]


def test_kohya_caches_follow_images_that_move(plain, models):
    plain.configure(
        text_embeddings={"t": {"model": models.bert, "output": "tokens"}},
        exports={"caches": {"kind": "kohya_cache", "text": "t/caption", "suffix": "lumina"}},
    )
    shutil.copytree(plain / "img", plain / "img2")
    plain.run()
    before = contents(plain / "img")
    plain.spec["source"]["images"] = {"image": "img2/{file}"}
    assert computed(plain.configure().run()) == {"t/caption": 0}
    assert contents(plain / "img2") == before
    assert sum(name.endswith("_lumina_te.npz") for name in before) == 12


def test_kohya_cache_refuses_to_give_luminas_format_to_another_trainer(plain, models):
    plain.configure(
        text_embeddings={"t": {"model": models.bert, "output": "tokens"}},
        exports={"caches": {"kind": "kohya_cache", "text": "t/caption", "suffix": "flux"}},
    )
    assert "init SOURCE --recipe flux" in plain.cli("run", "pipeline.yaml").err
    assert not list(plain.root.rglob("*.npz"))


def test_files_that_another_pipeline_replaced_are_written_again(photos, models):
    photos.spec["image_embeddings"]["other"] = {"model": models.dino, "normalize": True}
    photos.configure().run()
    ours, original = contents(photos / "shards"), photos.file.read_text()
    photos.configure(name="copy", store="copy").run()
    photos.spec["exports"]["filtered_shards"]["arrays"] = {"dino.npy": "other/image"}
    photos.configure().run()
    theirs = contents(photos / "shards")
    assert theirs != ours
    assert [*map(len, theirs.values())] == [*map(len, ours.values())]

    photos.write("pipeline.yaml", original)
    assert "If another pipeline exports there too" in photos.run()["warnings"][0]
    assert contents(photos / "shards") == ours


def test_exports_that_were_copied_are_not_written_again(plain, tmp_path):
    plain.run()
    copy = Project(shutil.copytree(plain.root, tmp_path / "copy"))
    files = {path: path.stat().st_ino for path in (copy / "out").iterdir()}
    assert copy.run()["warnings"] == []
    assert {path: path.stat().st_ino for path in (copy / "out").iterdir()} == files
    assert copy.plan()["stale_shards"] == []


def slots(path):
    with h5py.File(path) as file:
        return file["tag"].asstr()[:].tolist()


def test_a_text_slot_that_another_tool_wrote_survives(plain):
    export = {"kind": "sample_h5", "path": "h5/{id}.h5", "texts_dataset": "tag", "text_slots": 3}
    plain.configure(exports={"each": export}).run()
    with h5py.File(plain / "h5/0001.h5", "r+") as file:
        file["tag"][1] = "their tag"
    assert plain.run()["warnings"] == []
    assert plain.cli("verify", "pipeline.yaml").status == 0
    assert slots(plain / "h5/0001.h5") == ["photo number 1", "their tag", ""]
    plain.edit_caption("0001", "edited")
    plain.run()
    assert slots(plain / "h5/0001.h5") == ["edited", "their tag", ""]

    plain.spec["source"]["texts"] = {"caption": ["caption", "file"]}
    with pytest.raises(PipelineError, match=r"0001\.h5 is in the way"):
        plain.configure().run()
    del plain.rows[1]
    plain.save()
    plain.run()
    assert slots(plain / "h5/0001.h5") == ["", "their tag", ""]


def test_a_text_slot_survives_in_a_file_that_the_release_wrote(release):
    with h5py.File(release / "out/each/p00.h5", "r+") as file:
        file["text"][3] = "their tag"
    table = release / "photos.csv"
    table.write_bytes(table.read_bytes().replace(b"kite in the sky", b""))
    (release / "table.yaml").rename(release.file)
    release.run()
    with h5py.File(release / "out/each/p00.h5") as file:
        assert file["text"].asstr()[:].tolist() == ["a red kite", "title 0", "", "their tag"]


@pytest.mark.parametrize("slip", [{"texts": {"caption": "text"}}, {"texts": {"other": "text"}}])
def test_the_loss_guard_stops_a_run_in_which_the_captions_vanish(project, slip):
    members = {f"{n}.{e}": c for n in range(300) for e, c in (("jpg", jpeg(0)), ("txt", f"{n}"))}
    project.write("in.tar", tar_bytes(members))
    source = {"kind": "webdataset", "path": "in.tar"}
    project.configure(source=source, exports=TARS).run()
    before = contents(project / "out")
    with pytest.raises(
        EmbeddingAssetsError, match=r"300 of the 300 .*no_text.*Nothing was changed"
    ):
        project.configure(source=source | slip).run()
    assert contents(project / "out") == before
    assert project.configure(limits={"max_lost_share": 1}).run()["kept"] == 300


def wrong_template(photos):
    photos.spec["source"]["images"] = {"image": "imgs/{file}"}


def wrong_template_and_keys(photos):
    wrong_template(photos)
    photos.spec["source"]["key"] = "file"


def error_pages(photos):
    for row in photos.rows:
        photos.write(f"img/{row['file']}", f"<html>{row['id']}")


def wrong_template_and_kind(photos):
    wrong_template(photos)
    photos.spec["exports"] = {"out": {"kind": "parquet", "path": "out"}}


@pytest.mark.parametrize("through_dagster", [False, True])
@pytest.mark.parametrize(
    "slip", [wrong_template, wrong_template_and_keys, error_pages, wrong_template_and_kind]
)
def test_a_run_in_which_no_sample_succeeds_leaves_the_exports(plain, slip, through_dagster):
    plain.configure(compute={"shards_per_run": 3}).run()
    before = contents(plain / "out")
    slip(plain)
    array = [] if through_dagster else ["--job-offset=0", "--job-count=1"]
    call = plain.configure().cli("run", "pipeline.yaml", *array)
    assert call.status == 1
    assert "No sample succeeded. 12 of 12 failed" in call.err
    assert contents(plain / "out") == before


@pytest.mark.parametrize("through_dagster", [False, True])
def test_a_first_shard_that_is_all_dead_is_emptied_once_another_is_sound(plain, through_dagster):
    plain.configure(compute={"shards_per_run": 1}).run()
    for row in plain.rows:
        row["caption"] += " edited"
    plain.save()
    for row in plain.rows[:3]:
        (plain / f"img/{row['file']}").unlink()
    result = plain.cli("run", "pipeline.yaml", "--json").json() if through_dagster else plain.run()
    assert (result["kept"], result["failed"]) == (9, 3)
    assert {key: s["txt"].decode() for key, s in read_tars(plain / "out").items()} == {
        row["id"]: row["caption"] for row in plain.rows[3:]
    }


def test_a_small_dataset_keeps_its_exports_when_nothing_reaches_the_filters(project):
    project.write("in/a.jpg", jpeg(0))
    project.configure(source={"kind": "folder", "path": "in"}, exports=TARS).run()
    project.spec["source"]["require"] = "licence"
    with pytest.raises(EmbeddingAssetsError, match=r"require: licence is blank.*max_lost_share"):
        project.configure().run()
    assert set(read_tars(project / "out")) == {"a.jpg"}
    project.configure(limits={"max_lost_share": 1}).run()
    assert read_tars(project / "out") == {}


@pytest.mark.parametrize(("name", "code"), [("a.jpg", "image"), ("a.txt", "text")])
def test_a_file_is_tried_again_once_it_can_be_read(project, monkeypatch, name, code):
    for stem in "ab":
        project.write(f"in/{stem}.jpg", jpeg(0))
        project.write(f"in/{stem}.txt", "a caption")
    project.configure(source={"kind": "folder", "path": "in"}, exports=TARS)

    def refusing(path, *arguments, real=open, **options):  # As a group's file does to others.
        if isinstance(path, str | Path) and Path(path) == project / "in" / name:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr("builtins.open", refusing)
        project.run()
        assert project.plan()["stale_shards"] == []
    assert project.outcomes()["a.jpg"][1].startswith(f"{code}_unreadable")
    assert project.run()["kept"] == 2
    assert read_tars(project / "out")["a.jpg"]["txt"] == b"a caption"


KINDS = {
    "tars": {"kind": "webdataset", "path": "out"},
    "repacked": {"kind": "webdataset", "path": "out", "repack": 5},
    "parquet": {"kind": "parquet", "path": "out"},
    "each": {"kind": "sample_h5", "path": "out/{id}/a.h5"},
}


@pytest.mark.parametrize(
    ("old", "new"),
    [("tars", "parquet"), ("repacked", "each"), ("each", "tars"), ("parquet", "repacked")],
)
def test_a_new_kind_at_one_path_removes_the_old_kinds_files(plain, old, new):
    plain.write("out/notes.txt", "mine")
    plain.configure(exports={"out": KINDS[old]}).run()
    plain.configure(exports={"out": KINDS[new]}).run()
    changed = contents(plain / "out")
    assert plain.cli("verify", "pipeline.yaml").status == 0
    for folder in ("out", "store"):
        shutil.rmtree(plain / folder)
    plain.run()
    assert changed == contents(plain / "out") | {"notes.txt": b"mine"}


def test_an_export_that_shares_a_path_keeps_its_files_also_when_it_is_removed(plain):
    plain.run()
    tars = contents(plain / "out")
    plain.configure(exports={"out": KINDS["tars"], "table": KINDS["parquet"]}).run()
    plain.edit_caption("0000", "edited")
    plain.configure(exports={"table": KINDS["parquet"]}).run()
    assert tars.items() <= contents(plain / "out").items()


def test_a_report_has_its_date_and_warns_when_the_source_has_changed(plain):
    plain.run()
    assert plain.cli("report", "pipeline.yaml").err == ""
    assert re.search(
        r'"date":"20\d\d-\d\d-\d\d \d\d:\d\d UTC"', (plain / "report.html").read_text()
    )
    plain.edit_caption("0000", "edited")
    assert "The source has changed since the last run" in plain.cli("report", "pipeline.yaml").err
    assert "The source has changed" in (plain / "report.html").read_text()
    (plain / "photos.csv").unlink()
    assert "could not be compared" in plain.cli("report", "pipeline.yaml").err


def test_open_dataset_and_search_warn_when_the_pipeline_file_has_changed(photos):
    photos.run()
    with warnings.catch_warnings(action="error"):
        before = photos.data().get("0000", "dino/image")
    photos.spec["image_embeddings"]["dino"]["normalize"] = True
    with pytest.warns(UserWarning, match="has changed since it was last run"):
        np.testing.assert_array_equal(photos.configure().data().get("0000", "dino/image"), before)
    assert photos.cli("search", "pipeline.yaml", "a").err.startswith("warning: pipeline.yaml has")
    photos.run()
    with warnings.catch_warnings(action="error"):
        photos.data()
