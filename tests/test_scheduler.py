"""Every way of running a pipeline takes its steps from the one scheduler."""

from pathlib import Path

import dagster as dg
import pytest

from embedding_assets.cli.progress import RunProgress
from embedding_assets.encoders import checkpoints
from embedding_assets.execution.events import Notice, Outcome
from embedding_assets.execution.scheduler import Scheduler
from embedding_assets.stages.base import BuildStats
from embedding_assets.store import locks
from tests.kit.dagster import History


def tick(photos, history):
    definitions = history.definitions()
    with dg.build_sensor_context(instance=history.instance, definitions=definitions) as context:
        (request,) = definitions.sensors[0].evaluate_tick(context).run_requests
    shards = [request.tags[f"dagster/asset_partition_range_{end}"] for end in ("start", "end")]
    assert history.materialize(request.asset_selection, shards, tags=request.tags).success


WAYS = {
    "the command line": lambda photos, _: photos.cli("run", "pipeline.yaml"),
    "a job array": lambda p, _: p.cli("run", "pipeline.yaml", "--job-offset=0", "--job-count=1"),
    "refresh": lambda _, history: history.refresh(),
    "a tick": tick,
    "the test kit": lambda photos, _: photos.run(),
}


@pytest.mark.parametrize("way", WAYS)
def test_only_what_the_scheduler_hands_out_is_built(photos, monkeypatch, way):
    exports = {"out": {"kind": "webdataset", "path": "out"}}
    photos.configure(
        text_embeddings={}, image_embeddings={}, filters=[], exports=exports, sensor={}
    )
    steps = Scheduler.steps
    monkeypatch.setattr(
        Scheduler,
        "steps",
        lambda self: (step._replace(partitions=step.partitions[1:]) for step in steps(self)),
    )
    history = History(photos, photos / "home")
    with history.instance:
        WAYS[way](photos, history)
    assert sorted(path.name for path in photos.root.glob("out/*.tar")) == ["00001.tar", "00002.tar"]


def test_a_run_that_follows_anothers_scan_still_pins_its_hub_models(photos, models, monkeypatch):
    """As `refresh` does when the command line has just scanned."""
    files = sorted(path.name for path in Path(models.dino).iterdir())
    monkeypatch.setattr(checkpoints, "find_commit", lambda *_: ("c" * 40, files, True))
    monkeypatch.setattr(checkpoints, "download", lambda _, name, __: Path(models.dino, name))
    photos.configure(text_embeddings={}, image_embeddings={"dino": {"model": "a/b"}}, filters=[])
    with photos.graph() as graph:
        Scheduler(graph).scan()
    with photos.graph() as graph:
        Scheduler(graph).run(lambda step: None)
    (pin,) = photos.root.glob("store/models/pin-*.json")
    assert "c" * 40 in pin.read_text()


def test_a_wait_for_the_stores_lock_is_announced(photos, monkeypatch):
    said, hold = [], locks.hold
    monkeypatch.setattr(locks, "hold", lambda path, on_wait: on_wait() or hold(path))
    with photos.graph() as graph:
        Scheduler(graph, said.append).scan()
    message = f"Waiting for another job that holds the `scan` lock of {photos / 'store'}."
    assert Notice(message, is_wait=True) in said


def test_a_stages_time_counts_overlapping_shards_once():
    progress = RunProgress()
    for start, end in (0, 4), (10, 12), (2, 5), (20, 21), (9, 22), (1, 3):
        progress(Outcome("stage", "", "", BuildStats(), end - start, {}, ended=end))
    assert progress.seconds["stage"]["total"] == 5 + 13
