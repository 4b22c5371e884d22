"""COCO's captions, Karpathy's splits, kohya's metadata, and what img2dataset leaves."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedding_assets.core.errors import PipelineError
from tests.inputs.scanning import scan_table
from tests.kit.data import encoded, jpeg, picture, read_tars, tar_bytes
from tests.published.web import TARS, init_and_run


def coco(ids, host="http://images.invalid", indent=None):
    names = {n: f"{n:012d}.jpg" for n in ids}
    images = [
        {"id": n, "file_name": name, "coco_url": f"{host}/{name}", "width": 48, "height": 40}
        for n, name in names.items()
    ]
    captions = [(n, f"{word} photo of {n}. \n") for word in ("A", "Another") for n in ids]
    annotations = [{"image_id": n, "id": k, "caption": c} for k, (n, c) in enumerate(captions)]
    document = {"info": {}, "licenses": [{"id": 1}], "images": images, "annotations": annotations}
    return json.dumps(document, indent=indent)


def pairs(samples):
    return {key: (s.get("jpg") or s["png"], s["txt"].decode()) for key, s in samples.items()}


def coco_pairs(*ids):
    return {str(n): (jpeg(n), f"A photo of {n}.\nAnother photo of {n}.") for n in ids}


@pytest.mark.parametrize("images", ["", "images/"])
def test_coco_gives_a_sample_for_each_image_from_its_folder_or_one_file(project, images):
    for part, ids in {"train2017": [1, 2], "val2017": [3]}.items():
        project.write(
            f"coco/annotations/captions_{part}.json", coco(ids, indent=len(ids) - 1 or None)
        )
        project.write(f"coco/annotations/instances_{part}.json", "{}")
        for n in ids:
            project.write(f"coco/{images}{part}/{n:012d}.jpg", jpeg(n))
    project.write("coco/annotations/captions_train2014.json", coco([4]))
    samples = init_and_run(project, "coco")
    assert pairs(samples) == coco_pairs(1, 2, 3)
    assert [s["json"]["split"] for s in samples.values()] == ["train", "train", "val"]
    one = "coco/annotations/captions_val2017.json"
    assert "form: COCO captions" in project.cli("init", one, "--force").out
    assert pairs(init_and_run(project, one)) == coco_pairs(3)
    assert "source: folder" in project.cli("init", "coco", "--recipe", "lumina", "--force").out


def test_coco_with_no_images_at_hand_offers_to_download_them(project, web):
    project.write("a/b/mine.json", coco([1], web.address))
    web.serve(f"/{1:012d}.jpg", jpeg(1))
    assert "`--images DIR`, or download them with `--image coco_url`" in (
        project.cli("init", "a/b/mine.json").err
    )
    assert pairs(init_and_run(project, "a/b/mine.json", "--image", "coco_url")) == coco_pairs(1)


def test_every_image_and_caption_of_coco_is_accounted_for(tmp_path):
    document = json.loads(coco([1, 2]))
    document["images"][1]["id"], document["annotations"][0]["image_id"] = 3, 1.0
    options = {"texts": {"caption": "captions"}, "images": {"image": "{file_name}"}}
    found = scan_table(tmp_path, json.dumps(document), "c.json", **options)
    assert [(key, len(texts)) for key, texts in found.captions] == [("1", 2), ("3", 0), ("2", 2)]
    document["annotations"] = [{"image_id": 1, "bbox": [0, 0, 1, 1]}]
    with pytest.raises(PipelineError, match="COCO file with no captions"):
        scan_table(tmp_path, json.dumps(document), "c.json", **options)


@pytest.mark.parametrize("folder", ["val2014", None], ids=["coco", "flickr"])
def test_karpathy_s_splits(project, folder):
    images = [
        {
            **({"filepath": folder} if folder else {}),
            "filename": f"{n}.jpg",
            "imgid": n,
            "split": split,
            "sentences": [
                {"tokens": ["a", word], "raw": f"A {word} {n}."} for word in ("cat", "pet")
            ],
        }
        for n, split in enumerate(["restval", "test"])
    ]
    project.write("data/dataset_x.json", json.dumps({"images": images, "dataset": "x"}))
    for n in range(2):
        project.write(f"data/{folder or 'flickr30k-images'}/{n}.jpg", jpeg(n))
    samples = init_and_run(project, "data/dataset_x.json")
    assert pairs(samples) == {f"{n}.jpg": (jpeg(n), f"A cat {n}.\nA pet {n}.") for n in range(2)}
    assert [s["json"]["split"] for s in samples.values()] == ["restval", "test"]


@pytest.mark.parametrize("form", ["{stem}", "{root}/train/{name}", "C:\\old\\train\\{name}"])
def test_kohya_s_metadata_by_stem_or_by_path(project, form):
    files = {"a.jpg": jpeg(0), "b.v2.png": encoded(picture(1), "PNG")}
    keys = [form.format(stem=name[:-4], name=name, root=project.root) for name in files]
    for name, data in files.items():
        project.write(f"train/{name}", data)
        project.write(f"train/{name[:-4]}.npz", b"")
    entries = [{"caption": "a cat", "tags": "cat, solo"}, {"caption": "a dog", "tags": "dog"}]
    project.write("meta_clean.json", json.dumps(dict(zip(keys, entries, strict=True)), indent=2))
    expected = zip(files.values(), ["a cat\ncat, solo", "a dog\ndog"], strict=True)
    assert pairs(init_and_run(project, "meta_clean.json")) == dict(zip(keys, expected, strict=True))


def img2dataset_rows():
    outcomes = [
        ("success", None),
        ("failed_to_download", "HTTP Error 404: Not Found"),
        ("failed_to_resize", "Image decoding error"),
    ]
    return [
        {"caption": f"photo {n}", "url": f"http://a.invalid/{n}", "key": f"{n:09d}"}
        | {"status": status, "error_message": error}
        for n, (status, error) in enumerate(outcomes)
    ]


@pytest.mark.parametrize("output", ["webdataset", "files", "parquet"])
def test_the_failed_rows_of_img2dataset_count_as_failed_with_their_errors(project, output):
    rows = img2dataset_rows()
    files = {"jpg": jpeg(0), "txt": "photo 0", "json": json.dumps(rows[0])}
    files = {f"000000000.{extension}": data for extension, data in files.items()}
    if output == "webdataset":
        project.write("out/00000.tar", tar_bytes(files))
    for name, data in files.items() if output == "files" else ():
        project.write(f"out/00000/{name}", data)
    if output == "parquet":
        rows = [row | {"jpg": None if n else jpeg(0)} for n, row in enumerate(rows)]
    project.write("out/00000_stats.json", '{"count": 3, "status_dict": {"success": 1}}')
    pq.write_table(pa.Table.from_pylist(rows), project / "out/00000.parquet")
    assert list(pairs(init_and_run(project, "out")).values()) == [(jpeg(0), "photo 0")]
    assert list(project.outcomes().values())[1 if output != "files" else 0 :][:2] == [
        ("failed", "download_failed: HTTP Error 404: Not Found"),
        ("failed", "download_failed: Image decoding error"),
    ]
    pq.write_table(pa.Table.from_pylist(rows[:2]), project / "out/00000.parquet")
    assert project.run()["failed"] == 1


def test_another_table_beside_a_tar_is_left_alone_and_an_unfinished_one_is_named(project):
    project.write("out/0.tar", tar_bytes({"a.jpg": jpeg(0)}))
    pq.write_table(pa.table({"status": ["failed_x"]}), project / "out/0.parquet")
    source = {"kind": "webdataset", "path": "out"}
    assert project.configure(source=source, exports=TARS).run()["samples"] == 1
    project.write("out/0.parquet", b"PAR1")
    assert "0.parquet is cut short" in project.run()["warnings"][0]
    assert project.configure(source=source | {"ignore": "*.parquet"}).run()["warnings"] == []
    assert list(read_tars(project / "shards")) == ["a"]
