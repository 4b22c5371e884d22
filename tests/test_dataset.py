"""`open_dataset`."""

import subprocess
import sys

import numpy as np
import pytest

import embedding_assets
from embedding_assets.execution.engine import Engine
from embedding_assets.execution.events import ignore_event
from tests.kit import reference


@pytest.fixture
def built(photos):
    photos.write("img/0001.jpg", "<html>Not found</html>")
    photos.edit_caption("0002", " ")
    photos.run()
    return photos


def test_the_table_accounts_for_every_row_in_source_order(built, models):
    table = built.data().table()
    assert list(table.columns) == [
        "key",
        "shard",
        "status",
        "reason",
        "caption",
        "caption_similarity",
    ]
    assert list(table["key"]) == [row["id"] for row in built.rows]
    assert list(table["shard"]) == ["00000"] * 3 + ["00001"] * 3 + ["00002"] * 2
    assert list(table["status"]) == ["kept", "failed", "filtered", *["kept"] * 5]
    assert table["reason"][1].startswith("not_an_image: it holds HTML")
    assert table["reason"][2] == "no_text"
    expected = reference.cosine(
        reference.image_vector(models.clip, built / "img/0007.jpg"),
        reference.text_vector(models.clip, "photo number 7"),
    )
    assert table["caption_similarity"][7] == pytest.approx(expected, abs=1e-5)


def test_get_takes_an_arrays_name_in_the_column_and_names_the_items_there_are(built):
    data = built.data()
    np.testing.assert_array_equal(
        data.get("0000", "dino/image:embedding"), data.get("0000", "dino/image")
    )
    with pytest.raises(KeyError, match="no array 'mean'"):
        data.get("0000", "dino/image:mean")
    with pytest.raises(KeyError, match=r"It has the item\(s\) 0"):
        data.get("0000", "clip_text/caption", item=1)


def test_get_serves_a_sample_that_a_score_filtered(photos, models):
    photos.spec["filters"][0]["threshold"] = 1
    assert photos.configure().run()["filtered"] == 8
    expected = reference.image_vector(models.dino, photos / "img/0003.jpg")
    np.testing.assert_allclose(photos.data().get("0003", "dino/image"), expected, atol=1e-4)


def test_get_says_why_there_is_no_array(built):
    data = built.data()
    for key, column, options, message in [
        ("0001", "dino/image", {}, "not_an_image"),
        ("nobody", "dino/image", {}, "no sample with the key 'nobody'"),
        ("0000", "dino/imge", {}, "Did you mean 'dino/image'"),
        ("0000", "dino/image", {"item": 1}, "no item 1"),
        ("0000", "dino/image", {"array": "mean"}, "It has: embedding"),
    ]:
        with pytest.raises(KeyError, match=message):
            data.get(key, column, **options)


def test_an_array_older_than_the_manifest_is_never_served(built):
    from embedding_assets.scan.scan import scan_source

    built.edit_caption("0004", "changed")
    with built.graph() as graph:
        scan_source(graph.pipeline, graph.store)
        list(Engine(graph).update([graph.manifest], ["00001"], ignore_event))
    with pytest.raises(KeyError, match="not up to date"):
        built.data().get("0004", "clip_text/caption")
    assert built.outcomes()["0004"] == ("pending", "")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_gives_each_kept_sample_once(built, workers):
    from torch.utils.data import DataLoader

    data = built.data()
    samples = data.torch(["dino/image", "clip_text/caption"])
    assert samples[0]["key"] == "0000"  # Files are open before the workers fork.
    batches = list(DataLoader(samples, batch_size=2, num_workers=workers))
    assert [key for batch in batches for key in batch["key"]] == [
        f"000{n}" for n in (0, 3, 4, 5, 6, 7)
    ]
    for batch in batches:
        for column in ("dino/image", "clip_text/caption"):
            np.testing.assert_array_equal(
                batch[column], [data.get(key, column) for key in batch["key"]]
            )


def test_reading_imports_neither_dagster_nor_torch(built):
    program = (
        "import sys, embedding_assets\n"
        "data = embedding_assets.open_dataset(sys.argv[1])\n"
        "print(len(data.table()), data.get('0000', 'dino/image').shape, "
        "{'dagster', 'torch'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program, built.file], text=True)
        == "8 (32,) set()\n"
    )


def test_opening_before_a_run_says_to_run(photos):
    with pytest.raises(embedding_assets.EmbeddingAssetsError, match="embedding-assets run"):
        photos.data()
