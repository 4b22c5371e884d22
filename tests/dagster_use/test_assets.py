"""Materialising assets, and what Dagster then knows of each shard."""

import errno
import json
import shutil

import dagster as dg
import pytest

from embedding_assets.core.errors import PipelineError
from embedding_assets.orchestration.planner import Planner
from embedding_assets.stages.embed import EmbedStage
from tests.dagster_use.conftest import SHARDS, STAGES, WHOLES
from tests.kit.dagster import History, failure_of
from tests.kit.data import jpeg, read_tars


def test_the_graph_has_the_documented_keys_lineage_and_pool(history):
    graph = history.definitions().resolve_asset_graph()
    assert graph.get_all_asset_keys() == set(map(history.key, [*WHOLES, *STAGES]))
    assert graph.get(history.key("raw_manifest")).parent_keys == {history.key("refresh")}
    assert history.key("filtered_shards") in graph.get(history.key("dataset")).parent_keys
    assert history.key("preprocessed_hdf5") in graph.get(history.key(STAGES[4])).parent_keys
    assert history.key("selection") in graph.get(history.key("filtered_shards")).parent_keys
    for asset in (*WHOLES, *STAGES):
        node = graph.get(history.key(asset))
        assert node.description
        assert node.kinds
        assert node.pools == ({"gpu"} if "embeddings/" in asset else set())
    lineage = graph.get(history.key("selection")).metadata["dagster/column_lineage"]
    parents = {dep.asset_key for dep in lineage.deps_by_column["caption_similarity"]}
    assert parents == set(map(history.key, STAGES[2:4]))


def test_each_shard_is_recorded_once_with_its_own_version_and_numbers(history, photos):
    photos.write("img/0004.jpg", jpeg(4)[:-200])
    history.refresh()
    for asset in STAGES:
        assert history.shards(asset) == SHARDS
        assert len(set(history.versions(asset).values())) == 3
        assert history.unsynced(asset) == []
    embedded = history.metadata("image_embeddings/dino", "00001")
    assert (embedded["rows computed"], embedded["rows reused"], embedded["device"]) == (2, 0, "cpu")
    assert embedded["samples per second"] > 0
    assert embedded["bytes"] == sum(
        p.stat().st_size for p in photos.root.glob("store/embeddings/dino/**/00001-*")
    )
    assert {"model", "commit", "path", "seconds: model"} <= set(embedded)
    selected = history.metadata("selection", "00001")
    counts = [selected[f"this shard: {n}"] for n in ("kept", "failed", "failed: image_truncated")]
    assert (selected["shard"], counts) == ("00001", [2, 1, 1])
    assert "kept" not in selected
    bars = [
        line.split("|")[2]
        for line in selected["histogram: caption_similarity"].splitlines()
        if " to " in line
    ]
    assert sum(map(int, bars)) == 2

    totals = history.metadata("dataset")
    assert (totals["kept"], totals["failed"]) == (7, 1)
    for failures in (selected["this shard: failures"], totals["failures"]):
        (row,) = (record.data for record in failures.records)
        assert (row["key"], row["shard"]) == ("0004", "00001")
        assert row["error"].startswith("image_truncated: ")

    history.refresh()
    assert (history.shards("selection"), history.shards("dataset")) == (SHARDS, [None])
    assert [asset for asset in (*WHOLES, *STAGES) if history.unsynced(asset)] == []


def test_a_changed_manifest_makes_that_shard_and_no_other_unsynced(history, photos):
    history.refresh()
    photos.edit_caption("0004", "changed")
    assert history.materialize(["raw_manifest"], ("00000", "00002")).success
    for asset in ("preprocessed_hdf5", "selection", "filtered_shards"):
        assert history.unsynced(asset) == ["00001"]

    history.refresh()
    assert history.shards("filtered_shards") == [*SHARDS, "00001"]
    assert [asset for asset in STAGES if history.unsynced(asset)] == []


