"""Published layouts give the rows, splits and types that their own libraries give."""

import base64
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import xxhash
import yaml

from embedding_assets.sources.made_up_keys import MadeUpKeys
from tests.encoders.plain import assert_close
from tests.kit import reference
from tests.kit.data import csv_text, encoded, jpeg, picture, read_tars
from tests.kit.project import Project, computed
from tests.safe.kit import HUB, TABLE, TARS, drafted, lines, load_dataset

datasets = pytest.importorskip("datasets")
PLACES = [
    "{split}/images-00000-of-00001",
    "{split}/coco_val2014",
    "{split}/en/0",
    "data/{split}-00000-of-00001",
    "data/{split}-00000-of-00002-9f3a",
    "my_{split}_set/part-0",
    "{split}",
    "2017.{split}.part",
]


def ours(project, *columns):
    project.run()
    table = project.data().table(columns=list(columns))
    assert set(table["status"]) == {"kept"}
    return table.assign(caption=table["caption"].map(lambda c: c if isinstance(c, str) else c[0]))


@pytest.mark.parametrize("seed", range(12))
def test_files_get_the_splits_that_datasets_gives_them(project, seed):
    chance, place = random.Random(seed), PLACES[seed % len(PLACES)]
    words = [
        chance.choice(own) for own in (["train", "training"], ["val", "dev"], ["test", "eval"])
    ]
    for word in chance.sample(words, chance.randint(2, 3)):
        path = project.write(f"d/{place.format(split=word)}.parquet", b"")
        pq.write_table(pa.table({"text": [f"a {word} text {n}" for n in range(2)]}), path)
    theirs = load_dataset(project, project / "d")
    table = ours(drafted(project, "d"))
    assert dict(zip(table["caption"], table["split"], strict=True)) == {
        text: split for split, rows in theirs.items() for text in rows["text"]
    }


def test_a_card_names_the_files_of_each_split(project):
    files = [{"split": "easy", "path": "x/a*.csv"}, {"split": "hard", "path": ["x/train.csv"]}]
    card = yaml.safe_dump({"configs": [{"config_name": "default", "data_files": files}]})
    project.write("d/README.md", f"---\n{card}---\n# A dataset\n")
    for name in ("a1", "a2", "train"):
        project.write(f"d/x/{name}.csv", f"text\nthe text of {name}\n")
    theirs = load_dataset(project, project / "d")
    for source in ("d", "d/x"):
        table = ours(drafted(project, source, store=f"store/{len(source)}"))
        assert table.groupby("split")["caption"].agg(list).to_dict() == {
            s: list(r["text"]) for s, r in theirs.items()
        }


def test_init_leaves_out_the_tables_that_datasets_puts_in_no_split(project):
    for name in ("train", "test"):
        project.write(f"d/{name}.csv", f"text\nthe text of {name}\n")
    project.write("d/all [classes].json", '[\n"cat",\n"dog"\n]')
    table = ours(drafted(project, "d"))
    assert dict(zip(table["split"], table["caption"], strict=True)) == {
        split: rows["text"][0] for split, rows in load_dataset(project, project / "d").items()
    }


def test_partition_folders_give_the_columns_that_pyarrow_gives(project):
    rows = pa.table(
        {
            "id": list("abc"),
            "t": list("xyz"),
            "year": [2023, 2024, 2024],
            "lang": ["a b", None, "fr"],
        }
    )
    pq.write_to_dataset(rows, project / "d", ["year", "lang"])
    project.write("d/_SUCCESS", "")
    theirs = pyarrow.dataset.dataset(project / "d", partitioning="hive").to_table().to_pylist()
    project.configure(source=TABLE | {"path": "d"}, exports=TARS).run()
    found = read_tars(project / "tars")
    assert [found[row["id"]]["json"] for row in theirs] == [
        r | {"source_key": r["id"]} for r in theirs
    ]


@pytest.mark.parametrize("with_init", [False, True])
def test_an_image_folder_keeps_its_splits_and_class_labels(project, with_init):
    for n, folder in enumerate(["train/cat", "train/dog", "train/dog", "test/cat"]):
        project.write(f"in/{folder}/{n}.jpg", jpeg(n))
    project.configure(source={"kind": "folder", "path": "in"}, exports=HUB)
    (drafted(project, "in", exports=HUB) if with_init else project).run()
    theirs = load_dataset(project, "imagefolder", data_dir=project / "in")
    exported = load_dataset(project, project / "hub")
    for split in ("train", "test"):
        assert list(exported[split]["label"]) == list(theirs[split]["label"])
        assert exported[split].features["label"] == theirs[split].features["label"]


def hub_dataset():
    objects = {
        "bbox": datasets.List(datasets.List(datasets.Value("float32"))),
        "name": datasets.Value("string"),
    }
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "objects": objects,
    }
    rows = [
        {"image": {"bytes": jpeg(n)}, "label": n % 2, "objects": {"bbox": [[0.1, n]], "name": "x"}}
        for n in range(4)
    ]
    return datasets.Dataset.from_list(rows, datasets.Features(features))


