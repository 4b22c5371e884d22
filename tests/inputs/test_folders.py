"""Folders of images, as cameras, archives and other tools leave them."""

import json
import os

import h5py
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedding_assets.core.errors import PipelineError
from tests.inputs.scanning import run_source, scan
from tests.kit.data import csv_text, encoded, jpeg, picture, read_tars


def exported(project):
    return {key: sample["txt"].decode() for key, sample in read_tars(project / "shards").items()}


def test_names_that_differ_in_any_way_are_distinct_samples(project):
    names = ["a/1.jpg", "b/1.jpg", "a/1.png", "c/2.JPG", "with space #1.jpg", "é.jpg", "猫/狗.jpg"]
    for number, name in enumerate(names):
        project.write(f"in/{name}", jpeg(number))
    run_source(project, "folder", "in")
    images = {key: sample["jpg"] for key, sample in read_tars(project / "shards").items()}
    assert images == {name: jpeg(number) for number, name in enumerate(names)}


def test_clutter_and_our_own_files_inside_the_source_are_ignored(project):
    project.write("1.jpg", jpeg(1))
    for name in (".DS_Store", "._1.jpg", "__MACOSX/2.jpg", ".cache/3.jpg", "Thumbs.db"):
        project.write(name, jpeg(2))
    run_source(project, "folder", ".")
    for name in ("store/4.jpg", "shards/5.jpg"):
        project.write(name, jpeg(3))
    assert project.run()["warnings"] == []
    assert project.outcomes() == {"1.jpg": ("kept", "")}


def test_caption_files_are_attached_and_those_with_no_image_are_counted(project):
    for name in "abc":
        project.write(f"in/{name}.jpg", jpeg(0))
    project.write("in/a.txt", "café\r\nau lait\r\n".encode("utf-8-sig"))
    project.write("in/b.jpg.txt", "naïve".encode("utf-16"))
    project.write("in/c.caption", "Zoë".encode("cp1252"))
    project.write("in/d.txt", "alone")
    project.write("in/e.txt", "alone")
    found = scan("folder", project / "in")

    assert dict(found.captions) == {
        "a.jpg": ["café\nau lait"],
        "b.jpg": ["naïve"],
        "c.jpg": ["Zoë"],
    }
    guessed, orphans = found.warnings
    assert "c.caption" in guessed
    assert "windows-1252" in guessed
    assert orphans == "2 caption file(s) have no image, such as d.txt."


@pytest.mark.parametrize(("lines", "expected"), [("first", ["one"]), ("each", ["one", "two"])])
def test_a_caption_file_can_be_read_by_line(project, lines, expected):
    project.write("in/a.jpg", jpeg(0))
    project.write("in/a.txt", "one\n\ntwo\n")
    assert scan("folder", project / "in", caption_lines=lines).captions == [("a.jpg", expected)]


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv"])
def test_hugging_face_metadata_gives_captions_and_columns(project, name):
    rows = [
        {"file_name": "1.jpg", "text": "007", "label": 3},
        {"file_name": "sub/2.jpg", "text": "a dog", "label": 4},
        {"file_name": "gone.jpg", "text": "lost", "label": 5},
    ]
    lines = "\n".join(map(json.dumps, rows))
    project.write(f"in/train/{name}", csv_text(rows) if name.endswith("csv") else lines)
    project.write("in/train/1.jpg", jpeg(1))
    project.write("in/train/sub/2.jpg", jpeg(2))
    run_source(project, "folder", "in")

    assert exported(project) == {"train/1.jpg": "007", "train/sub/2.jpg": "a dog"}
    assert read_tars(project / "shards")["train/sub/2.jpg"]["json"]["label"] == 4
    assert project.outcomes()["train/gone.jpg"] == ("failed", "image_missing: train/gone.jpg")


def test_the_folders_of_img2dataset_give_captions_and_metadata(project):
    for number in range(2):
        stem = f"in/00000/{number:09d}"
        project.write(f"{stem}.jpg", jpeg(number))
        project.write(f"{stem}.txt", f"caption {number}")
        project.write(f"{stem}.json", json.dumps({"url": f"u{number}", "status": "success"}))
    project.write("in/00000_stats.json", '{"count": 2}')
    pq.write_table(pa.table({"key": ["0"]}), project / "in/00000.parquet")
    assert run_source(project, "folder", "in")["warnings"] == []

    assert exported(project) == {f"00000/{n:09d}.jpg": f"caption {n}" for n in range(2)}
    assert read_tars(project / "shards")["00000/000000001.jpg"]["json"]["url"] == "u1"


