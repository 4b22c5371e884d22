"""Exported caption files stay ours until the user edits one, and from then on are the user's."""

import os
import shutil

import pytest

from embedding_assets.exports import caption_files
from embedding_assets.exports.destination import Destination
from embedding_assets.scan import scan
from tests.captions.album import TEXTS, ask, make_album, texts
from tests.kit.data import csv_text, jpeg
from tests.kit.project import Project, computed
from tests.recipes.start import stamps

BROAD = {key: text.replace("wide", "broad") for key, text in TEXTS.items()}


@pytest.fixture
def album(project):
    exports = {"files": {"kind": "caption_files", "text": "auto"}}
    make_album(project).configure(exports=exports).run()
    return project


def files(album):
    return {path.stem: path.read_text() for path in (album / "images").rglob("*.txt")}


def own(album):
    return {key: text for key, text in texts(album, "caption").items() if text}


def test_the_next_run_is_idle_without_so_much_as_a_scan(album, monkeypatch):
    assert files(album) == TEXTS
    before = stamps(album / "images")
    assert album.plan()["stale_shards"] == []
    monkeypatch.delattr(scan, "Scan")
    assert album.run()["version"] == 1
    assert stamps(album / "images") == before


def touch(album):
    for path in (album / "images").iterdir():
        os.utime(path, (1, 1))


def move_all(album):
    moved = Project(album.root.with_name("moved"))
    shutil.copytree(album.root, moved.root, dirs_exist_ok=True)
    shutil.rmtree(album.root)
    album.root = moved.root


def move_into_a_folder(album):
    (album / "images").rename(album / "10_cat")
    (album / "images").mkdir()
    (album / "10_cat").rename(album / "images/10_cat")


def collect(album):
    assert album.cli("gc", "pipeline.yaml").status == 0
    assert album.cli("verify", "pipeline.yaml").status == 0


def drop_the_export(album):
    exports = album.spec["exports"]
    album.configure(exports={}).run()
    collect(album)
    assert not own(album)
    album.configure(exports=exports)


@pytest.mark.parametrize("event", [touch, move_all, move_into_a_folder, collect, drop_the_export])
def test_they_stay_ours_and_follow_a_new_prompt(album, event):
    event(album)
    assert not any(computed(album.plan()).values())
    assert not ask(album, prompt="broad").run()["warnings"]
    assert files(album) == BROAD
    album.write("images/f.jpg", jpeg(9))
    assert computed(album.run())["auto/image"] == 1
    assert not own(album)


def test_an_edited_file_is_the_users_caption_and_is_never_replaced_or_removed(album):
    edited = "\ufeffmy own\r\n".encode()
    album.write("images/c.txt", edited)
    assert album.cli("verify", "pipeline.yaml").status == 0
    result = album.run()
    assert (computed(result), result["warnings"]) == ({"auto/image": 0, "bytes/auto": 1}, [])
    assert own(album) == {"c": "my own"}
    assert computed(ask(album, prompt="broad").run()) == {"auto/image": 4, "bytes/auto": 1}

    album.write("images/e.txt", TEXTS["e"])  # The earlier text, put back by hand.
    album.write("images/a.txt", TEXTS["b"])
    album.configure(filters=[{"kind": "image_size", "min_side": 99}], limits={"max_lost_share": 1})
    album.run()
    assert (album / "images/c.txt").read_bytes() == edited
    assert files(album).keys() == set("ace")
    assert own(album) == {"a": TEXTS["b"], "c": "my own", "e": TEXTS["e"]}

    (album / "images/c.txt").unlink()
    album.configure(filters=[]).run()
    assert files(album) == BROAD | {"a": TEXTS["b"], "e": TEXTS["e"]}


def test_a_caption_of_the_users_in_another_file_wins(album):
    album.write("images/a.caption", "my own")
    album.run()
    assert own(album) == {"a": "my own"}
    assert files(album) == TEXTS | {"a": "my own"}

    shutil.copy(album / "images/a.jpg", album / "images/twin.jpg")
    album.write("images/twin.txt", "my own")
    album.run()
    assert own(album) == {"a": "my own", "twin": "my own"}


def test_a_replaced_or_deleted_image_takes_its_file_along(album):
    album.write("images/a.jpg", jpeg(9, (25, 30)))
    (album / "images/b.jpg").unlink()
    assert not album.run()["warnings"]
    assert files(album) == {key: TEXTS[key] for key in "cde"} | {"a": "25 by 30"}


def test_files_that_moved_with_samples_that_are_then_dropped_are_removed(album):
    move_into_a_folder(album)
    album.configure(filters=[{"kind": "image_size", "min_side": 22}]).run()
    assert files(album) == {key: TEXTS[key] for key in "cde"}


def test_a_file_in_the_way_is_named_and_written_once_it_has_gone(album):
    album.write("images/a.txt", "")
    [warning] = album.run()["warnings"]
    assert "a.txt" in warning
    assert files(album)["a"] == ""
    assert album.plan()["stale_shards"] == []
    (album / "images/a.txt").unlink()
    album.run()
    assert files(album) == TEXTS


def test_an_edit_while_the_export_writes_is_kept(album, monkeypatch):
    def write(data, file, _):
        album.write("images/c.txt", "my own")
        file.write(data)

    monkeypatch.setattr(caption_files, "_write", write)
    ask(album, prompt="broad").run()
    assert files(album) == BROAD | {"c": "my own"}
    assert not list(album.root.glob("images/.*"))


@pytest.mark.parametrize("writes", [False, True])
def test_a_run_that_dies_in_mid_export_leaves_them_ours(album, monkeypatch, writes):
    write = Destination._write

    def dying(destination, partition, changed, entries):
        yield from write(destination, partition, changed, entries) if writes else ()
        raise OSError("The disk has gone")

    with monkeypatch.context() as patch:
        patch.setattr(Destination, "_write", dying)
        with pytest.raises(Exception, match="disk has gone"):
            ask(album, prompt="broad").run()
    ask(album, prompt="long").run()
    assert files(album)["c"] == "40 by 30 long"
    assert not own(album)


def test_a_tables_captions_are_written_too_each_on_one_line(album):
    album.write("rows.csv", csv_text([{"id": "a", "alt": "two\nlines"}, {"id": "c", "alt": ""}]))
    fields = {"images": {"image": "images/{id}.jpg"}, "texts": {"caption": "alt"}}
    album.configure(source={"kind": "table", "path": "rows.csv", "key": "id", **fields})
    for key in "abde":
        (album / f"images/{key}.txt").unlink()
    album.configure(store="another").run()
    assert files(album) == {"a": "two lines", "c": TEXTS["c"]}
    ask(album, prompt="broad").run()  # The new store took over the file that it would have written.
    assert files(album)["c"] == BROAD["c"]


def test_a_version_is_exported_elsewhere(album):
    assert album.cli("export", "pipeline.yaml", "--to", "out").status == 0
    assert {path.stem: path.read_text() for path in (album / "out/files").iterdir()} == TEXTS
    assert "images/a.txt" in album.cli("why", "pipeline.yaml", "a.jpg").out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "atuo"}, "unknown text field 'atuo'"),
        ({"extension": ".jpg"}, "cannot end a caption file"),
        ({"existing": "replace"}, "unknown key 'existing'"),
    ],
)
def test_a_wrong_option_is_refused(album, options, message):
    album.spec["exports"]["files"] |= options
    assert message in album.configure().cli("plan", "pipeline.yaml").err