def test_class_labels_and_structs_come_out_as_the_features_that_went_in(project):
    (project / "in/data").mkdir(parents=True)
    (theirs := hub_dataset()).to_parquet(project / "in/data/train-00000-of-00001.parquet")
    drafted(project, "in", exports={"hub": HUB["hub"] | {"columns": ["objects"]}}).run()
    exported = load_dataset(project, project / "hub")["train"]
    for name in ("label", "objects"):
        assert exported.features[name] == theirs.features[name]
        assert sorted(map(str, exported[name])) == sorted(map(str, theirs[name]))


def test_a_folder_that_save_to_disk_wrote_is_read(project):
    parts = {"train": hub_dataset().select([0, 1, 2]), "extra": hub_dataset().select([3])}
    datasets.DatasetDict(parts).save_to_disk(project / "in")
    drafted(project, "in", exports=TARS).run()
    found = {
        s["jpg"]: (s["json"]["split"], s["json"]["label"])
        for s in read_tars(project / "tars").values()
    }
    assert found == {jpeg(n): ("extra" if n == 3 else "train", n % 2) for n in range(4)}


def keyless(project, numbers):
    pq.write_table(pa.table({"image": [jpeg(n) for n in numbers]}), project / "t.parquet")
    source = {"kind": "table", "path": "t.parquet", "images": {"image": "{image}"}}
    project.configure(source=source, exports=TARS).run()
    return {key: sample["jpg"] for key, sample in read_tars(project / "tars").items()}


def test_a_made_up_key_follows_its_image_and_an_older_store_keeps_its_own(project, monkeypatch):
    before = keyless(project, [0, 1, 2, 2])
    assert keyless(project, [1, 2, 2]).items() < before.items()

    def by_position(_, found):
        found.sample.key = f"t/{int(found.origin.split()[-1]) - 1:07d}"
        return found

    old = Project(project / "old")
    with monkeypatch.context() as patch:
        patch.setattr(MadeUpKeys, "give", by_position)
        assert keyless(old, [0, 1, 2]) == {f"t/000000{n}": jpeg(n) for n in range(3)}
    new = xxhash.xxh3_128_hexdigest(jpeg(5))
    assert keyless(old, [5, 2, 1]) == {"t/0000001": jpeg(1), "t/0000002": jpeg(2), new: jpeg(5)}


def coco(project, path, folder, images):
    for _, name, _ in images:
        project.write(f"{folder}/{name}", jpeg(ord(name[0])))
    document = {
        "images": [
            {"id": i, "file_name": name, "width": 48, "height": 40} for i, name, _ in images
        ],
        "annotations": [
            {"id": n, "image_id": i, "caption": c} for n, (i, _, c) in enumerate(images)
        ],
    }
    return project.write(path, json.dumps(document))


@pytest.mark.parametrize("source", [{}, {"key": "id", "on_duplicate": "merge"}])
def test_coco_ids_that_start_again_give_each_image_the_captions_of_pycocotools(project, source):
    library, theirs = pytest.importorskip("pycocotools.coco"), {}
    parts = {
        "train2017": [(1, "cat.jpg", "a cat"), (2, "dog.jpg", "a dog")],
        "val2017": [(1, "bus.jpg", "a bus")],
    }
    for part, images in parts.items():
        index = library.COCO(
            coco(project, f"in/annotations/captions_{part}.json", f"in/{part}", images)
        )
        theirs |= {
            i["file_name"]: index.imgToAnns[i["id"]][0]["caption"] for i in index.imgs.values()
        }
    drafted(project, "in", exports=TARS).configure(source=project.spec["source"] | source).run()
    found = read_tars(project / "tars").values()
    assert {s["json"]["file_name"]: s["txt"].decode() for s in found} == theirs


def test_coco_images_that_share_an_id_fail_with_the_cause(project):
    coco(
        project,
        "in/captions.json",
        "in",
        [(1, "a.jpg", "a cat"), (1, "c.jpg", "a bus"), (2, "b.jpg", "a dog")],
    )
    result = drafted(project, "in/captions.json").run()
    assert (result["kept"], result["reasons"]) == (1, {"bad_row": 2})
    assert "another image has the same id" in project.outcomes()["1"][1]


LISTS = [[0], [1, 2, 3], [4, 5]]


def write_lists(project, form):
    rows = [{"text": f"a photo of {n[0]}", "images": [f"img/{i}.jpg" for i in n]} for n in LISTS]
    for n in range(6):
        project.write(f"img/{n}.jpg", jpeg(n))
    if form == "parquet":
        cells = [[{"bytes": jpeg(n), "path": None} for n in numbers] for numbers in LISTS]
        pq.write_table(
            pa.table({"text": [r["text"] for r in rows], "images": cells}), project / "t.parquet"
        )
    else:
        project.write(f"t.{form}", lines(rows) if form == "jsonl" else csv_text(rows))
    return f"t.{form}"


