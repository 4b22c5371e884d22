"""Search, against plain transformers calls."""

import pytest

from tests.kit import reference
from tests.kit.data import jpeg
from tests.kit.project import Project


def best(query, vectors, count):
    scores = {key: reference.cosine(query, vector) for key, vector in vectors.items()}
    return dict(sorted(scores.items(), key=lambda entry: -entry[1])[:count])


def assert_found(results, expected):
    assert [hit["key"] for hit in results] == list(expected)
    assert [hit["score"] for hit in results] == pytest.approx(list(expected.values()), abs=1e-5)


def test_texts_and_images_find_the_nearest_vectors_of_all_shards(photos, models):
    photos.write("img/0004.jpg", b"not an image")
    photos.spec["filters"][0]["threshold"] = 1
    photos.configure().run()
    files = {row["id"]: photos / "img" / row["file"] for row in photos.rows if row["id"] != "0004"}
    stored = sorted((photos / "store").rglob("*.*"))

    vectors = {key: reference.image_vector(models.clip, file) for key, file in files.items()}
    assert photos.data().search("a cat").empty  # No sample is kept.
    results = photos.cli("search", "a cat", "-k", 5, "--all", "--json").json()["results"]
    assert_found(results, best(reference.text_vector(models.clip, "a cat"), vectors, 5))
    assert {hit["status"] for hit in results} == {"filtered"}

    query = photos.write("query.jpg", jpeg(99))
    vectors = {key: reference.image_vector(models.dino, file) for key, file in files.items()}
    expected = best(reference.image_vector(models.dino, query), vectors, 100)
    found = photos.data().search(image=query.read_bytes(), k=100, column="dino/image", all=True)
    assert_found(found.to_dict("records"), expected)
    call = photos.cli(
        "search", "pipeline.yaml", "query.jpg", "--image", "--all", "--column", "dino/image"
    )
    assert [line.split()[1] for line in call.out.splitlines()] == list(expected)
    assert sorted((photos / "store").rglob("*.*")) == stored


def test_a_sample_is_found_once_by_its_best_candidate(photos):
    for row in photos.rows:
        row["title"] = "untitled"
    photos.save()
    photos.spec["source"]["texts"]["caption"] = ["title", "caption"]
    photos.configure(image_embeddings={}, filters=[], exports={}).run()
    found = photos.data().search("photo number 6", k=100)
    assert found.iloc[0].tolist() == ["0006", pytest.approx(1), "kept", "photo number 6"]
    assert sorted(found["key"]) == [row["id"] for row in photos.rows]


def test_a_search_that_cannot_be_answered_says_why(photos):
    photos.run()
    for arguments, message in (
        (["img/0001.jpg", "--image"], "`column=`): clip_image/image, dino/image"),
        (["a", "--column", "dino/image"], "Valid choices: clip_text/caption, clip_image/image"),
        (["gone.jpg", "--image"], "There is no file gone.jpg"),
        (["photos.csv", "--image", "--column", "dino/image"], "not_an_image"),
        ([" "], "The query is empty"),
    ):
        call = photos.cli("search", "pipeline.yaml", *arguments)
        assert (call.status, call.out) == (2, "")
        assert message in call.err
    photos.spec["image_embeddings"]["clip_image"]["transform"] = {"resize": 40}
    call = photos.configure().cli("search", "pipeline.yaml", "a")
    assert call.status == 1
    assert "has not been computed with its present model and options" in call.err


@pytest.mark.slow
def test_the_demo_ends_with_its_report_and_a_cat_finds_the_cat(tmp_path):
    project = Project(tmp_path)
    call = project.cli("demo")
    assert call.out.rstrip().endswith("demo/report.html"), call.err
    assert "a close-up of a tabby cat's face" in (project / "demo/report.html").read_text()
    found = project.cli("search", "demo/pipeline.yaml", "a cat", "--json").json()
    assert found["results"][0]["key"] == "cat"