def test_odd_files_fail_alone(project):
    project.write("in/good.png", encoded(picture(0), "PNG"))
    project.write("in/json.jpg", jpeg(1))
    project.write("in/json.json", "{cut")
    project.write(os.fsdecode(b"in/latin-\xe9.jpg"), jpeg(2))
    (project / "in/dangling.jpg").symlink_to("nowhere")
    (project / "in/loop").symlink_to(".")
    (project / "in/self.jpg").symlink_to("self.jpg")
    result = run_source(project, "folder", "in")

    codes = ["bad_json", "bad_text", "image_missing", "image_unreadable"]
    assert result["reasons"] == dict.fromkeys(codes, 1)
    assert list(exported(project)) == ["good.png"]


def test_images_with_rarer_names_are_read_and_the_rest_are_counted(project):
    names = ["a.jpg", "no_extension", "b.jpg_large", "c.jpg?w=300", "d.mpo"]
    for number, name in enumerate(names):
        project.write(f"in/{name}", jpeg(number))
    for name in ("README", "notes.md", "a_lumina_te.npz", "b.txt"):
        project.write(f"in/{name}", "no image")
    assert run_source(project, "folder", "in")["warnings"] == []
    images = {key: sample["jpg"] for key, sample in read_tars(project / "shards").items()}
    assert images == {name: jpeg(number) for number, name in enumerate(names)}

    for count, name in enumerate(["z.jxl", "y.CR2", "x", "a.jpg_original"], start=1):
        project.write(f"in/{name}", b"\xff\x0a" + bytes(50))
        [warning] = project.run()["warnings"]
        assert warning.startswith(f"{count} file(s) that may be images were passed over")
        assert f"such as {name}." in warning
    project.write("in/x", jpeg(9))
    assert project.run()["kept"] == 6


def test_masks_are_passed_over_and_counted_unless_they_are_asked_for(project):
    for name in ("a.jpg", "a-masklabel.png", "face_mask.jpg"):
        project.write(f"in/10_car/{name}", jpeg(0))
    project.write("in/10_car/a-masklabel.txt", "its caption goes with it")
    [warning] = run_source(project, "folder", "in")["warnings"]
    assert "10_car/a-masklabel.png" in warning
    assert set(project.outcomes()) == {"10_car/a.jpg", "10_car/face_mask.jpg"}
    assert run_source(project, "folder", "in", masks="keep")["kept"] == 3

    assert run_source(project, "folder", "in", ignore="*-masklabel.png")["warnings"] == []
    assert set(project.outcomes()) == {"10_car/a.jpg", "10_car/face_mask.jpg"}


@pytest.mark.parametrize(
    ("patterns", "left"),
    [
        (["masks"], ["a.png", "x/#b.png"]),
        (["./masks/"], ["a.png", "x/#b.png", "x/Masks/d.png"]),
        (["x\\masks\\*", "#*"], ["a.png", "masks/c.png"]),
        (["*.PNG", "!a.*"], ["a.png"]),
    ],
)
def test_ignore_takes_the_patterns_of_a_gitignore(project, patterns, left):
    names = ["a.png", "masks/c.png", "x/#b.png", "x/Masks/d.png"]
    for name in names:
        project.write(f"in/{name}", jpeg(0))
    project.write("in/metadata.csv", csv_text([{"file_name": n, "text": n} for n in names]))
    found = scan("folder", project / "in", ignore=patterns)
    assert (found.captions, found.warnings) == ([(name, [name]) for name in left], [])


def test_ignore_leaves_out_tables_and_hdf5_files(project):
    for name in ("a", "a_stats"):
        project.write(f"in/{name}.csv", f"caption\n{name}\n")
        with h5py.File(project / f"in/{name}.h5", "w") as file:
            file["0/caption"] = name
    for kind in ("table", "hdf5"):
        options = {"texts": {"caption": "caption"}}
        found = scan(kind, project / "in", ignore="*_stats.*", **options)
        assert [texts for _, texts in found.captions] == [["a"]]
        with pytest.raises(PipelineError, match=r"`source\.ignore` leaves out every file"):
            scan(kind, project / "in", ignore="*", **options)
