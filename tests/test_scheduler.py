"""Every way of running a pipeline takes its steps from the one scheduler."""

import dagster as dg
import pytest

from embedding_assets.execution.scheduler import Scheduler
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
