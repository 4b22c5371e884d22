"""SigLIP, DINOv2-small and MiniLM with their published weights, on the demo's photos."""

import json

import numpy as np
import pytest
import yaml

from embedding_assets.cli.demo import PHOTOS
from tests.kit import reference
from tests.kit.project import Project, computed

SIGLIP = "google/siglip-base-patch16-224"
DINO = "facebook/dinov2-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WRONG = "gravel", "grass", "clock"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    pytest.importorskip("skimage")
    project = Project(tmp_path_factory.mktemp("real") / "demo")
    call = project.cli("demo", ".")
    assert call.status == 0, call.err
    project.spec, project.printed = yaml.safe_load(project.file.read_text()), call.out
    return project


def photo_path(project, key):
    return next((project / "photos").glob(f"{key}.*"))


def test_the_demo_drops_its_wrong_captions_and_the_webdataset_library_reads_the_rest(demo):
    import webdataset

    right = {photo.key: photo for photo in PHOTOS if photo.key not in WRONG}
    outcomes = demo.outcomes()
    assert {key for key in outcomes if outcomes[key][0] == "kept"} == set(right)
    assert {outcomes[key] for key in WRONG} == {("filtered", "caption_similarity")}
    assert outcomes["broken"][0] == "failed"
    assert "14 samples in 3 shards: 10 kept, 3 filtered, 1 failed" in demo.printed

    tars = sorted(map(str, (demo / "shards").glob("*.tar")))
    samples = {
        s["json"]["source_key"]: s
        for s in webdataset.WebDataset(tars, shardshuffle=False).decode("pil")
    }
    assert set(samples) == set(right)
    assert samples["cat"]["txt"] == right["cat"].caption
    assert samples["coffee"]["txt"].split("\n") == [
        right["coffee"].caption,
        right["coffee"].second_caption,
    ]
    assert samples["cat"]["jpg"].size == (451, 300)
    np.testing.assert_array_equal(
        samples["cat"]["siglip.npy"], demo.data().get("cat", "siglip_image/image")
    )
    sizes = json.loads((demo / "shards/sizes.json").read_text())
    assert sizes == {"00000.tar": 5, "00001.tar": 5, "00002.tar": 0}


def test_an_up_to_date_pipeline_needs_no_hub(demo, monkeypatch):
    def unreachable(*_, **__):
        raise AssertionError("The hub was asked.")

    monkeypatch.setattr("huggingface_hub.HfApi.model_info", unreachable)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    assert set(computed(demo.run()).values()) == {0}


@pytest.mark.parametrize(
    ("batch_size", "precision"),
    [
        (None, "float32"),
        pytest.param(1, "float32", marks=pytest.mark.slow),
        pytest.param(64, "auto", marks=pytest.mark.slow),
    ],
)
def test_every_vector_matches_a_plain_one_sample_call(demo, tmp_path, batch_size, precision):
    project = Project(tmp_path)
    source = demo.spec["source"] | {"path": str(demo / "captions.csv")}
    project.configure(
        source=source,
        compute={"batch_size": batch_size},
        text_embeddings={"siglip_text": {"model": SIGLIP}, "minilm": {"model": MINILM}},
        image_embeddings={
            "siglip_image": {"model": SIGLIP, "precision": precision},
            "dino": {"model": DINO, "precision": precision},
        },
    ).run()
    data = project.data()
    for photo in PHOTOS:
        for column, model in (("siglip_image/image", SIGLIP), ("dino/image", DINO)):
            expected = reference.image_vector(model, photo_path(demo, photo.key))
            # The SIMD resize moves a few pixels by a level, which SigLIP sees in a blurred photo.
            least = 0.998 if photo.key == "clock" else 0.9999
            assert reference.cosine(data.get(photo.key, column), expected) >= least
            if precision == "float32":
                np.testing.assert_allclose(data.get(photo.key, column), expected, atol=2e-3)
        for item, text in enumerate(filter(None, (photo.caption, photo.second_caption))):
            expected = reference.text_vector(SIGLIP, text, padding="max_length", max_length=64)
            stored = data.get(photo.key, "siglip_text/caption", item=item)
            assert reference.cosine(stored, expected) >= 0.9999
            states = reference.model(MINILM)(
                **reference.tokenizer(MINILM)(text, return_tensors="pt")
            )
            stored = data.get(photo.key, "minilm/caption", item=item)
            assert reference.cosine(stored, states.last_hidden_state[0].mean(0)) >= 0.9999
            assert np.linalg.norm(stored) == pytest.approx(1, abs=1e-5)