def test_the_last_run_of_a_backfill_records_the_version(history, photos):
    def changes():
        versions = photos.cli("history", "pipeline.yaml", "--json").json()["versions"]
        return [version["changes"] for version in versions]

    history.refresh()
    assert history.metadata("refresh")["version"] == len(changes()) == 1
    photos.edit_caption("0000", "changed")
    photos.edit_caption("0007", "changed too")
    assert history.materialize(STAGES, ("00002", "00002")).success
    assert len(changes()) == 1
    assert history.materialize(STAGES, ("00000", "00001")).success
    assert changes()[1:] == [{"added": 0, "removed": 0, "changed": 2}]


def test_a_stage_with_missing_or_stale_inputs_says_what_to_materialise_first(history, photos):
    assert history.materialize(["source_scan"]).success
    message = failure_of(history.materialize([STAGES[4]], ("00000", "00000")))
    assert "Materialise photos/raw_manifest, photos/preprocessed_hdf5 first" in message
    assert history.records(STAGES[4]) == []

    history.refresh()
    photos.write("img/0000.jpg", jpeg(99))
    assert "Materialise photos/raw_manifest," in failure_of(
        history.materialize(["selection"], ("00000", "00000"))
    )
    assert history.shards("selection") == SHARDS


def test_a_backfill_fails_only_the_stale_shards_and_a_refresh_turns_all_green(
    history, photos, monkeypatch
):
    text = STAGES[2]
    photos.spec["exports"]["filtered_shards"].pop("arrays")
    photos.configure(shard_size=2, image_embeddings={}, filters=[])
    history.refresh()
    for key in ("0000", "0002", "0004"):
        photos.edit_caption(key, "changed")
    backfill = history.materialize([text, "selection"], ("00000", "00003"))
    assert "photos/refresh for everything" in failure_of(backfill)
    assert history.failed(text) == SHARDS
    with monkeypatch.context() as patch:  # A run that fails outright takes a fresh shard with it.
        patch.setattr(Planner, "scan", lambda *_, **__: 1 / 0)
        history.materialize(["filtered_shards"], ("00003", "00003"))
    assert history.failed("filtered_shards") == ["00003"]

    history.refresh()
    assert [history.failed(asset) for asset in (text, "selection", "filtered_shards")] == [[]] * 3


def test_an_edit_to_a_local_model_makes_its_shards_unsynced(history, photos, models):
    shutil.copytree(models.dino, photos / "model")
    photos.configure(text_embeddings={}, image_embeddings={"dino": {"model": "model"}}, filters=[])
    history.refresh()
    config = json.loads((photos / "model/config.json").read_text())
    photos.write("model/config.json", json.dumps(config | {"hidden_act": "relu"}))
    assert history.unsynced(STAGES[4]) == photos.plan()["stale_shards"] == SHARDS


def fail_on(monkeypatch, shard, errors):
    """Make dino's build of `shard` raise each of `errors` in turn. Returns the shards tried."""
    build, tried = EmbedStage.build, []

    def failing(self, unit, *rest):
        if self.encoder == "dino":
            tried.append(unit.name)
            if unit.name == shard and errors:
                raise errors.pop(0)
        build(self, unit, *rest)

    monkeypatch.setattr(EmbedStage, "build", failing)
    return tried


@pytest.mark.parametrize("shards_per_run", [1, 100])
def test_a_failure_leaves_the_other_shards_recorded_and_a_mistake_is_not_retried(
    history, photos, monkeypatch, shards_per_run
):
    photos.configure(compute={"shards_per_run": shards_per_run})
    tried = fail_on(monkeypatch, "00001", [PipelineError("Fix the file.")])
    assert "Fix the file." in failure_of(history.materialize(["refresh"]))
    assert sorted(tried) == SHARDS
    assert history.shards("preprocessed_hdf5") == SHARDS
    assert history.shards(STAGES[4]) == history.shards("filtered_shards") == ["00000", "00002"]


def test_a_passing_fault_is_retried(history, monkeypatch):
    tried = fail_on(monkeypatch, "00001", [OSError(errno.ESTALE, "Stale file handle")])
    history.refresh()
    assert sorted(tried) == ["00000", "00001", "00001", "00002"]
    for asset in STAGES:
        assert sorted(history.shards(asset)) == SHARDS


