"""Each completed run that changed something can be listed, compared, read and exported again."""

import pickle
import shutil
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest

import embedding_assets
from tests.faults.outputs import Everything, contents
from tests.kit.data import jpeg, read_tars, tar_bytes
from tests.kit.project import Project, computed
from tests.kit.watching import run_without_a_model
from tests.released.fixture import needs_the_extras

FILE = "pipeline.yaml"


def counts(result):
    return [result[name] for name in ("version", "added", "removed", "changed")]


def versions(project, file=FILE):
    return project.cli("history", file, "--json").json()["versions"]


def diff(project, *names):
    found = project.cli("diff", FILE, *names, "--json").json()
    return {
        kind: {k: found["why"][k] for k in found[kind]} for kind in ("added", "removed", "changed")
    }


def everything_in(data):
    table = data.table()
    kept = table["key"][table["status"] == "kept"]
    return table.to_json(), {(k, c): data.get(k, c).tobytes() for k in kept for c in data.columns}


def set_threshold(photos, dropped):
    """So that it drops this many, whose keys it returns."""
    scores = photos.data().table().set_index("key")["caption_similarity"].sort_values()
    photos.spec["filters"][0]["threshold"] = float(scores.iloc[dropped - 1 : dropped + 1].mean())
    photos.configure()
    return set(scores.index[:dropped])


def test_only_a_completed_run_that_changed_something_records_one(photos):
    assert "Run the pipeline" in photos.cli("history", FILE).err
    share = ("run", FILE, "--json", "--job-count", 2, "--job-offset")
    assert counts(photos.cli(*share, 0).json()) == [None] * 4
    assert counts(photos.cli(*share, 1).json()) == [1, 8, 0, 0]
    (photos / "img/0001.jpg").touch()
    photos.configure(compute={"batch_size": 2})
    assert counts(photos.run()) == [1, 0, 0, 0]
    photos.edit_caption("0001", "a new caption")
    del photos.rows[5]
    photos.add(2)
    assert "Version 2: 2 added, 1 removed, 1 changed." in photos.cli("run", FILE).out
    first, second = versions(photos)
    assert [first["counts"]["kept"], second["counts"]["kept"]] == [8, 9]
    assert second["models"]["dino"]["commit"] == photos.graph().models.checkpoint("dino").identity
    assert len(photos.cli("history", FILE).out.splitlines()) == 2


def test_a_diff_says_why(photos):
    photos.spec["filters"].append({"kind": "duplicates"})
    photos.rows[7]["file"] = "0000.jpg"
    photos.save()
    photos.configure().run()
    assert "no version before 1" in photos.cli("diff", FILE).err
    original = photos.rows.pop(0)
    photos.edit_caption("0001", "a new caption")
    photos.write("img/0002.jpg", jpeg(50))
    photos.write("img/0003.jpg", b"not an image")
    photos.add(1)
    photos.run()
    second = diff(photos)
    assert second["changed"] == {"0001": "new caption", "0002": "new image"}
    assert second["removed"].pop("0003").startswith("now failed (")
    assert second["removed"] == {"0000": "gone from the source"}
    copy = "filtered (duplicates: copy of 0000); other samples came, went or changed"
    assert second["added"] == {"0007": f"was {copy}", "0008": "new in the source"}

    photos.rows.append(original)
    photos.save()
    photos.run()
    assert diff(photos)["removed"] == {"0007": f"now {copy}"}
    assert {kind: set(keys) for kind, keys in diff(photos, 1).items()} == {
        "added": {"0008"},
        "removed": {"0003"},
        "changed": {"0001", "0002"},
    }
    assert diff(photos, 2, 1)["added"].keys() == {"0000", "0003"}
    assert "0007  now filtered" in photos.cli("diff", FILE).out


