"""Exact and near copies, against all-pairs computations."""

import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from benchmarks import duplicates as benchmark
from embedding_assets.cli.demo import PHOTOS, write_demo
from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.filters import near_copies
from embedding_assets.filters.near_copies import find_originals
from tests.kit import reference
from tests.kit.data import csv_text, encoded, jpeg, picture, read_tars
from tests.kit.project import computed


def dropped(project):
    return {key: reason for key, (status, reason) in project.outcomes().items() if status != "kept"}


def assert_sound(vectors, threshold, originals, cosines):
    rows = np.flatnonzero(originals >= 0)
    assert (originals[rows] < rows).all()
    assert (originals[originals[rows]] == -1).all()
    true = np.sum(vectors[rows].astype(float) * vectors[originals[rows]], axis=1)
    assert (true > threshold).all()
    np.testing.assert_allclose(cosines[rows], true, atol=1e-6)


def test_a_small_set_gives_what_a_plain_greedy_pass_does():
    # So few dimensions that chains form: b is near a, and c is near b but not a.
    vectors = benchmark.unit(np.random.default_rng(0).standard_normal((2500, 5), np.float32))
    kept = []
    for row, vector in enumerate(vectors.astype(float)):
        if not (vectors[kept] @ vector > 0.95).any():
            kept.append(row)
    originals, cosines = find_originals(vectors, 0.95)
    assert 100 < len(kept) < 1000
    assert np.flatnonzero(originals < 0).tolist() == kept
    assert_sound(vectors, 0.95, originals, cosines)


@pytest.mark.parametrize(("make", "width"), [(benchmark.isotropic, 95), (benchmark.clustered, 384)])
def test_the_approximate_index_finds_planted_pairs_and_a_crowd_and_invents_none(
    monkeypatch, make, width
):
    monkeypatch.setattr(near_copies, "EXACT_UP_TO", 1000)
    vectors, pairs = benchmark.planted(make, 6000, width, 0.95)
    noise = np.random.default_rng(1).standard_normal((3000, width), np.float32)
    vectors = np.concatenate([vectors, benchmark.unit(vectors[0] + 0.002 * noise)])
    originals, cosines = find_originals(vectors, 0.95)
    assert benchmark.recall(originals, pairs) >= 0.95
    assert (originals[6000:] >= 0).all()
    assert_sound(vectors, 0.95, originals, cosines)
    assert find_originals(vectors[6000:], 0.95)[0].tolist() == [-1] + [0] * 2999


def test_the_exact_search_names_the_nearest_kept_row_among_many_blocks():
    vectors = benchmark.unit(np.random.default_rng(0).standard_normal((3072, 64), np.float32))
    between = benchmark.unit(0.9 * vectors[[5, 2500]] + vectors[[2500, 5]])
    originals, cosines = find_originals(np.concatenate([vectors, between]), 0.62, exact=True)
    assert originals[3072:].tolist() == [2500, 5]
    assert (between @ vectors[[5, 2500]].T > 0.62).all()
    assert cosines[3072] == pytest.approx(float(between[0] @ vectors[2500]), abs=1e-6)


# A script with no `__main__` guard, which also searches from a daemonic process.
SCRIPT = """
import multiprocessing, sys
import numpy as np
from embedding_assets.filters import near_copies

near_copies.EXACT_UP_TO = 1000
vectors = np.random.default_rng(0).standard_normal((1500, 64), np.float32)
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
vectors[1400] = vectors[7]

def search(exact):
    originals, _ = near_copies.find_originals(vectors, 0.95, exact=exact)
    print(originals[originals >= 0].tolist(), "faiss" in sys.modules, flush=True)

search(True)
search(False)
daemon = multiprocessing.get_context("fork").Process(target=search, args=[False], daemon=True)
daemon.start()
daemon.join()
"""
# Every Python process notes when it imports either library.
WATCH = """
import sys
def note(event, arguments):
    if event == "import" and arguments[0] in ("faiss", "torch"):
        with open(__file__ + ".log", "a") as log:
            log.write(arguments[0] + " ")
sys.addaudithook(note)
"""


