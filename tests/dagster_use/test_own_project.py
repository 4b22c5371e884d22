"""A pipeline among a user's own assets, resources and launcher."""

import dagster as dg
import pytest

from embedding_assets import PipelineError
from embedding_assets.execution.engine import Engine
from embedding_assets.orchestration import internals, recovery
from embedding_assets.serving.server import ModelServer
from embedding_assets.stages.embed import EmbedStage
from tests.dagster_use.conftest import SHARDS, WHOLES, without_models
from tests.dagster_use.test_ticks import Ticks
from tests.kit.dagster import History, failure_of
from tests.kit.data import read_tars

PLAIN = ["raw_manifest", "preprocessed_hdf5", "selection", "filtered_shards"]


def test_the_dataset_fails_while_stale_and_its_version_follows_the_exports(history, photos):
    without_models(photos)
    assert "photos/raw_manifest is missing or stale in 3 shard(s)" in failure_of(
        history.materialize(["dataset"])
    )
    assert history.materialize([*PLAIN, "dataset"], ("00000", "00000")).success
    assert history.records("dataset") == []
    history.refresh()
    assert history.materialize(["dataset"]).success
    photos.add(1)
    photos.write("img/0008.jpg", "")
    history.refresh()
    photos.edit_caption("0004", "changed")
    assert "1 shard(s), from 00001. Materialise photos/refresh" in failure_of(
        history.materialize(["dataset"])
    )
    assert history.materialize(["refresh", "dataset"]).success
    events = history.records("dataset")
    first, again, one_failed, edited = (event.tags["dagster/data_version"] for event in events)
    assert first == again == one_failed != edited
    assert [event.metadata["failed"].value for event in events] == [0, 0, 1, 1]
    assert history.unsynced("dataset") == []


def test_one_run_of_every_asset_builds_every_shard_and_records_each_once(history, photos):
    without_models(photos)
    history.instance.add_dynamic_partitions("photos_shards", ["00000"])
    assert history.materialize([*WHOLES, *PLAIN], ("00000", "00000")).success
    assert [history.shards(asset) for asset in PLAIN] == [SHARDS] * 4
    assert [history.shards(asset) for asset in WHOLES] == [[None]] * 3
    assert [asset for asset in (*WHOLES, *PLAIN) if history.unsynced(asset)] == []


def test_ticks_wait_for_the_upstream_asset_and_keep_the_whole_current(home, photos):
    during = []

    @dg.asset(key=["raw", "captions"])
    def captions():
        during.append(ticks.tick())
        photos.save()

    without_models(photos)
    (photos / "photos.csv").unlink()
    home.options, ticks = {"deps": ["raw/captions"]}, Ticks(home, "sensor")
    assert ticks.tick().startswith("Waiting for raw/captions, never materialised.")
    assert dg.materialize([captions], instance=home.instance).success
    assert during[0].startswith("Waiting for raw/captions, which run ")
    assert (ticks.tick(), ticks.launch()) == ([(0, 2)], [True])
    assert home.metadata("refresh")["kept"] == home.metadata("dataset")["kept"] == 8

    dg.materialize([captions], instance=home.instance)
    assert home.unsynced("refresh") == [None]
    assert ticks.tick() == "All 3 shards are up to date."
    assert [asset for asset in WHOLES if home.unsynced(asset)] == []
    assert len(home.records("dataset")) == 1

    photos.add(1)
    assert (ticks.tick(), ticks.launch()) == ([(2, 2)], [True])
    assert home.metadata("refresh")["kept"] == home.metadata("dataset")["kept"] == 9


def test_a_project_keeps_its_own_compute_resource(history, photos, monkeypatch):
    without_models(photos)
    used, update = set(), Engine.update
    monkeypatch.setattr(
        Engine, "update", lambda e, *a: used.add(e._graph.compute.workers) or update(e, *a)
    )

    @dg.asset(deps=[history.key("dataset")], required_resource_keys={"compute"})
    def training(context):
        used.add(context.resources.compute)

    history.options = {"resource_key": "embedding_compute"}
    theirs = dg.Definitions([training], resources={"compute": "a cluster"})
    merged = dg.Definitions.merge(history.definitions(), theirs)
    config = {"resources": {"embedding_compute": {"config": {"workers": 1}}}}
    assets = ["refresh", "dataset", training.key]
    assert history.materialize(assets, definitions=merged, run_config=config).success
    assert used == {1, "a cluster"}
    history.options = {"resource_key": "embedding_assets_worker"}
    with pytest.raises(PipelineError, match="cannot be the `resource_key`"):
        history.definitions()


