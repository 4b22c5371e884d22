"""factify: token states of two texts and two images, in one file of numbered groups."""

import io

import h5py
import numpy as np
import pytest
from PIL import Image

from tests.encoders import tiny
from tests.encoders.plain import assert_close, normalised, on_pixels
from tests.kit import reference
from tests.kit.data import csv_text, encoded, jpeg, picture
from tests.kit.models import WIDTH
from tests.kit.project import computed
from tests.recipes.start import run, start

ROWS = [
    # id, claim, evidence, category, labels
    ("9", "the claim", "the evidence, café", "Support_Multimodal", [0, 0, 0, 0]),
    ("10", "a claim with no image", "lost", "Refute", None),
    ("2", "no evidence", "", "Support_Text", [0, 1, 1, 1]),
    ("007", "long", "far more than 512 tokens. " * 60, "Insufficient_Multimodal", [1, 1, 1, 0]),
    ("5", "NA", "two\nlines", "Refute", [2, 2, 2, 2]),
    ("1", "the claim", "other evidence", "Insufficient_Text", [1, 1, 1, 1]),
]
SIZES = [(259, 256), (120, 173), (300, 200), (256, 261)]


@pytest.fixture
def folders(models):
    return {"text": models.made_by(tiny.deberta), "image": models.made_by(tiny.swin)}


def tensor(file):
    image = Image.open(file).convert("RGB")
    width, height = (int(256 * side / min(image.size)) for side in image.size)
    left, top = round((width - 256) / 2), round((height - 256) / 2)
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    return normalised(image.crop((left, top, left + 256, top + 256)), 0.5, (0.229, 0.224, 0.225))


def check(path, folders, samples):
    """`samples` holds each one's two texts, two tensors and labels, in order."""
    with h5py.File(path) as file:
        assert set(file) == {str(number) for number in range(len(samples))}
        for number, (texts, tensors, labels) in enumerate(samples):
            inputs = reference.tokenizer(folders["text"])(
                texts, padding="max_length", truncation=True, max_length=512, return_tensors="pt"
            )
            text = reference.model(folders["text"])(**inputs).last_hidden_state.numpy()
            image = on_pixels(folders["image"], tensors).last_hidden_state.numpy()
            assert (text.shape, image.shape) == ((2, 512, WIDTH), (2, 64, WIDTH))
            expected = {
                "claim_text_embeds": text[0],
                "doc_text_embeds": text[1],
                "claim_image_embeds": image[0],
                "doc_image_embeds": image[1],
                "labels": np.array(labels, np.int64),
            }
            assert set(file[str(number)]) == set(expected)
            for name, array in expected.items():
                assert_close(file[str(number)][name][()], array)


def test_a_table_and_its_images_become_numbered_groups_in_source_order(project, folders):
    names = ("id", "claim", "evidence", "category")
    project.write("train.csv", csv_text([dict(zip(names, row, strict=False)) for row in ROWS]))
    rotated = Image.Exif()
    rotated[0x0112] = 6
    for number, (key, *_) in enumerate(ROWS):
        project.write(f"pictures/{key}_claim.jpg", jpeg(number, SIZES[number % 4]))
        project.write(f"pictures/{key}_evidence.jpg", jpeg(10 + number, SIZES[number % 3]))
    project.write("pictures/2_claim.jpg", encoded(picture(30, (90, 60)), exif=rotated))
    clear = picture(31, (70, 90))
    clear.putalpha(40)
    project.write("pictures/5_claim.jpg", encoded(clear, "PNG"))
    (project / "pictures/10_evidence.jpg").unlink()
    start(project, "factify", "train.csv", "--images", "pictures", **folders)

    result = run(project.configure(shard_size=4))

    assert (result["kept"], result["failed"], result["shards"]) == (5, 1, 2)
    samples = [
        (texts, [tensor(project / f"pictures/{key}_{n}.jpg") for n in names[1:3]], labels)
        for key, *texts, _, labels in ROWS
        if labels
    ]
    check(project / "train_embeddings.h5", folders, samples)


@pytest.mark.parametrize("stored", ["tensors", "encoded"])
def test_an_hdf5_source_gives_the_same_layout(project, folders, stored):
    count = 11 if stored == "tensors" else 2  # Group 10 must come after group 2.
    samples = []
    with h5py.File(project / "train.h5", "w") as file:
        for number in range(count):
            group = file.create_group(str(number))
            texts = group["claim"], group["document"] = [f"claim {number % 3}", "café"]
            group["labels"] = labels = [number, 1, 2, 0]
            images = [jpeg(number % 3, (64, 48)), jpeg(5)]
            tensors = [tensor(io.BytesIO(data)) for data in images]
            group["claim_image"], group["document_image"] = (
                tensors if stored == "tensors" else [np.frombuffer(d, np.uint8) for d in images]
            )
            samples.append((texts, tensors, labels))

    start(project, "factify", "train.h5", **folders).run()

    check(project / "train_embeddings.h5", folders, samples)
    with h5py.File(project / "train.h5", "r+") as file:
        file["1/labels"][0] = 77
    assert set(computed(project.run()).values()) == {0}
    with h5py.File(project / "train_embeddings.h5") as file:
        assert file["1/labels"][()].tolist() == [77, 1, 2, 0]


def test_the_trainers_own_table_names_its_images_and_gets_its_file_beside_it(project, folders):
    files = {"claim_image": "data/raw/val/a.jpg", "evidence_image": "data/raw/val/b.jpg"}
    row = {"id": "1", "claim": "one", "evidence": "two", "category": "Refute", **files}
    table = project.write("repo/data/preprocessed/val.csv", csv_text([row]))
    images = [project.write(f"repo/{file}", jpeg(n)) for n, file in enumerate(files.values())]
    printed = project.cli("init", table, "--recipe", "factify", "-o", "other.yaml").out
    assert f"trainer flags: --pre_embed --train_data {table}\n" in printed

    start(project, "factify", table, **folders).run()

    sample = ["one", "two"], [tensor(image) for image in images], [2, 2, 2, 2]
    check(table.with_name("val_embeddings.h5"), folders, [sample])


def test_image_columns_that_hold_web_addresses_give_way_to_the_id(project):
    links = dict.fromkeys(["claim_image", "evidence_image"], "https://example.org/a.jpg")
    row = {"id": "1", "claim": "one", "evidence": "two", "category": "Refute", **links}
    project.write("train.csv", csv_text([row]))
    for name in ("claim", "evidence"):
        project.write(f"images/1_{name}.jpg", jpeg(0))
    source = start(project, "factify", "train.csv").spec["source"]
    assert (source["image_root"], source["images"]["claim_image"]) == ("images", "{id}_claim.jpg")
