"""No item is computed twice, whichever shard, column or store it was made for."""

import copy
import shutil

import numpy as np
import pytest

from embedding_assets.core.digests import digest_text
from embedding_assets.store import digest_map, index
from embedding_assets.store.digest_map import DigestMap, prefixes
from tests.faults.outputs import contents
from tests.kit.data import csv_text, jpeg, tar_bytes
from tests.kit.project import Project, computed
from tests.kit.watching import model_inputs, run_without_a_model


def vectors(project, column):
    data = project.data()
    kept = data.table().query("status == 'kept'")["key"]
    return {key: data.get(key, column).tobytes() for key in kept}


def texts(project, models, captions, shard_size=2):
    project.write("t.csv", csv_text([{"id": f"k{n}", "text": t} for n, t in enumerate(captions)]))
    return project.configure(
        source={"kind": "table", "path": "t.csv", "key": "id", "texts": {"text": "text"}},
        shard_size=shard_size,
        text_embeddings={"bert": {"model": models.bert, "pooling": "mean"}},
    )


def second_pipeline(photos, reuse):
    other = Project(photos.root.parent / "other")
    other.spec = copy.deepcopy(photos.spec)
    other.spec["source"]["path"] = str(photos / "photos.csv")
    return other.configure(name="other", shard_size=5, reuse=reuse)


def test_an_encoder_and_a_field_are_renamed(photos):
    photos.run()
    before = vectors(photos, "dino/image"), vectors(photos, "clip_text/caption")
    text = photos.file.read_text().replace("dino/", "small/").replace("  dino:", "  small:")
    text = text.replace("caption: caption", "words: caption").replace("/caption", "/words")
    photos.write("pipeline.yaml", text)
    run_without_a_model(photos)
    assert (vectors(photos, "small/image"), vectors(photos, "clip_text/words")) == before
    assert photos.cli("gc", "pipeline.yaml").status == 0
    assert not (photos / "store/embeddings/dino").exists()
    assert vectors(photos, "small/image") == before[0]


def test_files_are_renumbered_across_shards(project, models):
    for number in range(12):
        project.write(f"in/{number:02d}.jpg", jpeg(number))
    project.configure(
        source={"kind": "folder", "path": "in"},
        shard_size=3,
        image_embeddings={"dino": {"model": models.dino}},
    ).run()
    before = vectors(project, "dino/image")
    for number in range(12):
        project.write(f"in/{(number * 5 + 1) % 12:02d}.jpg", jpeg(number))
    run_without_a_model(project)
    after = vectors(project, "dino/image")
    assert [after[f"{(n * 5 + 1) % 12:02d}.jpg"] for n in range(12)] == [*before.values()]


def test_a_tar_is_gone_for_a_run(project, models):
    for tar in range(3):
        members = {f"{tar}{n}.jpg": jpeg(10 * tar + n) for n in range(2)}
        project.write(f"in/{tar}.tar", tar_bytes(members))
    project.configure(
        source={"kind": "webdataset", "path": "in", "texts": {}},
        image_embeddings={"dino": {"model": models.dino}},
    ).run()
    before = vectors(project, "dino/image")
    (project / "in/1.tar").rename(project / "away.tar")
    assert project.run()["samples"] == 4
    (project / "away.tar").rename(project / "in/1.tar")
    run_without_a_model(project)
    assert vectors(project, "dino/image") == before


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0004,0004.jpg,photo number 4\n", ""),
        ("photo number 4", "photo nmuber 4"),
        ("max_file_bytes: 100000", "max_file_bytes: 10"),
        ("max_image_pixels: 100000", "max_image_pixels: 10"),
        ("require: id", "require: note"),
        ("img/{file}", "elsewhere/{file}"),
    ],
)
def test_a_change_is_taken_back(photos, old, new):
    photos.rows = [{"note": "x" * (n % 2)} | row for n, row in enumerate(photos.rows)]
    photos.save()
    photos.write("elsewhere/0000.jpg", jpeg(99))
    photos.spec["source"]["require"] = "id"
    limits = {"max_lost_share": 1, "max_file_bytes": 100_000, "max_image_pixels": 100_000}
    photos.configure(limits=limits, exports={}).run()
    before = {column: vectors(photos, column) for column in photos.data().columns}
    (file,) = (f for f in (photos.file, photos / "photos.csv") if old in f.read_text())
    text = file.read_text()
    file.write_text(text.replace("," * old.endswith("\n") + old, new))
    photos.cli("run", "pipeline.yaml", "--job-offset", 0, "--job-count", 1)
    assert vectors(photos, "clip_text/caption") != before["clip_text/caption"]
    file.write_text(text)
    run_without_a_model(photos)
    assert {column: vectors(photos, column) for column in before} == before


