"""A file and what names it match, however a system or tool spelt the name."""

import pytest

from tests.inputs.scanning import run_source, scan
from tests.kit.data import csv_text, jpeg, read_tars, tar_bytes

NFC, NFD = "caf\u00e9", "cafe\u0301"
SPELLINGS = [
    # the file, and what names it
    (f"{NFD}/{NFD}", f"{NFC}/{NFC}"),
    (f"{NFC}/{NFD}", f".\\{NFD}\\{NFC}"),
    ("Photos/a", "./photos//a"),
    (f"x/my {NFD}", "x/my%20caf%C3%A9"),
    ("x/my%20photo", "x/my photo"),
    ("x/IMG_1", "x/img_1"),
]
TABLE = {"key": "id", "images": {"image": "{file}"}, "texts": {"caption": "id"}}


def exported(project):
    return {key: (s["jpg"], s["txt"].decode()) for key, s in read_tars(project / "shards").items()}


def write_table(project, *files):
    project.write("t.csv", csv_text([{"id": n, "file": file} for n, file in enumerate(files)]))


@pytest.mark.parametrize(("file", "named"), SPELLINGS)
def test_a_row_finds_its_image(project, file, named):
    project.write(f"{file}.JPG", jpeg(0))
    write_table(project, f"{named}.jpg")
    warnings = run_source(project, "table", "t.csv", **TABLE)["warnings"]
    assert exported(project) == {"0": (jpeg(0), "0")}
    assert ["another letter case" in warning for warning in warnings] == [True] * ("IMG" in file)


def test_a_name_that_could_mean_two_files_means_neither(project):
    project.write("ab.jpg", jpeg(0))
    project.write("Ab.jpg", jpeg(1))
    write_table(project, "ab.jpg", "Ab.jpg", "AB.jpg")
    run_source(project, "table", "t.csv", **TABLE)
    assert exported(project) == {"0": (jpeg(0), "0"), "1": (jpeg(1), "1")}
    assert project.outcomes()["2"] == ("failed", "image_missing: AB.jpg")


def test_a_rerun_follows_the_file_that_a_row_means(project):
    project.write("a.jpg", jpeg(0))
    write_table(project, "a.jpg", "b.jpg")
    assert run_source(project, "table", "t.csv", **TABLE)["failed"] == 1
    for number, name in enumerate(["b.JPG", "b.jpg"], start=1):
        project.write(name, jpeg(number))
        project.run()
        assert exported(project)["1"] == (jpeg(number), "1")


@pytest.mark.parametrize(("file", "named"), SPELLINGS)
def test_a_metadata_row_finds_its_image(project, file, named):
    project.write(f"in/{file}.JPG", jpeg(0))
    project.write("in/metadata.csv", csv_text([{"file_name": f"{named}.jpg", "text": "one"}]))
    assert run_source(project, "folder", "in")["samples"] == 1
    assert exported(project) == {f"{file}.JPG": (jpeg(0), "one")}


def test_a_lost_image_does_not_take_the_file_that_another_row_names(project):
    project.write("in/ab.jpg", jpeg(0))
    project.write("in/metadata.csv", "file_name,text\nAb.jpg,lost\nab.jpg,one\n")
    run_source(project, "folder", "in")
    assert exported(project) == {"ab.jpg": (jpeg(0), "one")}
    assert project.outcomes()["Ab.jpg"] == ("failed", "image_missing: Ab.jpg")


def test_caption_files_find_their_images_and_never_anothers(project):
    images = [f"{NFD}.jpg", "IMG.JPG", "a b.jpg", "ab.jpg", "Ab.jpg"]
    for name in images:
        project.write(f"in/{name}", jpeg(0))
    for name in (f"{NFC}.txt", "img.jpg.TXT", "ab.txt", "AB.txt"):
        project.write(f"in/{name}", name)
    project.write("in/a%20b.json", '{"caption": "json"}')
    found = scan("folder", project / "in")

    captions = [[f"{NFC}.txt"], ["img.jpg.TXT"], ["json"], ["ab.txt"], []]
    assert dict(found.captions) == dict(zip(images, captions, strict=True))
    assert found.warnings == ["1 caption file(s) have no image, such as AB.txt."]


@pytest.mark.parametrize(("file", "named"), [*SPELLINGS, ("v1.0\\a", "v1.0\\a")])
def test_tar_members_find_each_other(project, file, named):
    project.write("a.tar", tar_bytes({f"{named}.txt": "one", f"{file}.jpg": jpeg(0)}))
    assert scan("webdataset", project / "a.tar").captions == [(file, ["one"])]


def test_tar_members_that_differ_in_case_alone_stay_apart(project):
    files = {"ab.jpg": jpeg(0), "Ab.png": jpeg(1), "ab.txt": "one", "AB.txt": "lost"}
    found = scan("webdataset", project.write("a.tar", tar_bytes(files)))
    assert found.captions == [("ab", ["one"]), ("Ab", []), ("AB", ["lost"])]
