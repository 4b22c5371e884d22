"""`exclude`: what it takes, what it remembers, and what an edit of its lists costs."""

from unittest import mock

import pytest

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import DamagedFileError, PipelineError
from embedding_assets.stages.reference_vectors import References
from tests.curation.takedowns import THRESHOLD, Takedowns, near_copy, report_data
from tests.curation.test_where import table
from tests.kit.data import jpeg, read_tars
from tests.kit.project import computed
from tests.kit.watching import model_inputs, run_without_a_model

BY_KEY = {"0001": "exclude: listed in takedowns.txt", "copy": "exclude: copy of 0001"}
WITH_NEAR = BY_KEY | {"near": "exclude: near copy of 0001"}


@pytest.fixture
def photos(tmp_path, models):
    return Takedowns(tmp_path / "photos", models)


def stamps(photos):
    return {path.name: path.stat().st_mtime_ns for path in (photos / "shards").glob("*.tar")}


def test_a_listed_key_is_not_shipped_again_as_its_duplicate(photos):
    duplicates = {"kind": "duplicates"}
    photos.configure(filters=[duplicates]).run()
    assert photos.dropped() == {"copy": "duplicates: copy of 0001"}
    run_without_a_model(photos.list_keys("0001").exclude(before=[duplicates]))
    assert photos.dropped() == BY_KEY

    run_without_a_model(photos.exclude(before=[duplicates], near=True))
    assert photos.dropped() == WITH_NEAR
    cosine = photos.cosine("img/0001.jpg", "img/near.jpg")
    scores = photos.data().table().set_index("key")["exclude"]
    assert THRESHOLD < cosine == pytest.approx(scores["near"], abs=1e-5)

    run_without_a_model(photos.list_keys())
    assert photos.dropped() == {"copy": "duplicates: copy of 0001"}
    why = photos.do("diff", "--json").json()["why"]
    assert why["near"] == "was filtered (exclude: near copy of 0001); what is excluded changed"


def test_copies_that_come_after_the_listed_row_has_gone_are_excluded(photos):
    photos.run()
    for key in ("0001", "copy", "near"):
        photos.remove(key)
    assert run_without_a_model(photos.list_keys("0001").exclude(near=True))["warnings"] == []
    photos.do("gc")
    photos.add(4)
    photos.add_image("late", jpeg(1))
    photos.add_image("later", near_copy(1, 85))
    photos.run()
    assert photos.dropped() == {
        "late": "exclude: copy of 0001",
        "later": "exclude: near copy of 0001",
    }


def test_a_listed_row_that_a_gate_drops_still_takes_its_near_copies(photos):
    gate = {"kind": "where", "column": "id", "not_equals": "0001"}
    photos.remove("copy")
    photos.list_keys("0001").exclude(before=[gate], near=True).run()
    assert photos.dropped() == {key: WITH_NEAR[key] for key in ("0001", "near")}


def test_a_folder_is_encoded_once_and_an_edit_rewrites_only_the_tars_that_change(photos):
    photos.run()
    photos.write("bench/a/one.jpg", jpeg(1))
    photos.write("bench/README.md", "The test set.")
    photos.write("bench/other.jpg", other := jpeg(77))
    assert photos.exclude(images="bench", near=True).plan()["excluded_images"] == {"exclude": 1}
    with model_inputs() as seen:
        photos.run()
        assert photos.dropped() == {
            "0001": "exclude: copy of bench/a/one.jpg",
            "copy": "exclude: copy of bench/a/one.jpg",
            "near": "exclude: near copy of bench/a/one.jpg",
        }
        before = stamps(photos)
        photos.write("bench/four.png", four := near_copy(4))
        photos.write("bench/cut.jpg", jpeg(5)[:200])
        [warning] = photos.run()["warnings"]
        assert "1 excluded image(s) have no vector in dino/image, such as 'bench/cut" in warning
        assert photos.dropped()["0004"] == "exclude: near copy of bench/four.png"
        assert [name for name in before if before[name] != stamps(photos)[name]] == ["00001.tar"]

        (photos / "bench/four.png").unlink()
        photos.run()
        assert "0004" not in photos.dropped()
        photos.write("bench/renamed.jpg", four)
        photos.exclude(images="bench", column="dino/image", threshold=0.994).run()
    assert [digest for _, digest in seen] == [digest_bytes(other), digest_bytes(four)]
    version = photos.run()["version"]
    photos.write("bench/renamed.jpg", four)
    assert photos.plan()["kept"] == 4
    assert photos.run()["version"] == version