def test_faiss_loads_only_in_a_process_of_its_own_which_has_no_torch(project, monkeypatch):
    project.write("site/sitecustomize.py", WATCH)
    monkeypatch.setenv("PYTHONPATH", str(project / "site"), prepend=os.pathsep)
    command = [sys.executable, project.write("script.py", SCRIPT)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[7] False"] * 3, done.stderr
    assert (project / "site/sitecustomize.py.log").read_text() == "faiss faiss "


@pytest.mark.parametrize(
    ("code", "cause"),
    [("raise MemoryError('no room')", "no room"), ("import os; os.kill(os.getpid(), 9)", "Killed")],
)
def test_an_index_whose_process_ends_says_why(project, monkeypatch, code, cause):
    monkeypatch.syspath_prepend(project.write("site/faiss.py", code).parent)
    monkeypatch.setattr(near_copies, "EXACT_UP_TO", 100)
    vectors = benchmark.unit(np.random.default_rng(0).standard_normal((500, 64), np.float32))
    with pytest.raises(EmbeddingAssetsError, match=rf"{cause}.*`exact: true`"):
        find_originals(vectors, 0.95)


def test_exact_copies_need_no_encoder_and_leave_other_shards_alone(photos):
    photos.write("img/0007.jpg", jpeg(1))
    exports = {"out": {"kind": "webdataset", "path": "shards", "scores": True}}
    photos.configure(
        text_embeddings={}, image_embeddings={}, filters=[{"kind": "duplicates"}], exports=exports
    ).run()
    assert dropped(photos) == {"0007": "duplicates: copy of 0001"}
    before = (photos / "shards/00000.tar").stat().st_mtime_ns

    photos.add(2)
    photos.write("img/0009.jpg", jpeg(2))
    photos.run()
    assert dropped(photos)["0009"] == "duplicates: copy of 0002"
    assert len(read_tars(photos / "shards")) == 8
    assert (photos / "shards/00000.tar").stat().st_mtime_ns == before


def test_without_images_equal_texts_are_copies_and_blank_ones_are_not(project):
    rows = [{"id": k, "text": t} for k, t in zip("edcba", ["x", "y", "x", "", ""], strict=True)]
    project.write("texts.csv", csv_text(rows))
    source = {"kind": "table", "path": "texts.csv", "key": "id", "texts": {"text": "text"}}
    project.configure(source=source, shard_size=2, filters=[{"kind": "duplicates"}]).run()
    assert dropped(project) == {"e": "duplicates: copy of c"}


@pytest.mark.parametrize("shard_size", [2, 100])
def test_the_largest_of_a_group_is_kept_and_the_others_name_it(photos, models, shard_size):
    photos.write("img/0003.jpg", jpeg(0))
    photos.write("img/0006.jpg", encoded(picture(0, (96, 80)), quality=80))
    photos.write("img/0007.jpg", encoded(picture(0, (96, 80)), quality=95))
    near = {"kind": "duplicates", "column": "dino/image", "threshold": 0.99}
    photos.configure(shard_size=shard_size, filters=[near]).run()
    assert dropped(photos) == dict.fromkeys(
        ["0000", "0003", "0006"], "duplicates: near copy of 0007"
    )
    scores = photos.data().table().set_index("key")["duplicates"].dropna()
    vectors = {
        key: reference.image_vector(models.dino, photos / f"img/{key}.jpg")
        for key in ("0000", "0003", "0006", "0007")
    }
    expected = {key: reference.cosine(vectors[key], vectors["0007"]) for key in dropped(photos)}
    assert scores.to_dict() == pytest.approx(expected, abs=1e-5)

    near["threshold"] = 0.9999999
    assert set(computed(photos.configure().run()).values()) == {0}
    assert dropped(photos) == {"0003": "duplicates: copy of 0000"}


def test_a_text_column_compares_the_texts_and_not_the_images(photos):
    photos.write("img/0001.jpg", jpeg(0))
    photos.write("img/0005.jpg", jpeg(5, (60, 60)))
    photos.edit_caption("0005", "photo number 2")
    near = {"kind": "duplicates", "column": "clip_text/caption", "threshold": 0.999999}
    photos.configure(filters=[near]).run()
    assert dropped(photos) == {"0002": "duplicates: copy of 0005"}


def test_a_threshold_without_a_column_is_refused(photos):
    with pytest.raises(PipelineError, match=r"filters\.0\.threshold: applies only with `column`"):
        photos.configure(filters=[{"kind": "duplicates", "threshold": 0.9}]).run()


@pytest.mark.slow
def test_dinov2_finds_resized_and_recompressed_photos_in_other_shards(project, tmp_path):
    pytest.importorskip("skimage")
    originals = write_demo(tmp_path / "demo").parent / "photos"
    copied = ("astronaut", "cat", "coffee", "rocket")
    for photo in PHOTOS:
        path = next(originals.glob(f"{photo.key}.*"))
        image = Image.open(path).convert("RGB")
        project.write(f"in/original/{photo.key}.png", encoded(image, "PNG", compress_level=1))
        if photo.key in copied:
            small = image.resize((image.width * 2 // 3, image.height * 2 // 3))
            project.write(f"in/copy-resized/{photo.key}.jpg", encoded(small, quality=90))
            project.write(f"in/recompressed/{photo.key}.jpg", encoded(image, quality=60))
    project.configure(
        source={"kind": "folder", "path": "in"},
        shard_size=4,
        image_embeddings={"dino": {"model": "facebook/dinov2-small"}},
        filters=[{"kind": "duplicates", "column": "dino/image", "threshold": 0.95}],
    ).run()
    expected = {
        f"{folder}/{key}.jpg": f"original/{key}.png"
        for folder in ("copy-resized", "recompressed")
        for key in copied
    }
    assert dropped(project) == {k: f"duplicates: near copy of {v}" for k, v in expected.items()}
    shards = project.data().table().set_index("key")["shard"]
    assert all(shards[copy] != shards[original] for copy, original in expected.items())

    (project / "in/original/coffee.png").unlink()
    assert computed(project.run()) == {"dino/image": 0}
    outcomes = project.outcomes()
    assert outcomes["recompressed/coffee.jpg"] == ("kept", "")
    assert outcomes["copy-resized/coffee.jpg"][1].endswith("copy of recompressed/coffee.jpg")
