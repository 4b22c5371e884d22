"""yfcc: DINOv2 vectors, packed with the photos that have coordinates."""

import json

import pytest
from PIL import Image

from tests.encoders import tiny
from tests.encoders.plain import assert_close, normalised, on_pixels
from tests.kit.data import csv_text, encoded, jpeg, read_tars
from tests.recipes.start import run, start

MEMBER = "dinov2_vitl14_registers.npy"


def row_of(number, **changes):
    return {
        "photo_id": str(4_000_000_000 + number),
        "latitude": 48.5 + number,
        "longitude": -2.25 * number,
        "title": None if number % 2 else "a view",
        "hash": f"{number:03d}e45{number:026d}",
    } | changes


def image_of(project, row):
    return project / "photos/{0:.3}/{1:.3}/{0}.jpg".format(row["hash"], row["hash"][3:])


def check(project, model, rows, offsets):
    exported = read_tars(project / "shards")
    assert list(exported) == [row["photo_id"] for row in rows]
    for row, (left, top) in zip(rows, offsets, strict=True):
        sample, image = exported[row["photo_id"]], Image.open(image_of(project, row))
        assert {name for name in sample if not name.startswith("__")} == {"jpg", "json", MEMBER}
        assert sample["__key__"] == row["photo_id"]
        assert sample["jpg"] == image_of(project, row).read_bytes()
        assert sample["json"] == row | {"source_key": row["photo_id"]}
        square = image.convert("RGB").crop(
            (left, top, left + min(image.size), top + min(image.size))
        )
        pixels = normalised(
            square.resize((336, 336), Image.Resampling.BICUBIC),
            (0.485, 0.456, 0.406),
            (0.229, 0.224, 0.225),
        )
        assert_close(sample[MEMBER], on_pixels(model, [pixels]).pooler_output[0].numpy())
    return exported


def test_numbered_tables_become_tars_with_no_gap_and_true_sizes(project, models):
    model = models.made_by(tiny.dino_with_registers)
    kept = [row_of(number) for number in range(5)]
    sizes = [(501, 500), (503, 500), (505, 500), (507, 500), (200, 303)]
    for number, (row, size) in enumerate(zip(kept, sizes, strict=True)):
        project.write(image_of(project, row), jpeg(number, size))
    dropped = [row_of(5, latitude=None), row_of(6, longitude=None), row_of(7)]
    project.write(image_of(project, dropped[0]), "never read")
    tables = [csv_text(rows, delimiter="\t") for rows in (kept[:3], dropped, kept[3:])]
    project.write("csv/000.csv", tables[0] + tables[1])  # With the header line twice.
    project.write("csv/001.csv", tables[2])
    start(project, "yfcc", "csv", "--images", "photos", dinov2=model)
    assert project.spec["shard_size"] == 10_000

    result = run(project.configure(shard_size=3))

    assert [result[name] for name in ("samples", "kept", "filtered", "failed")] == [8, 5, 2, 1]
    assert project.outcomes()["4000000005"] == ("filtered", "require: latitude is blank")
    counts = json.loads((project / "shards/sizes.json").read_text())
    assert counts == {"0000.tar": 3, "0001.tar": 0, "0002.tar": 2}
    assert {path.name for path in (project / "shards").iterdir()} == {*counts, "sizes.json"}
    check(project, model, kept, [(0, 0), (2, 0), (2, 0), (4, 0), (0, 52)])


@pytest.mark.slow
def test_the_recipes_own_model_gives_the_same_vectors(project):
    rows = [row_of(0), row_of(1)]
    photos = pytest.importorskip("skimage.data")
    for row, photo in zip(rows, (photos.chelsea(), photos.camera()), strict=True):
        project.write(image_of(project, row), encoded(Image.fromarray(photo)))
    project.write("csv/000.csv", csv_text(rows, delimiter="\t"))

    run(start(project, "yfcc", "csv", "--images", "photos").configure(compute={"device": "cpu"}))

    exported = check(project, "facebook/dinov2-with-registers-large", rows, [(76, 0), (0, 0)])
    assert exported["4000000000"][MEMBER].shape == (1024,)
