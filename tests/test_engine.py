"""Stages overlap, models take turns, and one shard's failure is its own."""

import gc
import weakref

import pytest
import torch

from benchmarks.simulated import Accelerator
from embedding_assets.cli.progress import RunProgress
from embedding_assets.cli.results import run_lines
from embedding_assets.compute.batching import BatchLimit
from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.encoders.base import Encoder
from embedding_assets.encoders.models.vision import VisionModel
from embedding_assets.encoders.vision import VisionEncoder
from embedding_assets.execution.model_time import ModelShare
from embedding_assets.images.decode import Picture
from embedding_assets.pipeline.loading import load_pipeline
from embedding_assets.stages import spool
from embedding_assets.store import column_update
from tests.dagster_use.test_assets import fail_on
from tests.kit.dagster import History, wait_for
from tests.kit.data import jpeg
from tests.kit.project import computed

ARRAY = "run", "pipeline.yaml", "--job-offset=0", "--job-count=1"
ONE_ENCODER = [
    "raw_manifest",
    "preprocessed_hdf5",
    "image_embeddings/dino",
    "selection",
    "filtered_shards",
]


def only_dino(photos, **sections):
    dino = {"dino": photos.spec["image_embeddings"]["dino"]}
    return photos.configure(text_embeddings={}, image_embeddings=dino, filters=[], **sections)


def tars(photos):
    return {path.name: path.read_bytes() for path in (photos / "shards").iterdir()}


def tars_of_a_clean_build(photos, **sections):
    for path in (photos / "shards").iterdir():
        path.unlink()
    photos.configure(store="clean", **sections).run()
    return tars(photos)


def after_loading(monkeypatch, change):
    """`change` gets each loaded model, whose own checks are then over."""
    load = Encoder.load

    def loading(*arguments):
        inference = load(*arguments)
        change(inference.model)
        return inference

    monkeypatch.setattr(Encoder, "load", loading)


def test_the_summary_and_dagster_say_how_busy_the_model_was(photos, monkeypatch):
    Accelerator(rate=100).install(monkeypatch.setattr)
    only_dino(photos)
    home = History(photos, photos / "dagster_home")
    call = photos.cli("run", "pipeline.yaml", "--json", "--timings")
    model = call.json()["model"]
    assert model["busy_seconds"] >= 8 / 100
    assert model["busy_share"] == pytest.approx(
        model["busy_seconds"] / model["run_seconds"], abs=2e-3
    )
    assert {"scan", "other"} <= set(model["waited_for"])
    assert "The model was busy for " in call.err
    with home.instance:
        for shown in (home.metadata("refresh"), home.metadata(ONE_ENCODER[2], "00002")):
            assert 0 < shown["run: model busy share"] < 1
            assert shown["run: seconds waited for other"] > 0
    assert photos.run()["model"] is None


def test_a_shard_that_fails_stops_no_other_but_three_in_a_row_stop_the_run(photos, monkeypatch):
    photos.add(32)
    only_dino(photos, shard_size=1)
    with monkeypatch.context() as patch:
        tried = fail_on(patch, "00001", [EmbeddingAssetsError("It broke.")])
        assert "It broke." in photos.cli(*ARRAY).err
    assert len(tried) == 40
    assert len(list(photos.root.glob("shards/*.tar"))) == 39
    assert computed(photos.run()) == {"dino/image": 1}

    loads = []

    def broken(*_):
        loads.append(1)
        raise EmbeddingAssetsError("No such model.")

    monkeypatch.setattr(Encoder, "load", broken)
    assert "No such model." in photos.configure(store="other").cli(*ARRAY).err
    assert len(loads) == 1
    assert len(list(photos.root.glob("other/manifest/*"))) < 40


@pytest.mark.parametrize(("room", "decodes"), [(1 << 30, 8), (0, 16)])
def test_an_image_is_decoded_once_for_all_encoders(photos, monkeypatch, room, decodes):
    photos.spec["image_embeddings"]["dino"]["transform"] = {"interpolation": "lanczos"}
    photos.configure(preprocess={"cache_pixels": False}).write("img/0003.jpg", jpeg(3)[:-200])
    decode, calls = Picture._decode, []
    with monkeypatch.context() as patch:
        patch.setattr(spool, "_MOST_BYTES", room)
        patch.setattr(Picture, "_decode", lambda *a: calls.append(a[0].extension) or decode(*a))
        assert photos.run()["reasons"] == {"image_truncated": 1}
    assert calls.count("jpg") == decodes + bool(room)  # Each encoder finds the cut for itself.
    assert tars(photos) == tars_of_a_clean_build(photos, preprocess={"cache_pixels": True})


def test_a_model_is_unloaded_when_its_last_shard_has_passed(photos, monkeypatch):
    alive, most = weakref.WeakSet(), []

    def count(model):
        gc.collect()
        alive.add(model)
        most.append(len(alive))

    gc.collect()  # Earlier tests' garbage logs errors, whose tracebacks would hold a model.
    after_loading(monkeypatch, count)
    photos.configure(shard_size=8).run()
    assert most == [1, 1, 1]


def test_models_that_do_not_fit_together_take_turns(photos, monkeypatch):
    alive, load, loaded = weakref.WeakSet(), VisionEncoder._load, []

    def cramped(*arguments):
        gc.collect()
        if alive:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        alive.add(model := load(*arguments))
        loaded.append(1)
        return model

    photos.add(22)
    with monkeypatch.context() as patch:
        patch.setattr(VisionEncoder, "_load", cramped)
        result = photos.run()
    assert result["warnings"] == [
        "The models do not fit on the device together, so they take turns."
    ]
    assert (result["kept"], len(loaded)) == (30, 3)
    assert tars(photos) == tars_of_a_clean_build(photos)


def test_a_batch_is_capped_by_its_items_and_by_its_output():
    limit = BatchLimit(65536, VisionModel.most_items, None)
    limit.saw_output(49, 512 * 4)
    assert (limit.allows(128, 49), limit.allows(129, 49)) == (True, False)
    limit.saw_output(256, 256 * 4096 * 4)  # Token states, 4,096 wide: 16,384 tokens are 256 MB.
    assert (limit.allows(64, 256), limit.allows(65, 256)) == (True, False)
    chosen = BatchLimit(65536, 128, 500)
    chosen.saw_output(256, 256 * 4096 * 4)
    assert chosen.allows(500, 256)


def test_finished_rows_are_committed_while_a_batch_takes_long(photos, monkeypatch):
    only_dino(photos, shard_size=8, compute={"batch_size": 4})
    monkeypatch.setattr(column_update, "_CHECKPOINT_SECONDS", 0.5)
    calls = []

    def watch(model):
        forward = model.forward

        def slow(batch):
            calls.append(1)
            if len(calls) == 2:
                wait_for(
                    lambda: list(photos.root.glob("store/embeddings/*/*/*/*.h5")), "a commit", 60
                )
            return forward(batch)

        model.forward = slow

    after_loading(monkeypatch, watch)
    assert photos.run()["kept"] == 8
    assert len(calls) == 2


@pytest.mark.parametrize(("cause", "is_shown"), [("decode", True), ("load", False)])
def test_the_summary_has_timings_unasked_only_if_the_model_was_starved(photos, cause, is_shown):
    progress = RunProgress()
    progress.model_time.share = lambda: ModelShare(100, 40, {cause: 60})
    lines = run_lines(load_pipeline(photos.file), progress)
    assert "filtered_shards" in lines[1]
    assert any("The model was busy for 40%" in line for line in lines) == is_shown
