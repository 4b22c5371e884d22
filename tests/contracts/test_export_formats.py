"""What is particular to one kind of export, where no recipe shows it."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedding_assets.core.errors import PipelineError
from tests.encoders.plain import assert_close
from tests.kit import reference
from tests.kit.data import jpeg, read_tars


def export(project, **options):
    return project.configure(exports={"export": options})


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_parquet_has_key_texts_scores_and_fixed_size_vectors(photos, models, dtype):
    photos.spec["source"]["texts"] = {"caption": ["caption", "file"]}
    photos.spec["image_embeddings"] = {"clip_image": {"model": models.clip, "dtype": dtype}}
    export(photos, kind="parquet", path="out", arrays={"vector": "clip_image/image"}).run()

    table = pq.read_table(photos / "out")
    assert table.schema == pa.schema(
        {
            "key": pa.string(),
            "caption": pa.string(),
            "caption_all": pa.list_(pa.string()),
            "caption_similarity": pa.float64(),
            "vector": pa.list_(pa.from_numpy_dtype(dtype), 16),
        }
    )
    for row, source in zip(table.to_pylist(), photos.rows, strict=True):
        texts = [source["caption"], source["file"]]
        assert [row["key"], row["caption"], row["caption_all"]] == [source["id"], texts[0], texts]
        vector = reference.image_vector(models.clip, photos / f"img/{source['file']}")
        assert_close(np.float32(row["vector"]), vector, 1e-3)
        best = max(reference.cosine(vector, reference.text_vector(models.clip, t)) for t in texts)
        assert row["caption_similarity"] == pytest.approx(best, abs=1e-3)


def test_an_exported_text_array_is_that_of_the_caption_that_survived(photos, models):
    image = reference.image_vector(models.clip, photos / "img/0000.jpg")
    vectors = {text: reference.text_vector(models.clip, text) for text in ("a cat", "0000.jpg")}
    worse, better = sorted(vectors, key=lambda text: reference.cosine(image, vectors[text]))
    photos.rows[:] = [photos.rows[0] | {"first": worse, "second": better}]
    photos.save()
    photos.spec["source"]["texts"] = {"caption": ["first", "second"]}
    threshold = np.mean([reference.cosine(image, vector) for vector in vectors.values()])
    photos.spec["filters"][0]["threshold"] = float(threshold)
    arrays = {"arrays": {"v.npy": "clip_text/caption"}}
    exports = {
        "tars": {"kind": "webdataset", "path": "tars", **arrays},
        "table": {"kind": "parquet", "path": "table", **arrays},
        "files": {"kind": "sample_h5", "path": "files/{key}.h5", **arrays},
    }
    photos.configure(exports=exports).run()

    sample = read_tars(photos / "tars")["0000"]
    (row,) = pq.read_table(photos / "table").to_pylist()
    with h5py.File(photos / "files/0000.h5") as file:
        assert set(file) == {"v.npy_0", "text"}
        assert sample["txt"].decode() == row["caption"] == file["text"].asstr()[0] == better
        for vector in (sample["v.npy"], np.float32(row["v.npy"]), file["v.npy_0"][0]):
            assert_close(vector, vectors[better])


def test_tars_name_later_fields_and_escape_keys_reversibly(photos):
    photos.rows[0]["id"], photos.rows[1]["id"] = "a.b/c", "a%2Eb/c"
    photos.save()
    photos.spec["source"]["images"]["other"] = "img/{file}"
    photos.spec["source"]["texts"]["name"] = "file"
    photos.configure(text_embeddings={}, image_embeddings={}, filters=[])
    export(photos, kind="webdataset", path="out").run()

    exported = read_tars(photos / "out")
    assert [exported[row["id"]]["__key__"] for row in photos.rows[:2]] == [
        "a%2Eb%2Fc",
        "a%252Eb%2Fc",
    ]
    members = {name: exported["0002"][name] for name in ("jpg", "other.jpg", "txt", "name.txt")}
    assert list(members.values()) == [jpeg(2), jpeg(2), b"photo number 2", b"0002.jpg"]


def test_embeddings_h5_follows_the_order_of_the_source(photos):
    photos.configure(text_embeddings={}, image_embeddings={}, filters=[])
    export(photos, kind="embeddings_h5", path="all.h5", columns={"id": "int32"}).run()
    photos.rows.reverse()
    photos.save()
    photos.run()
    with h5py.File(photos / "all.h5") as file:
        assert [file[f"{number}/id"][()] for number in range(8)] == list(range(8))[::-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"kind": "embeddings_h5", "columns": {"caption": "int64"}},
            "'0000' has 'photo number 0'.*source.values",
        ),
        (
            {"kind": "embeddings_h5", "columns": {"id": "int64"}, "arrays": {"id": "dino/image"}},
            "columns.id: `arrays` has this name",
        ),
        ({"kind": "parquet", "arrays": {"caption": "dino/image"}}, "already has a column"),
        ({"kind": "webdataset", "arrays": {"Dino": "dino/image"}}, "end in .npy"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(photos, options, message):
    with pytest.raises(PipelineError, match=message):
        export(photos, path="out/file", **options).run()
    assert not [path for path in (photos / "out").rglob("*") if path.is_file()]