@pytest.mark.parametrize(("form", "cached"), [("jsonl", True), ("csv", False), ("parquet", False)])
def test_each_image_of_a_list_is_an_item_of_the_field(project, models, form, cached):
    tars = {"tars": TARS["tars"] | {"arrays": {"v.npy": "dino/image"}}}
    encoders = {
        "image_embeddings": {"dino": {"model": models.dino}},
        "preprocess": {"cache_pixels": cached},
    }
    gate = [{"kind": "image_size", "min_side": 8}]
    drafted(project, write_lists(project, form), exports=tars | HUB, filters=gate, **encoders)
    assert computed(project.plan()) == computed(project.run()) == {"dino/image": 3}

    samples = {s["txt"].decode(): s for s in read_tars(project / "tars").values()}
    rows = {row["caption"]: row for row in load_dataset(project, project / "hub")["train"]}
    for numbers in LISTS:
        sample, row = samples[text := f"a photo of {numbers[0]}"], rows[text]
        assert len(row["image_all"]) == len(numbers)
        for item, n in enumerate(numbers):
            vector = reference.image_vector(models.dino, project / f"img/{n}.jpg")
            assert_close(project.data().get(row["key"], "dino/image", item=item), vector)
            assert_close(sample[f"v.{item}.npy" if item else "v.npy"], vector)
            assert_close(np.float32(row["dino_image_all"][item]), vector)
            assert sample[f"image.{item}.jpg" if item else "jpg"] == jpeg(n)
    assert project.cli("report", "pipeline.yaml").status == 0
    if form != "parquet":
        project.write("img/2.jpg", b"no image")
        assert project.run()["reasons"] == {"not_an_image": 1}


@pytest.mark.parametrize(
    ("folder", "first"), [("in", "file_name"), ("in/train", "input_file_name")]
)
def test_metadata_with_two_images_a_row_gives_the_rows_of_datasets(project, folder, first):
    for n in range(4):
        project.write(f"{folder}/{n}.jpg", jpeg(n))
    rows = [
        {first: f"{n}.jpg", "output_file_name": f"{n + 2}.jpg", "text": f"edit {n}"} for n in (0, 1)
    ]
    project.write(f"{folder}/metadata.jsonl", lines(rows))
    theirs = load_dataset(project, "imagefolder", data_dir=project / "in")["train"]
    drafted(project, "in", exports=TARS).run()
    found = {
        s["txt"].decode(): (s["jpg"], s["output.jpg"]) for s in read_tars(project / "tars").values()
    }
    assert found == {text: (jpeg(n), jpeg(n + 2)) for n, text in enumerate(theirs["text"])}


@pytest.mark.parametrize("start", ["", "data:image/jpeg;base64,"])
def test_images_in_base64_are_read_and_left_out_of_the_row(project, start):
    rows = [
        {"image": start + base64.b64encode(jpeg(n)).decode(), "caption": f"photo {n}"}
        for n in (0, 1)
    ]
    project.write("t.tsv", csv_text(rows, delimiter="\t"))
    drafted(project, "t.tsv", exports=TARS).run()
    found = {s["txt"]: (s["jpg"], s["json"]["image"]) for s in read_tars(project / "tars").values()}
    assert found == {b"photo 0": (jpeg(0), None), b"photo 1": (jpeg(1), None)}


@pytest.mark.parametrize(
    ("column", "turns"),
    [
        (
            "messages",
            [
                {"role": "user", "content": "What is this here?"},
                {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]},
            ],
        ),
        (
            "conversations",
            [
                {"from": "human", "value": "<image> What is this?"},
                {"from": "gpt", "value": "A cat."},
            ],
        ),
    ],
)
def test_a_chat_record_gives_the_assistants_turns(project, column, turns):
    project.write("t.jsonl", lines([{"id": "a", column: turns}]))
    assert list(ours(drafted(project, "t.jsonl"))["caption"]) == ["A cat."]


def test_datasets_and_webdataset_find_every_image_of_mixed_formats(project):
    images = {
        f"{n}.{'png' if n > 5 else 'jpg'}": encoded(picture(n), "PNG" if n > 5 else "JPEG")
        for n in range(8)
    }
    for name, data in images.items():
        project.write(f"in/{name}", data)
    project.configure(source={"kind": "folder", "path": "in"}, exports=TARS).run()
    assert {key: sample["jpg"] for key, sample in read_tars(project / "tars").items()} == images
    rows = load_dataset(project, "webdataset", data_files=str(project / "tars/*.tar"))["train"]
    assert [row["jpg"].size for row in rows] == [(48, 40)] * 8