MONITORED = """
telemetry: {enabled: false}
concurrency: {pools: {default_limit: 1, granularity: op}}
run_monitoring: {enabled: true}
run_launcher: {module: tests.dagster_use.launcher, class: HealthCheckingLauncher}
"""


def test_under_a_launcher_with_health_checks_refresh_starts_no_run(photos, tmp_path, monkeypatch):
    home = History(without_models(photos), tmp_path / "home", MONITORED)
    with home.instance:
        home.refresh()
        assert len(home.instance.get_runs()) == 1
        assert [home.shards(asset) for asset in PLAIN] == [SHARDS] * 4
        assert [asset for asset in (*WHOLES, *PLAIN) if home.unsynced(asset)] == []
        check = dg.AssetCheckKey(home.key("filtered_shards"), "export_complete")
        assert home.instance.get_latest_asset_check_evaluation_record(check).evaluation.passed
        assert len(read_tars(photos / "shards")) == 8

        photos.spec["exports"]["filtered_shards"]["repack"] = 5
        monkeypatch.setattr(Engine, "update", lambda *_: 1 / 0)
        ticks = Ticks(home, "sensor", attempts=1)
        assert (ticks.tick(), ticks.launch()) == (["refresh"], [False])
        assert ticks.tick().startswith("The refresh failed 1 times.")


def test_refresh_says_whom_it_waits_for_and_holds_the_slot_until_its_model_is_gone(
    home, photos, models, monkeypatch
):
    without_models(photos, compute={"shards_per_run": 1})
    photos.configure(image_embeddings={"dino": {"model": models.dino}})
    storage, look, holders = home.instance.event_log_storage, recovery.Watch.look, []
    other = home.instance.add_run(dg.DagsterRun("training", status=dg.DagsterRunStatus.STARTED))
    storage.set_concurrency_slots("gpu", 1)
    storage.claim_concurrency_slot("gpu", other.run_id, "train")

    def looking(watch):
        """Its heartbeat runs out, as if it had been killed on another host."""
        look(watch)
        internals.write_value(home.instance, recovery._heartbeat_key(other.run_id, ""), "1")

    def noting(function):
        def noted(*arguments):
            holders.append(internals.claims(home.instance, "gpu").holding)
            return function(*arguments)

        return noted

    monkeypatch.setattr(recovery.Watch, "look", looking)
    monkeypatch.setattr(EmbedStage, "build", noting(EmbedStage.build))
    monkeypatch.setattr(Engine, "close", noting(Engine.close))
    monkeypatch.setattr(ModelServer, "close", noting(ModelServer.close))
    refresh = home.refresh()
    said = [entry.user_message for entry in home.instance.all_logs(refresh.run_id)]
    assert sum(f"pool `gpu`, held by run {other.run_id}" in line for line in said) == 1
    assert home.instance.get_run_by_id(other.run_id).is_failure
    assert holders[:5] == [[refresh.run_id]] * 5
    assert internals.claims(home.instance, "gpu") == ([], [])


def test_an_export_named_dataset_is_refused_and_keeps_its_files_when_it_is_renamed(photos):
    without_models(photos).run()
    before = {path: path.stat().st_mtime_ns for path in (photos / "shards").iterdir()}
    export = photos.spec["exports"]["filtered_shards"]
    refused = photos.configure(exports={"dataset": export}).cli("run", "pipeline.yaml")
    assert (refused.status, "Choose another" in refused.err) == (2, True)
    photos.configure(exports={"tars": export}).run()
    assert {path: path.stat().st_mtime_ns for path in (photos / "shards").iterdir()} == before