def test_a_second_pipeline_copies_from_the_first_and_leaves_it_alone(photos):
    photos.run()
    other = second_pipeline(photos, ["../photos/store"])
    stored, expected = contents(photos / "store"), vectors(photos, "dino/image")
    assert run_without_a_model(other)["warnings"] == []
    assert contents(photos / "store") == stored
    shutil.rmtree(photos / "store")
    assert vectors(other, "dino/image") == expected


def test_a_missing_store_is_a_warning(photos):
    photos.configure(reuse=["nowhere", "photos.csv"])
    assert photos.cli("plan", "pipeline.yaml").err.count("Nothing is reused from") == 2
    result = photos.run()
    assert [str(photos / "nowhere") in text for text in result["warnings"]] == [True, False]
    assert set(computed(result).values()) == {8}
    assert not (photos / "nowhere").exists()


def test_other_options_or_damaged_bytes_are_not_reused(photos):
    photos.run()
    expected = vectors(photos, "clip_image/image")
    for segment in photos.root.glob("store/embeddings/clip_image/*/*/00001-*.h5"):
        segment.write_bytes(
            segment.read_bytes().replace(expected["0004"], bytes(len(expected["0004"])))
        )
    other = second_pipeline(photos, "../photos/store")
    other.spec["image_embeddings"]["dino"]["normalize"] = True
    counts = computed(other.configure().run())
    assert counts == {"clip_text/caption": 0, "clip_image/image": 1, "dino/image": 8}
    found = other.data().get("0004", "clip_image/image")
    np.testing.assert_allclose(found, np.frombuffer(expected["0004"], found.dtype), atol=1e-5)


def test_one_image_in_every_shard_of_a_run(photos):
    for row in photos.rows[::2]:
        row["file"] = "0000.jpg"
    photos.save()
    planned = computed(photos.plan())
    with model_inputs() as seen:
        assert computed(photos.run()) == planned
    assert planned == {"clip_text/caption": 8, "clip_image/image": 5, "dino/image": 5}
    assert len(seen) == len(set(seen)) == 18
    found = vectors(photos, "dino/image")
    assert len({found[row["id"]] for row in photos.rows[::2]}) == 1
    assert len(set(found.values())) == 5


def test_a_plan_of_new_texts_counts_each_once(project, models):
    texts(project, models, ["a cat", "a dog", "a cat", "a bird", "a dog", "a dog"])
    assert computed(project.plan()) == computed(project.run()) == {"bert/text": 3}
    texts(
        project, models, ["a cat", "a dog", "a cat", "a bird", "a dog", "a dog", "a bird", "a fox"]
    )
    assert computed(project.plan()) == computed(project.run()) == {"bert/text": 1}


def test_arrays_stay_until_gc(photos):
    photos.run()
    row = photos.rows.pop(4)
    photos.save()
    photos.run()
    assert photos.cli("gc", "pipeline.yaml").status == 0
    photos.rows.append(row)
    photos.save()
    assert set(computed(photos.plan()).values()) == set(computed(photos.run()).values()) == {1}


@pytest.mark.parametrize("harm", ["none", "deleted", "damaged", "old"])
def test_the_index_is_only_a_cache(project, models, monkeypatch, harm):
    monkeypatch.setattr(index, "_RECEIPTS_WORTH_SAVING", 2)
    monkeypatch.setattr(digest_map, "PAGE_ROWS", 5)
    captions = [f"text {n}" for n in range(14)]
    texts(project, models, captions[:8]).run()
    old = shutil.copytree(project / "store/index", project / "old")
    texts(project, models, captions).run()
    before, pages = vectors(project, "bert/text"), list(project.root.glob("store/index/*/*.arrow"))
    assert len(pages) > 1
    for page in pages if harm == "damaged" else ():
        page.write_bytes(page.read_bytes()[::-1])
    if harm in ("deleted", "old"):
        shutil.rmtree(project / "store/index")
    if harm == "old":
        old.rename(project / "store/index")
    run_without_a_model(texts(project, models, captions[::-1]))
    assert [*vectors(project, "bert/text").values()] == [*before.values()][::-1]


def test_the_map_keeps_at_most_a_page_in_memory(monkeypatch):
    monkeypatch.setattr(digest_map, "PAGE_ROWS", 100)
    digests, found = [digest_text(str(n)) for n in range(1000)], DigestMap()
    for shard in range(90):
        found.add(prefixes(digests[10 * shard : 10 * shard + 10]), f"shard {shard}")
        if found.is_full:
            found.turn_page()
        assert len(found.recent().keys) < 100
    expected = {f"shard {s}": {*range(10 * s, 10 * s + 10)} for s in range(90)}
    assert {place: {*at} for place, at in found.places(prefixes(digests)).items()} == expected