def test_a_diff_names_the_option(photos):
    photos.run()
    dropped = set_threshold(photos, 2)
    assert counts(photos.run()) == [2, 0, 2, 0]
    option = (
        f"filters.caption_similarity.threshold: -1.0 -> {photos.spec['filters'][0]['threshold']}"
    )
    assert diff(photos)["removed"] == dict.fromkeys(
        dropped, f"now filtered (caption_similarity); {option}"
    )
    photos.spec["image_embeddings"]["dino"]["normalize"] = True
    assert counts(photos.configure().run()) == [3, 0, 0, 6]
    why = "new arrays in dino/image; image_embeddings.dino.normalize: unset -> true"
    assert set(diff(photos)["changed"].values()) == {why}


def test_a_tagged_version_comes_back_after_edits_and_gc(tmp_path, models):
    project = Everything(tmp_path / "p", models)
    project.run()
    project.edit()  # The repacked tars now depend on what came before.
    project.run()
    data, out = everything_in(project.data()), contents(project / "out")
    beside = {p.name: p.read_bytes() for p in project.root.glob("img/*.npz")}
    assert project.cli("tag", FILE, "paper").status == 0

    project.edit_caption("0000", "edited since")
    del project.rows[3:5]
    (project / "img/0001.jpg").rename(project / "img/moved.jpg")
    project.rows[1]["file"] = "moved.jpg"
    project.add(3)
    project.run()
    project.spec["image_embeddings"]["dino"]["normalize"] = True
    del project.spec["exports"]["vectors"]
    project.configure().run()
    assert (
        "Would remove the versions without a tag: 1, 3." in project.cli("gc", FILE, "--dry-run").out
    )
    assert len(versions(project)) == 4
    assert "Removed the versions without a tag: 1, 3." in project.cli("gc", FILE).out
    assert project.cli("gc", FILE).out.startswith("Removed 0 files and compacted 0")
    assert project.cli("verify", FILE).status == 0

    stored = contents(project / "store")
    assert project.cli("export", FILE, "--version", "paper", "--to", "again").status == 0
    assert contents(project / "store") == stored
    assert {p.name: p.read_bytes() for p in project.root.glob("again/kohya/img/*")} == beside
    shutil.rmtree(project / "again/kohya")
    assert contents(project / "again") == out
    old = pickle.loads(pickle.dumps(embedding_assets.open_dataset(project.file, version="paper")))
    assert everything_in(old) == data
    assert "in the way" in project.cli("export", FILE, "--to", "again").err
    assert "`gc` ends" in project.cli("diff", FILE, 1).err

    assert project.cli("tag", FILE, "paper", "--delete").status == 0
    assert "without a tag: 2." in project.cli("gc", FILE).out
    assert not list(project.root.glob("store/**/earlier"))
    assert len(list(project.root.glob("store/embeddings/dino/image/*/"))) == 1


def test_an_export_names_the_images_that_are_no_longer_there(photos):
    photos.run()
    before = contents(photos / "shards")
    (photos / "img/0000.jpg").unlink()
    photos.write("img/0001.jpg", jpeg(50))
    photos.run()
    call = photos.cli("export", FILE, "--version", 1, "--to", "again")
    assert call.status == 1
    assert [key for key in photos.outcomes() if f"img/{key}.jpg" in call.err] == ["0000", "0001"]
    assert sorted(read_tars(photos / "again/filtered_shards")) == [f"000{n}" for n in range(2, 8)]
    assert (photos / "again/filtered_shards/00001.tar").read_bytes() == before["00001.tar"]


def test_a_versions_images_are_read_from_where_they_are_now(project):
    for name in "ab":
        project.write(f"images/{name}.jpg", jpeg(ord(name)))
    project.configure(source={"kind": "folder", "path": "images"}).run()
    expected = project.data().torch(["image"])[0]["image"]
    (project / "images/a.jpg").rename(project / "images/moved.jpg")
    project.write("images/b.jpg", jpeg(1))
    project.run()
    dataset = embedding_assets.open_dataset(project.file, 1).torch(["image"])
    assert dataset[0]["image"].equal(expected)
    with pytest.raises(embedding_assets.EmbeddingAssetsError, match=r"Version 1 .*b\.jpg.*Put it"):
        dataset[1]


