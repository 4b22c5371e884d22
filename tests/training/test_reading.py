"""`table`, `matrix` and `torch`."""

import pickle
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from embedding_assets import EmbeddingAssetsError
from embedding_assets.api.buckets import BucketSampler
from embedding_assets.core.digests import digest_file
from embedding_assets.store import segments, tables
from embedding_assets.store.locations import local
from embedding_assets.store.segment_reader import Segment
from embedding_assets.store.segments import SegmentFacts
from tests.encoders import tiny
from tests.encoders.plain import assert_close
from tests.kit import reference
from tests.kit.data import csv_text, encoded, picture
from tests.kit.project import Project
from tests.training.conftest import Labelled, with_models

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def built(tmp_path_factory, models):
    """An edit has left the first shard in two segments."""
    project = with_models(
        tmp_path_factory.mktemp("built"),
        models,
        text_embeddings={
            "text": {"model": models.clip},
            "tokens": {"model": models.bert, "output": "tokens"},
        },
    )
    project.run()
    project.rows[1]["text"] = "edited"
    project.save()
    project.run()
    return project


def copy_of(project, root):
    copy = Labelled(root)
    shutil.copytree(project.root, root, dirs_exist_ok=True)
    copy.rows, copy.spec = [dict(row) for row in project.rows], dict(project.spec)
    return copy


def test_the_table_adds_source_columns_of_one_type_each(built):
    table = built.data().table(columns=["label", "weight", "id"])
    assert list(table)[4:] == ["caption", "split", "label", "weight", "id"]
    assert list(table["label"]) == [row["label"] for row in built.rows]
    assert list(table["weight"].fillna(-1)) == [row["weight"] or -1 for row in built.rows]
    with pytest.raises(KeyError, match="Did you mean 'label'"):
        built.data().table(columns=["lable"])


