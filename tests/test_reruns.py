"""A rerun computes only the rows whose own input changed, and `plan` says so beforehand."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.kit import reference
from tests.kit.data import encoded, jpeg, picture, read_tars
from tests.kit.project import computed

NOTHING = {"clip_text/caption": 0, "clip_image/image": 0, "dino/image": 0}
ONE_IMAGE = NOTHING | {"clip_image/image": 1, "dino/image": 1}


def rerun(project):
    """What a run computes, which must be what the plan said."""
    planned = project.plan()
    ran = project.cli("run", "pipeline.yaml", "--json").json()
    assert computed(planned) == computed(ran)
    assert [c["reused"] for c in planned["columns"].values()] == [
        c["reused"] for c in ran["columns"].values()
    ]
    assert ran["kept"] + ran["filtered"] + ran["failed"] == ran["samples"] == planned["samples"]
    return computed(ran)


def tar_stamps(project):
    return {path.name: path.stat().st_mtime_ns for path in (project / "shards").glob("*.tar")}


@pytest.fixture
def built(photos):
    assert computed(photos.run()) == dict.fromkeys(NOTHING, 8)
    return photos


def test_a_first_run_computes_what_the_plan_says(photos):
    photos.plan()
    assert not (photos / "store").exists()
    assert rerun(photos) == dict.fromkeys(NOTHING, 8)


@pytest.mark.slow
def test_harmless_changes_compute_nothing_and_import_no_torch(photos):
    photos.write("img/0001.jpg", jpeg(1)[:-200])
    (photos / "img/0004.jpg").unlink()
    assert photos.run()["failed"] == 2
    before = tar_stamps(photos)

    def touch():
        for path in (photos / "img").iterdir():
            os.utime(path, (1e9, 1e9))

    def reorder():
        photos.rows.reverse()
        photos.save()

    def move():
        photos.root = photos.root.rename(photos.root.with_name("moved"))

    for change in (lambda: None, touch, reorder, move):
        change()
        assert computed(photos.plan()) == NOTHING
        environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
        call = photos.command("run", "pipeline.yaml", "--json", env=environment)
        imported = {line.rpartition("|")[2].strip() for line in call.err.splitlines()}
        assert computed(call.json()) == NOTHING
        assert "h5py" in imported
        assert "torch" not in imported
        assert tar_stamps(photos) == before


def test_a_renamed_subfolder_computes_nothing_and_the_keys_follow(photos):
    for number in range(7):
        name = f"pictures/{'cats' if number % 2 else 'dogs'}/{number}"
        photos.write(f"{name}.jpg", jpeg(number))
        photos.write(f"{name}.txt", f"animal {number}")
    photos.configure(source={"kind": "folder", "path": "pictures"}).run()
    vector = photos.data().get("cats/3.jpg", "dino/image")
    (photos / "pictures/cats").rename(photos / "pictures/kittens")

    assert rerun(photos) == NOTHING
    exported = read_tars(photos / "shards")
    assert {key.split("/")[0] for key in exported} == {"dogs", "kittens"}
    assert len(exported) == 7
    np.testing.assert_array_equal(exported["kittens/3.jpg"]["dino.npy"], vector)


def test_an_edited_caption_computes_one_text_and_rewrites_one_tar(built, models):
    before = tar_stamps(built)
    built.edit_caption("0004", "another caption")

    assert built.plan()["columns"]["clip_text/caption"]["why"] == "1 changed"
    assert rerun(built) == NOTHING | {"clip_text/caption": 1}
    assert [name for name, stamp in tar_stamps(built).items() if stamp != before[name]] == [
        "00001.tar"
    ]
    assert read_tars(built / "shards")["0004"]["txt"] == b"another caption"
    expected = reference.text_vector(models.clip, "another caption")
    np.testing.assert_allclose(built.data().get("0004", "clip_text/caption"), expected, atol=1e-4)


def test_an_image_overwritten_at_the_same_size_and_time_is_computed_again(photos, models):
    path = photos.write("img/0002.jpg", encoded(picture(50), "BMP"))
    photos.run()
    status = path.stat()
    path.write_bytes(encoded(picture(51), "BMP"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size

    assert rerun(photos) == ONE_IMAGE
    sample = read_tars(photos / "shards")["0002"]
    assert sample["jpg"] == path.read_bytes()
    np.testing.assert_allclose(
        sample["dino.npy"], reference.image_vector(models.dino, path), atol=1e-4
    )


def test_inserted_rows_are_computed_and_a_deleted_one_leaves_the_export(built):
    shards = dict(built.data().table()[["key", "shard"]].values)
    del built.rows[3], shards["0003"]
    built.add(3, at=0)

    assert rerun(built) == dict.fromkeys(NOTHING, 3)
    assert set(read_tars(built / "shards")) == {*shards, "0008", "0009", "0010"}
    assert shards.items() <= dict(built.data().table()[["key", "shard"]].values).items()


def test_a_new_threshold_computes_nothing_and_the_export_follows(built):
    scores = built.data().table().set_index("key")["caption_similarity"].sort_values()
    built.spec["filters"][0]["threshold"] = float(scores.iloc[2])
    built.configure()

    assert rerun(built) == NOTHING
    assert set(read_tars(built / "shards")) == set(scores.index[3:])


def test_an_added_encoder_is_the_only_one_computed(built, models):
    built.spec["text_embeddings"]["bert"] = {"model": models.bert}
    assert rerun(built.configure()) == NOTHING | {"bert/caption": 8}


def test_a_changed_option_computes_that_encoder_and_going_back_computes_nothing(built):
    plain = built.data().get("0005", "dino/image")
    built.spec["image_embeddings"]["dino"]["normalize"] = True
    assert rerun(built.configure()) == NOTHING | {"dino/image": 8}
    exported = read_tars(built / "shards")["0005"]["dino.npy"]
    np.testing.assert_allclose(exported, plain / np.linalg.norm(plain), atol=1e-6)

    del built.spec["image_embeddings"]["dino"]["normalize"]
    assert rerun(built.configure()) == NOTHING
    np.testing.assert_array_equal(read_tars(built / "shards")["0005"]["dino.npy"], plain)


def test_changed_weights_compute_that_encoder_and_a_moved_model_computes_nothing(built, models):
    shutil.copytree(models.dino, built / "dino")
    built.spec["image_embeddings"]["dino"]["model"] = "dino"
    assert rerun(built.configure()) == NOTHING

    before = built.data().get("0000", "dino/image")
    weights = load_file(built / "dino/model.safetensors")
    weights["layernorm.bias"] += 1
    save_file(weights, built / "dino/model.safetensors", {"format": "pt"})
    assert rerun(built) == NOTHING | {"dino/image": 8}
    np.testing.assert_allclose(built.data().get("0000", "dino/image"), before + 1, atol=1e-5)


def test_a_missing_image_put_back_is_the_only_one_computed(photos):
    (photos / "img/0006.jpg").unlink()
    photos.run()
    assert photos.outcomes()["0006"] == ("failed", "image_missing: img/0006.jpg")
    photos.write("img/0006.jpg", jpeg(6))

    assert rerun(photos) == ONE_IMAGE
    assert "0006" in read_tars(photos / "shards")


def test_compute_settings_change_no_fingerprint(built):
    assert (
        rerun(built.configure(compute={"batch_size": 2, "workers": 1, "device": "cpu"})) == NOTHING
    )


def test_switching_the_pixel_cache_off_computes_nothing(built):
    assert rerun(built.configure(preprocess={"cache_pixels": False})) == NOTHING


def test_equal_inputs_in_a_shard_are_encoded_once(photos):
    photos.edit_caption("0001", photos.rows[0]["caption"])
    photos.write("img/0002.jpg", jpeg(0))
    assert rerun(photos) == dict.fromkeys(NOTHING, 7)
    data = photos.data()
    np.testing.assert_array_equal(data.get("0002", "dino/image"), data.get("0000", "dino/image"))