def test_an_open_version_stays_as_it_is_while_runs_go_on(photos):
    photos.run()
    expected, data = everything_in(photos.data()), embedding_assets.open_dataset(photos.file, 1)
    hits = photos.data().search(image=jpeg(3), column="dino/image")
    photos.edit_caption("0004", "another caption")
    photos.spec["image_embeddings"]["dino"]["transform"] = {"mean": [0, 0, 0]}
    photos.configure().run()
    assert everything_in(data) == expected != everything_in(photos.data())
    assert data.search(image=jpeg(3), column="dino/image").equals(hits)
    assert len(data.torch(["dino/image"])) == 8


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["12"], "cannot be a tag"),
        (["a b"], "cannot be a tag"),
        (["first"], "Version 1 has the tag"),
        (["x", "--version", "frist"], "first"),
        (["x", "--delete"], "first"),
        (["first", "--delete", "--version", "2"], "Leave out `--version`"),
    ],
)
def test_a_wrong_tag_is_refused(project, arguments, words):
    project.configure(source={"kind": "table", "path": "t.csv", "key": "id", "texts": {"t": "t"}})
    for text in ("one", "two"):
        project.write("t.csv", f"id,t\na,{text}\n")
        project.run()
    assert project.cli("tag", FILE, "first", "--version", 1).status == 0
    call = project.cli("tag", FILE, *arguments)
    assert (call.status, words in call.err) == (2, True), call.err
    assert [version["tags"] for version in versions(project)] == [["first"], []]


def test_damage_to_a_tagged_version_is_told_and_stops_no_run(photos):
    photos.run()
    photos.cli("tag", FILE, "paper")
    photos.edit_caption("0001", "another caption")
    photos.run()
    (manifest,) = photos.root.glob("store/manifest/earlier/*/*")
    manifest.unlink()
    assert "paper has missing or damaged files" in photos.cli("verify", FILE).out
    with pytest.raises(embedding_assets.EmbeddingAssetsError, match="no longer whole"):
        embedding_assets.open_dataset(photos.file, "paper").table()
    photos.write("store/versions/00001.json", "{}")
    assert "may be a tagged version" in photos.cli("gc", FILE).err
    photos.add(1)
    assert counts(photos.run()) == [3, 1, 0, 0]


def test_why_gives_a_samples_story(photos):
    photos.spec["exports"]["packed"] = {"kind": "webdataset", "path": "packed", "repack": 2}
    photos.configure().run()
    (dropped,) = set_threshold(photos, 1)
    photos.run()
    found = photos.cli("why", FILE, dropped, "--json").json()
    (entry,), table = found["filters"], photos.data().table().set_index("key")
    assert (found["status"], entry["dropped"], found["exports"]) == ("filtered", True, {})
    assert entry["scores"] == [table["caption_similarity"][dropped]]
    assert f"{photos.spec['filters'][0]['threshold']:g}" in entry["keeps"]

    row = next(row for row in photos.rows[::-1] if row["id"] != dropped)
    key = row["id"]
    found = photos.cli("why", FILE, key, "--json").json()
    assert (found["row"], found["shard"]) == (row, table["shard"][key])
    for name, folder in (("filtered_shards", "shards"), ("packed", "packed")):
        holding = [
            t for t in (photos / folder).glob("*.tar") if f"{key}.jpg".encode() in t.read_bytes()
        ]
        assert found["exports"][name] == list(map(str, holding))
    (segment,) = found["arrays"]["dino/image"]
    assert photos.data().get(key, "dino/image").tobytes() in (photos / segment).read_bytes()

    photos.rows.remove(row)
    photos.save()
    photos.run()
    photos.add(1)
    photos.run()
    said = photos.cli("why", FILE, key).out
    assert "gone since version 3. It was kept in version 2" in said
    assert row["caption"] in said
    assert "was in shards/" in said
    assert "Did you mean '0008'?" in photos.cli("why", FILE, "00008").err
    photos.cli("gc", FILE)
    assert "a version that `gc` ended" in photos.cli("why", FILE, key).err