def test_an_empty_history_over_a_built_store_records_every_shard_and_computes_nothing(
    history, photos, monkeypatch
):
    photos.run()
    tried = fail_on(monkeypatch, None, [])
    history.refresh()
    assert tried == []
    for asset in STAGES:
        assert history.shards(asset) == SHARDS
    assert history.metadata(STAGES[4], "00000")["rows reused"] == 3


@pytest.mark.parametrize("partitioned", [True, False])
def test_a_users_own_asset_runs_after_the_export(history, photos, partitioned):
    ours, seen = history.definitions(), []
    shards = ours.resolve_asset_graph().get(history.key("filtered_shards")).partitions_def

    @dg.asset(
        deps=[history.key("filtered_shards")],
        partitions_def=shards if partitioned else None,
        backfill_policy=dg.BackfillPolicy.single_run() if partitioned else None,
    )
    def training_run() -> None:
        seen.append(len(read_tars(photos / "shards")))

    merged = dg.Definitions.merge(ours, dg.Definitions([training_run]))
    history.materialize(["source_scan"])
    assert history.materialize([*STAGES, training_run.key], ("00000", "00002"), merged).success
    assert seen == [8]


def test_the_compute_resource_is_set_from_run_config(history, monkeypatch):
    from embedding_assets.encoders.base import Encoder

    used, load = [], Encoder.load
    monkeypatch.setattr(
        Encoder, "load", lambda self, c, compute: used.append(compute) or load(self, c, compute)
    )
    config = {
        "resources": {"compute": {"config": {"device": "cpu", "batch_size": 2, "workers": 3}}}
    }
    assert history.materialize(["refresh"], run_config=config).success
    assert {(c.device, c.batch_size, c.workers) for c in used} == {("cpu", 2, 3)}


def test_a_long_shard_writes_progress_lines(history, monkeypatch):
    monkeypatch.setattr("embedding_assets.orchestration.steps._LOG_SECONDS", 0)
    history.refresh()
    lines = [
        e.user_message
        for run in history.instance.get_runs()
        for e in history.instance.all_logs(run.run_id)
    ]
    assert "image_embeddings/dino, shard 00002: 2 of 2 done." in lines


def test_the_checks_pass_after_a_refresh_and_fail_when_they_should(history, photos):
    def checks():
        result = (
            history.definitions()
            .resolve_job_def("photos_checks")
            .execute_in_process(instance=history.instance)
        )
        return {check.check_name: check.passed for check in result.get_asset_check_evaluations()}

    history.refresh()
    assert checks() == {
        "every_row_accounted_for": True,
        "failure_share_within_limit": True,
        "export_complete": True,
    }
    photos.write("img/0000.jpg", "")
    photos.run()
    (photos / "shards/00001.tar").unlink()
    (photos / "store/selection/00002.parquet").unlink()
    assert checks() == {
        "every_row_accounted_for": False,
        "failure_share_within_limit": False,
        "export_complete": False,
    }


def test_an_export_that_spans_shards_is_one_asset_built_after_them(history, photos):
    photos.spec["exports"]["filtered_shards"]["repack"] = 5
    photos.configure()
    history.refresh()
    assert history.shards("filtered_shards") == [None]
    assert len(read_tars(photos / "shards")) == 8
    history.refresh()
    assert history.shards("filtered_shards") == [None]


def test_dataset_is_unsynced_after_a_backfill_of_one_asset_and_after_a_changed_option(photos):
    history = History(photos)
    with history.instance:
        history.refresh()
        assert history.unsynced("dataset") == []
        photos.edit_caption("0001", "another caption")
        history.materialize(["raw_manifest"], ("00000", "00000"))
        assert history.unsynced("dataset") != []

        history.refresh()
        assert history.unsynced("dataset") == []
        photos.configure(filters=[photos.spec["filters"][0] | {"threshold": -0.999}])
        assert history.unsynced("dataset") != []
        history.refresh()
        assert history.unsynced("dataset") == []
