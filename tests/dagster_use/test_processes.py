"""Dagster's own command line and daemon, as real processes."""

import json
import os
import re
import signal
import subprocess
import sys

import dagster as dg
import pytest

from tests.dagster_use.conftest import SHARDS, STAGES
from tests.kit.dagster import CHECKOUT, PROGRAMS, started, wait_for
from tests.kit.data import read_tars

MODULE = ["-m", "embedding_assets.definitions"]


def shell(line, home):
    done = subprocess.run(
        line,
        shell=True,
        cwd=home.project.root,
        env=home.environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr[-5000:]


@pytest.mark.slow
def test_materialising_refresh_on_an_empty_home_builds_everything(home, photos):
    shell(
        "dagster asset materialize -m embedding_assets.definitions --select 'photos/refresh'", home
    )
    assert len(read_tars(photos / "shards")) == 8
    for asset in STAGES:
        assert home.shards(asset) == SHARDS
        assert len(set(home.versions(asset).values())) == 3


@pytest.mark.slow
@pytest.mark.parametrize("program", ["dagster asset materialize", "dg launch"])
def test_the_documented_commands_work_as_written(home, photos, program):
    manual = (CHECKOUT / "docs/dagster.md").read_text()
    scan, one_shard, some_assets, refresh = re.findall(rf"^{program} .*", manual, re.MULTILINE)
    shell(scan, home)
    assert home.instance.get_dynamic_partitions("photos_shards") == SHARDS
    shell(one_shard, home)
    assert [home.shards(asset) for asset in STAGES] == [["00000"]] * len(STAGES)
    assert set(read_tars(photos / "shards")) == {"0000", "0001", "0002"}
    shell(some_assets, home)
    assert (home.shards("preprocessed_hdf5"), home.shards("selection")) == (SHARDS, ["00000"])
    shell(refresh, home)
    assert home.shards("filtered_shards") == SHARDS


@pytest.fixture
def daemon(home, photos, tmp_path):
    def start():
        command = [PROGRAMS / "dagster-daemon", "run", *MODULE]
        return started(command, tmp_path / "daemon.log", cwd=photos.root, env=home.environment)

    return start


def ticks_of(instance):
    """The schedule's finished ticks, oldest first."""
    states = instance.all_instigator_state()
    ticks = (
        instance.get_ticks(states[0].instigator_origin_id, states[0].selector_id) if states else []
    )
    return [tick for tick in reversed(ticks) if tick.status.value != "STARTED"]


@pytest.mark.slow
def test_the_schedules_next_tick_runs_exactly_the_affected_shards_and_the_one_after_skips(
    home, photos, daemon
):
    photos.configure(schedule={"cron": "* * * * *"})
    home.refresh()
    photos.add(2)
    photos.edit_caption("0001", "an edited caption")
    with daemon():
        wait_for(
            lambda: any(
                t.skip_reason == "All 4 shards are up to date." for t in ticks_of(home.instance)
            ),
            "a tick with nothing to do",
            420,
        )
    first, *later = ticks_of(home.instance)
    runs = [home.instance.get_run_by_id(run_id) for run_id in first.run_ids]
    assert [run.status for run in runs] == [dg.DagsterRunStatus.SUCCESS] * 2
    assert {tick.status.value for tick in later} == {"SKIPPED"}
    assert sorted(home.shards("filtered_shards")[3:]) == ["00000", "00002", "00003"]
    assert home.metadata("text_embeddings/clip_text", "00000")["rows computed"] == 1
    assert home.metadata("image_embeddings/dino", "00000")["rows computed"] == 0
    assert read_tars(photos / "shards")["0001"]["txt"] == b"an edited caption"


@pytest.mark.slow
def test_a_backfill_over_all_partitions_succeeds_when_some_are_fresh(home, photos, daemon):
    from dagster._core.execution.backfill import BulkActionStatus, PartitionBackfill

    home.materialize(["source_scan"])
    assert home.materialize(STAGES, ("00001", "00001")).success
    backfill = PartitionBackfill.from_asset_partitions(
        "all",
        home.definitions().resolve_asset_graph(),
        partition_names=SHARDS,
        asset_selection=list(map(home.key, STAGES)),
        backfill_timestamp=dg._time.get_current_timestamp(),
        tags={},
        dynamic_partitions_store=home.instance,
        all_partitions=False,
        title=None,
        description=None,
        run_config=None,
    )
    home.instance.add_backfill(backfill)
    with daemon():
        wait_for(
            lambda: home.instance.get_backfill("all").status != BulkActionStatus.REQUESTED,
            "the backfill",
            420,
        )
    assert home.instance.get_backfill("all").status == BulkActionStatus.COMPLETED_SUCCESS
    assert home.metadata(STAGES[4], "00001")["rows computed"] == 0
    assert len(read_tars(photos / "shards")) == 8


STALLING = """
import sys, time
from pathlib import Path
from embedding_assets.stages.embed import EmbedStage

def stall(*_):
    Path("holding").touch()
    time.sleep(600)

EmbedStage.build = stall
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "victim",
    [
        "from embedding_assets.cli import main; sys.argv[1:] = ['run', 'pipeline.yaml']; main()",
        "from dagster._cli import main; sys.argv[1:] = "
        + json.dumps(
            [
                "asset",
                "materialize",
                *MODULE,
                "--select",
                "photos/raw_manifest*",
                "--partition",
                "00000",
            ]
        )
        + "; main()",
    ],
    ids=["ours", "dagsters"],
)
def test_the_next_run_goes_ahead_after_the_gpu_slots_holder_is_killed(
    home, photos, tmp_path, victim
):
    home.materialize(["source_scan"])
    command = [sys.executable, "-c", STALLING + victim]
    with started(
        command, tmp_path / "victim.log", cwd=photos.root, env=home.environment
    ) as process:
        wait_for((photos / "holding").exists, "the run to take the slot")
        os.kill(process.pid, signal.SIGKILL)
    slots = home.instance.event_log_storage.get_concurrency_info
    assert slots("gpu").active_slot_count == 1

    assert (
        photos.command("run", "pipeline.yaml", "--json", env=home.environment).json()["kept"] == 8
    )
    assert slots("gpu").active_slot_count == 0
    assert all(run.is_finished for run in home.instance.get_runs())