def test_a_pipeline_is_renamed(photos):
    photos.run()
    photos.configure(name="pictures")
    assert "embedding-assets rename" in photos.cli("run", FILE).err
    assert photos.cli("rename", FILE).status == 0
    assert counts(run_without_a_model(photos)) == [1, 0, 0, 0]
    assert len(embedding_assets.open_dataset(photos.file, 1).table()) == 8


def as_an_earlier_release():
    """Which let two files take turns in one store."""
    return mock.patch("embedding_assets.execution.scheduler.last_run_by_another", return_value=None)


def test_two_files_with_one_name_and_store_are_told_apart(photos):
    photos.run()
    loose = photos.write("loose.yaml", photos.file.read_text())
    dropped = set_threshold(photos, 3)
    photos.run()
    with pytest.warns(UserWarning, match="that file's results, as yours has not been run"):
        embedding_assets.open_dataset(loose)
    call = photos.cli("run", "loose.yaml")
    assert (call.status, "a `store:` of its own" in call.err) == (2, True)
    assert set(read_tars(photos / "shards")).isdisjoint(dropped)
    with as_an_earlier_release():
        assert photos.cli("run", "loose.yaml").status == 0
    with warnings.catch_warnings(action="error"):
        assert set(embedding_assets.open_dataset(loose).table()["status"]) == {"kept"}
    assert photos.cli("gc", "loose.yaml").status == 0
    with pytest.warns(UserWarning, match="loose.yaml has the same name and store.*version 2"):
        table = photos.data().table()
    assert set(table["key"][table["status"] != "kept"]) == dropped
    assert [version["file"] for version in versions(photos)] == [str(photos.file), str(loose)]
    assert "Version 2," in photos.cli("tag", FILE, "strict").out


@pytest.mark.parametrize("then", ["removed", "store moved", "own store"])
def test_another_files_version_never_becomes_ours(photos, then):
    photos.run()
    dropped, ours = set_threshold(photos, 3), photos.spec["filters"][0]
    strict = photos.write("strict.yaml", photos.file.read_text())
    ours["threshold"] = -1
    photos.configure()
    with as_an_earlier_release():
        assert photos.cli("run", strict).status == 0
    if then == "removed":
        strict.unlink()
    else:
        strict.write_text(strict.read_text().replace("store: store", "store: deep/store"))
    if then == "store moved":
        (photos / "deep").mkdir()
        (photos / "store").rename(photos / "deep/store")
        photos.configure(store="deep/store")
    assert photos.cli("gc", FILE).status == 0
    assert [version["file"] for version in versions(photos)] == [str(photos.file), str(strict)]
    assert photos.cli("export", FILE, "--to", "again").status == 0
    assert dropped < set(read_tars(photos / "again/filtered_shards"))
    with pytest.warns(UserWarning, match="ran last.*version 1|has changed") as said:
        assert set(photos.data().table()["status"]) == {"kept"}
    assert str(said[0].message).startswith(str(strict))
    with as_an_earlier_release() if then == "store moved" else nullcontext():
        assert counts(photos.run()) == [3, 0, 0, 0]
    assert photos.cli("gc", FILE).status == 0
    left = [version["number"] for version in versions(photos)]
    assert left == ([2, 3] if then == "store moved" else [3])


def test_a_store_with_no_record_of_its_last_scan_blames_no_other_file(photos):
    photos.run()
    (photos / "store/scan/last.json").unlink()
    with warnings.catch_warnings(action="error"):
        assert len(photos.data().table()) == 8
    assert run_without_a_model(photos)["warnings"] == []


