import pytest

from tests.kit.dagster import History

STAGES = [
    "raw_manifest",
    "preprocessed_hdf5",
    "text_embeddings/clip_text",
    "image_embeddings/clip_image",
    "image_embeddings/dino",
    "selection",
    "filtered_shards",
]
WHOLES = ["source_scan", "refresh", "dataset"]
SHARDS = ["00000", "00001", "00002"]


def without_models(photos, **sections):
    photos.spec["exports"]["filtered_shards"].pop("arrays", None)
    return photos.configure(text_embeddings={}, image_embeddings={}, filters=[], **sections)


@pytest.fixture
def history(photos):
    found = History(photos)
    with found.instance:
        yield found


@pytest.fixture
def home(photos, tmp_path):
    found = History(photos, tmp_path / "home")
    with found.instance:
        yield found
