"""wit: of each image's many captions, keep those that match it."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from tests.encoders import tiny
from tests.encoders.plain import assert_close, sentence_vectors
from tests.kit import reference
from tests.kit.data import encoded, jpeg, read_tars, tar_bytes
from tests.recipes.start import changed, run, stamps, start

FIELDS = [
    "page_title",
    "section_title",
    "hierarchical_section_title",
    "caption",
    "caption_attribution_description",
    "caption_alt_text_description",
    "context_page_description",
    "context_section_description",
]
WORDS = [
    "Zebra",
    "0 1 2 3",
    "QUAY!",
    "jjjj",
    "a b",
    "~~~",
    "Wien",
    "x",
    "MMM",
    "(ok)",
    "long " * 30,
]


def row_of(number):
    """The JSON's own order is not the order of the fields; some are blank and some repeat."""
    texts = np.random.default_rng(number).choice([*WORDS, "", " ", None], len(FIELDS)).tolist()
    return {"number": number, **dict(zip(FIELDS[::-1], texts, strict=True))}


def write_tar(project, name, samples):
    members = {}
    for number, (image, row) in enumerate(samples):  # Every tar numbers its samples from 0.
        members |= {f"{number:06d}.jpg": image, f"{number:06d}.json": json.dumps(row)}
    project.write(f"wit/{name}", tar_bytes(members))


def check(project, samples, image_model, text_vectors, threshold):
    """Returns how many captions survive for each sample."""
    exported = {s["json"]["number"]: s for s in read_tars(project / "filtered").values()}
    assert len({sample["__key__"] for sample in exported.values()}) == len(exported)
    counts = []
    for image, row in samples:
        captions = [row[field] for field in FIELDS if (row.get(field) or "").strip()]
        vector = reference.image_vector(image_model, Image.open(io.BytesIO(image)))
        texts = text_vectors(captions) if captions else []
        scores = {c: reference.cosine(vector, t) for c, t in zip(captions, texts, strict=True)}
        survivors = [caption for caption, score in scores.items() if score > threshold]
        counts.append(len(survivors))
        if survivors:
            sample = exported.pop(row["number"])
            assert {name for name in sample if not name.startswith("__")} == {"jpg", "json", "txt"}
            assert sample["jpg"] == image
            assert sample["txt"].decode().split("\n") == survivors
            assert sample["json"] == row | {
                "source_key": sample["json"]["source_key"],
                "scores": {"caption_similarity": pytest.approx(scores, abs=1e-5)},
            }
    assert not exported
    return counts


@pytest.fixture
def samples():
    return [(jpeg(number), row_of(number)) for number in range(11)] + [(jpeg(11), {"number": 11})]


@pytest.fixture
def wit(project, models, samples):
    for number in range(3):
        write_tar(project, f"{number:05d}.tar", samples[4 * number : 4 * number + 4])
    text = models.made_by(tiny.multilingual)
    return start(project, "wit", "wit", clip_image=models.clip, clip_text=text)


def test_captions_above_the_threshold_survive_in_field_order(wit, models, samples):
    result = run(wit)

    text = models.made_by(tiny.multilingual)
    counts = check(wit, samples, models.clip, lambda texts: sentence_vectors(text, texts), 0.26)
    assert {0, 1, 2} <= set(counts[:-1])
    assert (result["filtered"], result["failed"]) == (counts.count(0), 0)


def test_repacking_fills_tars_and_a_sample_keeps_its_tar(wit, samples):
    def tars():
        exported = read_tars(wit / "filtered").values()
        return {sample["json"]["number"]: sample["__url__"] for sample in exported}

    def sizes():
        return json.loads((wit / "filtered/sizes.json").read_text())

    wit.spec["filters"][0]["threshold"] = -1
    wit.configure().run()
    assert sizes() == {"00000.tar": 4, "00001.tar": 4, "00002.tar": 3}
    wit.spec["exports"]["filtered_shards"]["repack"] = 6
    wit.configure().run()
    assert sizes() == {"00000.tar": 6, "00001.tar": 5}
    homes, before = tars(), stamps(wit / "filtered")
    assert set(before) == {"00000.tar", "00001.tar", "sizes.json"}

    write_tar(wit, "00000.tar", [*samples[:3], (jpeg(3), {"number": 3})])
    wit.run()
    assert changed(before, stamps(wit / "filtered")) == {"00000.tar", "sizes.json"}
    write_tar(wit, "00003.tar", [(jpeg(number), row_of(number)) for number in (20, 21)])
    wit.run()
    del homes[3]
    assert tars() == homes | {20: "00001.tar", 21: "00002.tar"}
    assert sizes() == {"00000.tar": 5, "00001.tar": 6, "00002.tar": 1}

    del wit.spec["exports"]["filtered_shards"]["repack"]
    wit.configure().run()
    assert sizes() == {"00000.tar": 3, "00001.tar": 4, "00002.tar": 3, "00003.tar": 2}
    assert tars().keys() == {*homes, 20, 21}


@pytest.mark.slow
def test_real_siglip_keeps_the_true_captions(project):
    siglip = "google/siglip-base-patch16-224"
    cat, coffee = "a close-up of a tabby cat", "a cup of coffee on a saucer"
    data = pytest.importorskip("skimage.data")
    photos = data.chelsea(), data.coffee(), data.rocket()
    samples = [
        (encoded(Image.fromarray(photo)), {"number": n, "page_title": cat, "caption": coffee})
        for n, photo in enumerate(photos)
    ]
    write_tar(project, "00000.tar", samples)
    start(project, "wit", "wit", clip_image=siglip, clip_text=siglip)
    project.spec["filters"][0]["threshold"] = 0.04
    project.spec["image_embeddings"]["clip_image"]["precision"] = "float32"
    project.configure(compute={"device": "cpu"}).run()

    def vectors(texts):
        return [reference.text_vector(siglip, text, padding="max_length") for text in texts]

    assert check(project, samples, siglip, vectors, 0.04) == [1, 1, 0]
    assert [s["txt"].decode() for s in read_tars(project / "filtered").values()] == [cat, coffee]


@pytest.mark.slow
def test_the_real_text_model_gives_the_vectors_of_sentence_transformers(project):
    from sentence_transformers import SentenceTransformer

    captions = [
        "A dog in the snow",
        "Ein Hund im Schnee",
        "雪の中の犬",
        "Налоговая декларация " * 90,
    ]
    row = dict(zip(FIELDS, captions, strict=False))
    write_tar(project, "00000.tar", [(jpeg(0), row)])
    start(project, "wit", "wit")
    project.configure(image_embeddings={}, filters=[], exports={}, compute={"device": "cpu"}).run()

    data = project.data()
    vectors = [data.get("000000", "clip_text/caption", item=n) for n in range(len(captions))]
    model = project.spec["text_embeddings"]["clip_text"]["model"]
    library = SentenceTransformer(model, device="cpu")
    for vector, caption in zip(vectors, captions, strict=True):
        assert_close(vector, library.encode(caption))
    english, *others = vectors
    german, japanese, unrelated = (reference.cosine(english, other) for other in others)
    assert min(german, japanese) > 0.95 > 0.9 > unrelated