def test_a_copy_of_a_store_has_its_versions_under_the_new_file(photos):
    photos.run()
    shutil.copytree(photos / "store", photos / "copy")
    photos.write("copy.yaml", photos.file.read_text().replace("store: store", "store: copy"))
    call = photos.cli("tag", "copy.yaml", "first")
    assert (call.status, call.err) == (0, "")
    photos.edit_caption("0001", "another caption")
    assert "same name" not in photos.cli("run", "copy.yaml").err
    assert photos.cli("diff", "copy.yaml", "--json").json()["changed"] == ["0001"]


def test_a_command_warns_when_the_latest_version_is_behind(photos):
    def said():
        calls = ("tag", FILE, "now"), ("why", FILE, "0001"), ("export", FILE, "--to", "again")
        shutil.rmtree(photos / "again", ignore_errors=True)
        (err,) = {photos.cli(*call).err for call in calls}
        assert photos.cli("tag", FILE, "now", "--delete").status == 0
        return err

    photos.run()
    (photos / "img/0001.jpg").touch()
    photos.configure(compute={"batch_size": 2}).run()
    assert said() == ""
    photos.edit_caption("0001", "another caption")
    assert photos.cli("run", FILE, "--shards", 1).status == 0
    photos.edit_caption("0007", "and another")
    assert photos.cli("run", FILE, "--shards", 0).status == 0
    assert "not completed, since version 1" in said()
    photos.run()
    assert photos.cli("gc", FILE).status == 0
    assert said() == ""
    set_threshold(photos, 2)
    assert "pipeline.yaml has changed since version 2" in said()
    assert photos.cli("why", FILE, "0001", "--version", 2).err == ""


def test_a_diff_follows_an_encoder_to_its_new_name(photos):
    photos.run()
    photos.file.write_text(
        photos.file.read_text().replace("dino/", "dn/").replace(" dino:", " dn:")
    )
    assert counts(run_without_a_model(photos)) == [2, 0, 0, 0]
    photos.spec["image_embeddings"]["dino"]["normalize"] = True
    assert counts(photos.configure().run()) == [3, 0, 0, 8]
    assert diff(photos)["changed"]["0000"].startswith("new arrays in dino/image")


def test_an_export_goes_neither_nowhere_nor_into_the_store_nor_unnoticed_into_the_source(project):
    project.write("in/0.tar", tar_bytes({"a.jpg": jpeg(1), "a.txt": b"a cat"}))
    exports = {"tars": {"kind": "webdataset", "path": "out"}}
    project.configure(source={"kind": "webdataset", "path": "in"}, exports=exports).run()
    for to, words in ((" ", "is empty"), ("store", "inside the store")):
        call = project.cli("export", FILE, "--to", to)
        assert (call.status, words in call.err) == (2, True)
    assert project.cli("export", FILE, "--to", "elsewhere").err == ""
    assert "inside the source" in project.cli("export", FILE, "--to", "in/old").err


def test_a_moved_project_and_a_renamed_file_keep_their_versions(photos, tmp_path):
    photos.run()
    moved = Project(shutil.copytree(photos.root, tmp_path / "moved"))
    moved.file.rename(moved / "new.yaml")
    assert moved.cli("tag", "new.yaml", "first").status == 0
    assert [version["file"] for version in versions(moved, "new.yaml")] == [str(moved / "new.yaml")]


@needs_the_extras
def test_a_released_store_gains_versions_and_reuse_with_nothing_computed(release):
    def run():
        return release.cli("run", "table.yaml", "--json").json()

    expected = everything_in(embedding_assets.open_dataset(release / "table.yaml"))
    results = [run()]
    assert release.cli("tag", "table.yaml", "released").status == 0
    file = release / "table.yaml"
    file.write_text(file.read_text().replace("clip_text", "renamed"))
    results.append(run())
    assert [sum(computed(result).values()) for result in results] == [0, 0]
    assert counts(results[1]) == [2, 0, 0, 0]
    assert release.cli("gc", "table.yaml").status == 0
    assert everything_in(embedding_assets.open_dataset(file, "released")) == expected
