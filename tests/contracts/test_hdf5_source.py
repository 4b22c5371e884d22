"""What is particular to the hdf5 source."""

import h5py
import numpy as np
import pytest

from embedding_assets.core.errors import PipelineError
from tests.encoders.plain import assert_close, on_pixels
from tests.inputs.scanning import scan
from tests.kit import reference
from tests.kit.data import encoded, jpeg, picture


def configure(project, path="data.h5", **fields):
    return project.configure(source={"kind": "hdf5", "path": path, **fields})


def test_every_usual_way_to_store_an_image_gives_its_vector(project, models):
    image = picture(0)
    image.paste(0, (0, 0, 48, 2))  # A BMP file ends with its top rows, so this one with NULs.
    data = encoded(image, "BMP")
    tensor = np.random.default_rng(0).normal(size=(3, 28, 28))
    with h5py.File(project / "data.h5", "w") as file:
        file["bytes/image"] = np.frombuffer(data, np.uint8)
        file["opaque/image"] = np.void(data)
        file["string/image"] = np.bytes_(data)
        ragged = file.create_dataset("ragged/image", (1,), h5py.vlen_dtype(np.uint8))
        ragged[0] = np.frombuffer(data, np.uint8)
        file["pixels/image"] = np.asarray(image)
        file["tensor/image"] = tensor
        file["channels_last/image"] = tensor.T
        file["grey/image"] = tensor[:1]
        file.create_group("none")
    configure(project, images={"image": "image"})
    project.configure(image_embeddings={"dino": {"model": models.dino}}).run()

    stored, expected = project.data(), reference.image_vector(models.dino, image)
    for key in ("bytes", "opaque", "string", "ragged", "pixels"):
        assert_close(stored.get(key, "dino/image"), expected)
    ready = on_pixels(models.dino, [tensor.astype(np.float32)]).pooler_output[0].numpy()
    assert_close(stored.get("tensor", "dino/image"), ready)
    assert "neither a float tensor" in project.outcomes()["channels_last"][1]
    assert "store it with 3" in project.outcomes()["grey"][1]
    assert project.outcomes()["none"][1].startswith("image_missing")


def test_a_ragged_image_is_held_to_the_size_limit(project):
    with h5py.File(project / "data.h5", "w") as file:
        for key, data in (("small", jpeg(0)), ("large", jpeg(0) + bytes(5000))):
            ragged = file.create_dataset(f"{key}/image", (1,), h5py.vlen_dtype(np.uint8))
            ragged[0] = np.frombuffer(data, np.uint8)
    configure(project, images={"image": "image"}).configure(limits={"max_file_bytes": 4000}).run()
    assert project.outcomes()["large"][1].startswith("file_too_large")


def test_texts_are_scalars_lists_of_any_length_or_utf8_bytes(project):
    many = [f"caption {number}" for number in range(300)]
    with h5py.File(project / "data.h5", "w") as file:
        file["0/text"], file["1/text"], file["2/text"] = "café", ["one", "", "two"], many
        file["3/text"] = np.frombuffer("café".encode(), np.uint8)
        file["4/text"] = np.bytes_("café".encode("latin-1"))
    configure(project, texts={"caption": "text"}).run()

    assert project.data().table()["caption"][:4].tolist() == [
        ["café"],
        ["one", "two"],
        many,
        ["café"],
    ]
    assert project.outcomes()["4"][1].startswith("bad_text")


def test_keys_in_a_folder_of_files_start_with_the_file(project):
    for name in ("train", "test"):
        with h5py.File(project.write(f"data/{name}.h5", b""), "w") as file:
            file["10/text"], file["9/text"] = "a", "b"
    configure(project, "data", texts={"caption": "text"}).run()
    assert list(project.outcomes()) == ["test.h5/9", "test.h5/10", "train.h5/9", "train.h5/10"]


def test_a_wrong_name_or_file_says_what_to_change(project):
    with h5py.File(project / "data.h5", "w") as file:
        file["0/claim"] = "a"
    with pytest.raises(PipelineError, match="Did you mean 'claim'"):
        configure(project, texts={"caption": "claims"}).run()
    project.write("data.h5", (project / "data.h5").read_bytes()[:-100])
    with pytest.raises(PipelineError, match="not a whole HDF5 file"):
        project.run()
    with h5py.File(project / "data.h5", "w") as file:
        file["claims"] = ["a", "b"]
    with pytest.raises(PipelineError, match="one group per sample"):
        project.run()


def test_a_dotted_name_reaches_into_a_group_or_a_record(project):
    with h5py.File(project / "data.h5", "w") as file:
        file["0/text/raw"], file["0/text/lang"] = "a cat", "en"
        file["1/text"] = np.array([(b"a dog", b"en")], [("raw", "S5"), ("lang", "S2")])
    found = scan("hdf5", project / "data.h5", texts={"caption": "text.raw"})
    assert found.captions == [("0", ["a cat"]), ("1", ["a dog"])]
    failures = scan("hdf5", project / "data.h5", texts={"caption": "text"}).failures
    assert ["text.raw" in reason for reason in failures.values()] == [True, True]


def test_no_unused_value_fails_a_sample(project):
    with h5py.File(project / "data.h5", "w") as file:
        file["0/text"], file["0/hash"], file["0/wide"] = "a", np.void(b"\xff"), np.longdouble(2)
        file["0"].attrs["by"] = b"Zo\xeb"
    found = scan("hdf5", project / "data.h5", texts={"caption": "text"})
    assert found.samples[0].row == {"text": "a", "hash": None, "wide": 2.0, "by": None}
    assert (found.failures, len(found.warnings)) == ({}, 2)