def test_a_matrix_holds_the_kept_samples_of_a_split_or_the_keys_given(built, models):
    data, given = built.data(), ["0021", "0001", "0003", "0021", "0010"]
    in_val = built.keys_in("val")
    for options, expected in [
        ({}, list(built.kept)),
        ({"split": "val"}, in_val),
        ({"keys": np.array(given)}, given),
        ({"keys": list(built.kept)[::-1], "split": "val"}, in_val[::-1]),
    ]:
        keys, images = data.matrix("dino/image", **options)
        same_keys, texts = data.matrix("text/caption:embedding", **options)
        assert keys == same_keys == expected
        for key, image, text in zip(keys, images, texts, strict=True):
            assert_close(image, reference.image_vector(models.dino, built / f"img/{key}.jpg"))
            assert_close(text, reference.text_vector(models.clip, built.captions(key)[0]))
    assert data.matrix("dino/image", keys=[])[1].shape == (0, 32)


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        ("dino/image", {"keys": ["0004"]}, "not_an_image"),
        ("dino/image", {"keys": ["nobody"]}, "no sample with the key 'nobody'"),
        ("dino/image", {"keys": [3]}, "Keys are strings"),
        ("dino/image", {"split": "test"}, "Valid choices: train, val"),
        ("dino/image:mean", {}, "It has: embedding"),
        ("tokens/caption", {}, "differ in shape"),
    ],
)
def test_a_matrix_says_why_there_is_none(built, column, options, message):
    with pytest.raises(EmbeddingAssetsError, match=message):
        built.data().matrix(column, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_gives_labels_texts_images_and_padded_tokens(built, models, workers):
    names = ["tokens/caption", "tokens/caption:input_ids", "caption", "label", "weight", "image"]
    dataset = built.data().torch(names, split="train", transform=lambda image: image.resize((8, 6)))
    keys = []
    for batch in DataLoader(dataset, 4, True, num_workers=workers, collate_fn=dataset.collate):
        keys += batch["key"]
        assert batch["caption"] == [built.captions(key)[0] for key in batch["key"]]
        assert batch["label"].tolist() == [built.kept[key]["label"] for key in batch["key"]]
        assert list(batch["weight"]) == [built.kept[k]["weight"] or None for k in batch["key"]]
        assert {image.size for image in batch["image"]} == {(8, 6)}
        inputs = reference.tokenizer(models.bert)(
            batch["caption"], padding=True, return_tensors="pt"
        )
        for name in ("input_ids", "attention_mask"):
            assert batch[f"tokens/caption:{name}"].tolist() == inputs[name].tolist()
        states = reference.model(models.bert)(**inputs)[0] * inputs["attention_mask"][..., None]
        assert_close(batch["tokens/caption"].numpy(), states.numpy())
    assert sorted(keys) == built.keys_in("train")


def test_an_image_field_gives_its_pixels_also_from_a_pickled_dataset(built):
    dataset = pickle.loads(pickle.dumps(built.data().torch(["image", "dino/image"])))
    pixels = np.asarray(Image.open(built / "img/0002.jpg")).transpose(2, 0, 1)
    np.testing.assert_array_equal(dataset[2]["image"], pixels)
    np.testing.assert_array_equal(dataset[2]["dino/image"], built.data().get("0002", "dino/image"))
    assert len(list(dataset)) == 29
    with pytest.raises(KeyError, match="Did you mean 'dino/image'"):
        built.data().torch(["dino/imge"])


def test_a_random_caption_is_one_that_survived_and_its_arrays_go_with_it(built, models, tmp_path):
    project = copy_of(built, tmp_path)
    project.configure(filters=[{"kind": "text_length", "max": 7}]).run()
    for source, expected in (built, built.captions), (project, None):
        dataset = source.data().torch(["caption", "text/caption"], captions="random")
        torch.manual_seed(0)
        elements = [element for _ in range(12) for element in dataset]
        drawn = {(element["key"], element["caption"]): element for element in elements}
        assert set(drawn) == {
            (key, text)
            for key in built.kept
            for text in built.captions(key)
            if expected or len(text) <= 7
        }
        for (_, text), element in drawn.items():
            assert_close(element["text/caption"].numpy(), reference.text_vector(models.clip, text))
    keys, vectors = project.data().matrix("text/caption")
    assert_close(vectors[keys.index("0003")], reference.text_vector(models.clip, "also 3"))


def test_latents_are_batched_by_bucket(labelled, models):
    pytest.importorskip("diffusers")
    buckets = {"resolution": 48, "min": 16, "max": 96, "step": 8}
    vae = {"kind": "vae", "model": models.made_by(tiny.lumina), "subfolder": "vae"}
    labelled.configure(image_embeddings={"vae": vae | {"buckets": buckets}}).run()
    data = labelled.data()
    dataset = data.torch(["vae/image", "vae/image:bucket"])
    batches = list(DataLoader(dataset, batch_sampler=dataset.buckets(4)))
    assert sorted(key for batch in batches for key in batch["key"]) == list(labelled.kept)
    assert len({batch["vae/image"].shape[1:] for batch in batches}) == 2
    for batch in batches:
        expected = [data.get(key, "vae/image") for key in batch["key"]]
        np.testing.assert_array_equal(batch["vae/image"], expected)


@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_share_the_batches_of_an_epoch_and_each_epoch_differs(drop_last):
    shapes = np.random.default_rng(0).integers(0, 3, (103, 1))
    ranks = [BucketSampler(shapes, 8, True, drop_last, 1, rank, 3) for rank in range(3)]
    epoch = [list(sampler) for sampler in ranks]
    assert {len(batches) for batches in epoch} == {len(ranks[0])}
    batches = [batch for own in epoch for batch in own]
    assert all(len(set(shapes[batch, 0])) == 1 for batch in batches)
    counts = Counter(index for batch in batches for index in batch)
    if drop_last:
        assert {*map(len, batches)} == {8}
        assert set(counts.values()) == {1}
    else:
        assert len(counts) == 103
    assert list(ranks[0]) != epoch[0]
    ranks[0].set_epoch(0)
    assert list(ranks[0]) == epoch[0]


def test_random_access_reads_no_table_again_and_holds_no_file_open(built, monkeypatch):
    data = built.data()
    dataset, files = data.torch(["dino/image", "tokens/caption"]), psutil.Process().num_fds()
    monkeypatch.setattr("embedding_assets.store.reader._MOST_OPEN_SHARDS", 1)
    first = [(data.get(element["key"], "dino/image"), element) for element in dataset]
    monkeypatch.setattr(tables, "open_table", None)
    monkeypatch.setattr(segments.Layout, "of", None)
    for index in np.random.default_rng(0).permutation(len(dataset)):
        vector, element = first[index]
        assert torch.equal(dataset[index]["tokens/caption"], element["tokens/caption"])
        np.testing.assert_array_equal(data.get(element["key"], "dino/image"), vector)
    assert psutil.Process().num_fds() <= files


def test_emptied_shards_filtered_samples_and_late_failures_are_left_out(labelled):
    labelled.write(
        "lengths.py",
        "import numpy as np\n"
        "from embedding_assets.plugins import TextEncoder\n"
        "class Lengths(TextEncoder):\n"
        "    refuses: str = ''\n"
        "    def encode(self, model, texts):\n"
        "        assert self.refuses not in texts\n"
        "        return np.float32([[len(text), 1] for text in texts])\n",
    )
    late = {"kind": "lengths:Lengths", "refuses": "a dog! 11", "only": "kept"}
    labelled.configure(
        text_embeddings={"early": {"kind": "lengths:Lengths"}, "late": late},
        filters=[{"kind": "duplicates"}],
    ).run()
    del labelled.rows[5:10]
    labelled.save()
    labelled.write("img/0021.jpg", (labelled / "img/0022.jpg").read_bytes())
    labelled.run()
    data, expected = labelled.data(), [k for k in labelled.kept if k not in ("0011", "0022")]
    keys, vectors = data.matrix("late/caption")
    assert keys == [element["key"] for element in data.torch(["early/caption"])] == expected
    assert vectors[:, 0].tolist() == [len(labelled.captions(key)[0]) for key in keys]
    assert data.matrix("early/caption", keys=["0022"])[1].tolist() == [[len("a fox!! 22"), 1]]


def test_a_store_with_no_version_reads_the_same(built, tmp_path):
    shutil.rmtree((project := copy_of(built, tmp_path)) / "store/versions")
    for column in ("text/caption", "dino/image"):
        np.testing.assert_equal(project.data().matrix(column), built.data().matrix(column))


def test_arrays_that_are_behind_or_damaged_are_never_served(built, tmp_path):
    project = copy_of(built, tmp_path)
    (receipt,) = project.root.glob("store/embeddings/text/caption/*/00000.parquet")
    (earlier,) = receipt.parent.glob("earlier/00000/*")
    shutil.copy(earlier, receipt)  # As from before the edit.
    with pytest.raises(KeyError, match="not up to date"):
        project.data().matrix("text/caption")

    (segment,) = project.root.glob("store/embeddings/dino/image/*/00002-*.h5")
    vector = project.data().get("0011", "dino/image").tobytes()
    segment.write_bytes(segment.read_bytes().replace(vector, vector[::-1]))
    data = project.data()
    for read in (lambda: data.matrix("dino/image"), lambda: list(data.torch(["dino/image"]))):
        with pytest.raises(EmbeddingAssetsError, match="damaged"):
            read()


def test_rows_that_cross_chunks_come_back_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(segments, "_BUFFER_BYTES", 2500)
    rows, file = np.random.default_rng(0).random((30, 7, 11), np.float32), tmp_path / "segment.h5"
    for extra in ({}, {"other": np.arange(3)}):  # Its chunks lie between the others.
        with segments.SegmentWriter.create(file, {}) as writer:
            for row in rows:
                writer.add({"a": row, **extra})
        size, block = file.stat().st_size, segments.block_of(file)
        assert (block is None) == bool(extra)
        segment = Segment(local(file), SegmentFacts(size, digest_file(file), 30, {}, block))
        np.testing.assert_array_equal(segment.all_rows("a", np.empty(size, np.uint8)), rows)
        for number, row in enumerate(rows):
            expected = segments.checksum({"a": row, **extra})
            np.testing.assert_array_equal(segment.read(number, expected)["a"], row)


def test_the_example_goes_from_labelled_photos_to_a_linear_probe(tmp_path, models):
    texts = [(EXAMPLES / f"linear_probe.{end}").read_text() for end in ("yaml", "py")]
    assert sum(len(text.splitlines()) for text in texts) < 40
    project, rows = Project(tmp_path), []
    for number, colour in enumerate(sorted(["red", "green", "blue"] * 20)):
        photo = Image.blend(picture(number), Image.new("RGB", (48, 40), colour), 0.7)
        project.write(f"{colour}/{number}.jpg", encoded(photo))
        rows.append({"file": f"{colour}/{number}.jpg", "label": colour})
    project.write("photos.csv", csv_text(rows))
    project.write("linear_probe.yaml", texts[0].replace("facebook/dinov2-small", models.dino))
    assert project.cli("run", "linear_probe.yaml").status == 0
    program = [sys.executable, EXAMPLES / "linear_probe.py"]
    shown = subprocess.check_output(program, cwd=tmp_path, text=True)
    assert shown.startswith("Accuracy on ")
    assert float(shown.split()[-1].rstrip("%")) > 90
