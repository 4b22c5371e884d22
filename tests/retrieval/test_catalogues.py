"""Keys of several columns, text templates, and fields that a sample may lack."""

import pytest

from tests.kit.data import csv_text, jpeg, read_tars
from tests.retrieval.kit import parquet_rows

ROWS = [
    {"product": "a/1", "n": "2", "title": "Boot", "description": "Warm.", "photo": "0.jpg"},
    {"product": "a", "n": "1/2", "title": "Hat", "description": "", "photo": ""},
    {"product": "b", "n": "007", "title": "Cap", "description": " ", "photo": "0.jpg"},
    {"product": "c", "n": "", "title": "Lost", "description": "No key.", "photo": "0.jpg"},
    {"product": "d", "n": "1", "title": "", "description": "", "photo": "0.jpg"},
    {"product": "e", "n": "1", "title": "Gone", "description": "", "photo": "gone.jpg"},
]
BOOT, HAT, CAP = "a%2F1/2", "a/1%2F2", "b/007"


@pytest.fixture
def shop(project, models):
    project.write("rows.csv", csv_text(ROWS))
    project.write("0.jpg", jpeg(0))
    return project.configure(
        source={
            "kind": "table",
            "path": "rows.csv",
            "key": ["product", "n"],
            "images": {"image": "{photo}"},
            "texts": {"text": "{title}. {description}", "description": "description"},
            "optional": ["description", "image"],
        },
        shard_size=1,
        text_embeddings={"t": {"model": models.clip}},
        image_embeddings={"i": {"model": models.clip}},
        filters=[{"kind": "image_size", "min_side": 2}],
        exports={
            "parquet": {"kind": "parquet", "path": "parquet"},
            "hub": {"kind": "huggingface", "path": "hub"},
            "tars": {"kind": "webdataset", "path": "tars", "arrays": {"d.npy": "t/description"}},
        },
    )


def test_a_sample_that_lacks_an_optional_field_is_kept_with_a_null_vector(shop):
    shop.run()
    assert {key: reason.split(":")[0] for key, (_, reason) in shop.outcomes().items()} == {
        **dict.fromkeys([BOOT, HAT, CAP], ""),
        "rows.csv line 5": "blank_key",
        "d/1": "no_text",
        "e/1": "image_missing",
    }
    data = shop.data()
    warm = data.get(BOOT, "t/description").tolist()
    for folder in ("parquet", "hub"):
        rows = parquet_rows(shop / folder)
        assert [row["text"] for row in rows] == ["Boot. Warm.", "Hat.", "Cap."]
        assert [row["t_description"] for row in rows] == [warm, None, None]
        assert [row["i_image"] is None for row in rows] == [False, True, False]
    assert [row["image"] is None for row in rows] == [False, True, False]
    members = [{"jpg", "d.npy"} & {*sample} for sample in read_tars(shop / "tars").values()]
    assert members == [{"jpg", "d.npy"}, set(), {"jpg"}]

    assert data.matrix("i/image")[0] == [BOOT, CAP]
    assert data.batches(["t/description"]).read_all()["t/description"].to_pylist() == [
        warm,
        None,
        None,
    ]
    train = data.torch(["t/description", "image"])
    assert [[e[name] is None for e in train] for name in ("t/description", "image")] == [
        [False, True, True],
        [False, True, False],
    ]
    assert sorted(n for batch in train.buckets(2) for n in batch) == [0, 1, 2]
    assert data.search("warm", column="t/description")["key"].tolist() == [BOOT]
    assert shop.cli("report").status == shop.cli("export", "--to", "again").status == 0
    assert parquet_rows(shop / "again/parquet") == parquet_rows(shop / "parquet")

    shop.spec["source"]["optional"] = ["image"]
    shop.configure().run()
    assert shop.outcomes()[HAT] == ("filtered", "no_text")


def test_what_needs_every_vector_refuses_an_optional_field(shop):
    call = shop.configure(filters=[{"kind": "duplicates", "column": "t/description"}]).cli("plan")
    assert "Remove that field from `source.optional`" in call.err
    shop.spec["source"]["texts"]["text"] = "{titel}"
    assert "Did you mean 'title'" in shop.configure(filters=[]).cli("plan").err
