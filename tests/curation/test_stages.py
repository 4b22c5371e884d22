"""Where gates, dataset filters and `only: kept` encoders stand in a run, and what they cost."""

import numpy as np
import pytest

from embedding_assets.core.errors import PipelineError
from tests.kit import reference
from tests.kit.dagster import History
from tests.kit.data import jpeg, read_tars
from tests.kit.project import computed


def counts(texts, clip, dino):
    return {"clip_text/caption": texts, "clip_image/image": clip, "dino/image": dino}


def ranked(photos):
    return list(photos.data().table().sort_values("caption_similarity", ascending=False)["key"])


def test_a_gated_sample_is_not_encoded_and_loosening_computes_only_what_it_admits(photos):
    photos.write("img/0001.jpg", jpeg(1, (20, 30)))
    photos.write("img/0004.jpg", jpeg(4, (200, 40)))
    photos.edit_caption("0006", "hi")
    size = {"kind": "image_size", "min_side": 40, "max_aspect": 4}
    photos.spec["filters"] += [size, {"kind": "text_length", "min": 3}]
    assert computed(photos.configure().run()) == counts(5, 5, 5)
    table = photos.data().table().set_index("key")
    assert table["reason"][["0001", "0004", "0006"]].tolist() == [
        "image_size: 20x30 is under min_side",
        "image_size: 200x40 is over max_aspect",
        "text_length: 2 characters",
    ]
    assert (table["image_size"]["0001"], table["text_length"]["0006"]) == (20, 2)

    size["min_side"] = 20
    assert computed(photos.configure().plan()) == computed(photos.run()) == counts(1, 1, 1)
    assert "0001" in read_tars(photos / "shards")
    for side in (21, 20):
        size["min_side"] = side
        assert computed(photos.configure().run()) == counts(0, 0, 0)


def test_text_length_drops_single_candidates_before_they_are_encoded(photos):
    for row in photos.rows:
        row["title"] = "x"
    photos.save()
    photos.spec["source"]["texts"]["caption"] = ["title", "caption"]
    photos.spec["filters"].append({"kind": "text_length", "min": 2, "unit": "words"})
    photos.spec["exports"]["filtered_shards"]["scores"] = True
    assert photos.configure().run()["kept"] == 8
    sample = read_tars(photos / "shards")["0002"]
    assert sample["txt"] == b"photo number 2"
    assert sample["json"]["scores"]["caption_similarity"]["x"] is None
    with pytest.raises(KeyError):
        photos.data().get("0002", "clip_text/caption", item=0)


def test_top_fraction_ranks_across_shards_and_only_changed_shards_are_exported(photos):
    top = {"kind": "top_fraction", "score": "caption_similarity", "fraction": 0.5}
    photos.spec["filters"].append(top)
    assert photos.configure().run()["reasons"] == {"top_fraction": 4}
    order = ranked(photos)
    assert set(read_tars(photos / "shards")) == set(order[:4])
    before = {path: path.stat().st_mtime_ns for path in (photos / "shards").glob("*.tar")}

    top["fraction"] = 0.6
    assert computed(photos.configure().run()) == counts(0, 0, 0)
    assert set(read_tars(photos / "shards")) == set(order[:5])
    changed = [path.stem for path, stamp in before.items() if path.stat().st_mtime_ns != stamp]
    assert changed == [f"{int(order[4]) // 3:05d}"]

    photos.spec["filters"].pop()
    assert photos.configure().run()["kept"] == len(read_tars(photos / "shards")) == 8


@pytest.mark.parametrize("across_shards", [False, True])
def test_an_only_kept_encoder_computes_only_what_the_filters_admit(photos, models, across_shards):
    photos.spec["image_embeddings"]["dino"]["only"] = "kept"
    similarity = photos.spec["filters"][0]
    similarity["threshold"] = 1
    assert computed(photos.configure().run()) == counts(8, 8, 0)
    scores = sorted(photos.data().table()["caption_similarity"], reverse=True)
    for keep, new in ((2, 2), (5, 3), (3, 0), (5, 0)):
        top = {"kind": "top_fraction", "score": "caption_similarity", "fraction": keep / 8}
        similarity["threshold"] = -1 if across_shards else scores[keep]
        photos.configure(filters=[similarity, top] if across_shards else [similarity])
        assert computed(photos.plan())["dino/image"] >= new
        assert computed(photos.run()) == counts(0, 0, new)
        assert computed(photos.plan()) == counts(0, 0, 0)
    exported = read_tars(photos / "shards")
    assert set(exported) == set(ranked(photos)[:5])
    for key, sample in exported.items():
        expected = reference.image_vector(models.dino, photos / f"img/{key}.jpg")
        np.testing.assert_allclose(sample["dino.npy"], expected, atol=1e-4)


def test_a_sample_that_fails_in_an_only_kept_encoder_is_failed_and_not_exported(
    photos, monkeypatch
):
    from embedding_assets.encoders.models.vision import VisionModel

    def finish(self, batch, outputs):
        for prepared, vector in zip(batch, outputs.arrays["embedding"], strict=True):
            vector *= 1 if prepared.inputs["pixels"].any() else np.nan
        return outputs

    from PIL import Image

    Image.new("RGB", (40, 40)).save(photos / "img/0003.jpg")
    monkeypatch.setattr(VisionModel, "finish", finish)
    dino = photos.spec["image_embeddings"]["dino"] | {"only": "kept"}
    result = photos.configure(image_embeddings={"dino": dino}, filters=[]).run()
    assert (result["kept"], result["reasons"]) == (7, {"not_finite": 1})
    assert photos.outcomes()["0003"][0] == "failed"
    assert "0003" not in read_tars(photos / "shards")


def test_a_filter_cannot_read_an_only_kept_encoder_or_an_unknown_score(photos):
    photos.spec["image_embeddings"]["clip_image"]["only"] = "kept"
    with pytest.raises(PipelineError, match="clip_image/image has `only: kept`"):
        photos.configure().run()
    with pytest.raises(PipelineError, match="score: unknown source column 'beauty'"):
        photos.configure(
            filters=[{"kind": "top_fraction", "score": "beauty", "fraction": 0.5}]
        ).run()


def test_dataset_filters_are_one_asset_between_selection_and_the_exports(photos):
    photos.spec["filters"].append(
        {"kind": "top_fraction", "score": "caption_similarity", "fraction": 0.5}
    )
    photos.spec["image_embeddings"]["dino"]["only"] = "kept"
    history = History(photos.configure())
    graph = history.definitions().resolve_asset_graph()
    assert history.key("selection") in graph.get(history.key("dataset_selection")).parent_keys
    assert history.key("dataset_selection") in graph.get(history.key("filtered_shards")).parent_keys

    for _ in range(2):
        history.refresh()
        assert history.shards("dataset_selection") == [None]
        assert history.shards("filtered_shards") == ["00000", "00001", "00002"]
    assert history.metadata("dataset_selection")["filtered: top_fraction"] == 4

    photos.add(2)
    history.refresh()
    assert set(read_tars(photos / "shards")) == set(ranked(photos)[:5])
    assert history.unsynced("filtered_shards") == []
    assert photos.cli("verify", "pipeline.yaml").status == 0