def test_new_rows_are_searched_for_near_copies_and_the_other_shards_are_not(photos):
    photos.list_keys("0001").exclude(near=True).run()
    photos.add_image("late", near_copy(1, 85))
    with mock.patch.object(References, "near", autospec=True, side_effect=References.near) as near:
        photos.run()
    assert near.call_count == 1
    assert photos.dropped() == WITH_NEAR | {"late": "exclude: near copy of 0001"}


def test_a_listed_key_takes_the_copies_of_the_image_that_it_had_before(photos):
    photos.run()
    photos.write("img/0001.jpg", jpeg(50))
    photos.add_image("blank", b"")
    [*_, warning] = photos.list_keys("0001", "blank").exclude().run()["warnings"]
    assert "1 listed sample(s) have no content that could be read, such as 'blank'" in warning
    assert photos.dropped().items() >= BY_KEY.items()


def test_a_file_of_keys_is_read_as_people_save_it_and_a_lost_one_lifts_nothing(photos):
    photos.list_keys("0001", "0003").exclude().run()
    expected = photos.dropped()
    assert expected.keys() == {"0001", "0003", "copy"}
    for encoding in ("utf-8-sig", "utf-16"):
        photos.write("takedowns.txt", "0003 \r\n\r\n0001\r\n0003".encode(encoding))
        assert photos.plan()["kept"] == 5
    [warning] = photos.list_keys("0001", "0003", "3").run()["warnings"]
    assert "1 key(s) in takedowns.txt name no sample, such as '3'" in warning

    photos.write("store/exclusions/keys.json", "{")
    with pytest.raises(DamagedFileError, match=r"keys\.json"):
        photos.list_keys("0001", "0003").run()
    assert photos.cli("verify", "pipeline.yaml").status == 1
    photos.run()
    (photos / "takedowns.txt").unlink()
    with pytest.raises(PipelineError, match=r"there is no file .*takedowns\.txt"):
        photos.run()
    with pytest.raises(PipelineError, match=r"there is no folder .*bench"):
        photos.exclude(images="bench").run()
    assert set(read_tars(photos / "shards")).isdisjoint(expected)


def test_without_images_a_key_takes_the_samples_with_its_texts(project, models):
    table(project, [{"id": key, "body": text} for key, text in zip("abc", "xyx", strict=True)])
    project.spec["source"]["texts"] = {"text": "body"}
    project.write("gone.txt", "a")
    filters = [{"kind": "exclude", "keys": "gone.txt"}]
    project.configure(text_embeddings={"bert": {"model": models.bert}}, filters=filters).run()
    assert [status for status, _ in project.outcomes().values()] == ["filtered", "kept", "filtered"]
    assert "2 excluded samples" in project.cli("gc", "pipeline.yaml").out
    project.write("gone.txt", "")
    assert computed(project.plan()) == computed(project.run()) == {"bert/text": 1}


def test_the_report_counts_the_excluded_and_shows_neither_their_images_nor_texts(photos):
    gate = {"kind": "where", "column": "id", "not_in": ["0002", "copy"]}
    photos.list_keys("0001").exclude(before=[gate], near=True).run()
    data = report_data(photos)
    counts = [(f["name"], f["reached"], f["dropped"]) for f in data["filters"]]
    assert counts == [("exclude", 8, 3), ("where", 5, 1)]
    shown = {card["key"]: (card["image"], card["text"]) for card in data["cards"]}
    assert shown == dict.fromkeys(WITH_NEAR, (None, "")) | {"0002": (0, "photo number 2")}
    assert len(data["images"]) == 1
