"""Dagster's own command line and daemon, as real processes."""

import json
import os
import re
import runpy
import signal
import subprocess
import sys

import dagster as dg
import pytest
import yaml

from tests.dagster_use.conftest import SHARDS, STAGES, WHOLES, without_models
from tests.kit.dagster import CHECKOUT, PROGRAMS, started, wait_for
from tests.kit.data import read_tars

MODULE = ["-m", "embedding_assets.definitions"]
MANUAL = (CHECKOUT / "docs/dagster.md").read_text()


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
@pytest.mark.parametrize("program", ["dagster asset materialize", "dg launch"])
def test_the_documented_commands_work_as_written(home, photos, program):
    scan, one_shard, some_assets, refresh = re.findall(rf"^{program} -m .*", MANUAL, re.MULTILINE)
    shell(scan, home)
    assert home.instance.get_dynamic_partitions("photos_shards") == SHARDS
    shell(one_shard, home)
    assert [home.shards(asset) for asset in STAGES] == [["00000"]] * len(STAGES)
    assert set(read_tars(photos / "shards")) == {"0000", "0001", "0002"}
    shell(some_assets, home)
    assert (home.shards("preprocessed_hdf5"), home.shards("selection")) == (SHARDS, ["00000"])
    shell(refresh, home)
    assert home.shards("filtered_shards") == SHARDS


@pytest.mark.slow
def test_a_project_scaffolded_with_dg_loads_the_component_and_materialises_it(
    home, photos, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(photos / "src"), prepend=os.pathsep)  # As if installed.
    without_models(photos).write(
        "pyproject.toml",
        '[project]\nname = "mine"\nversion = "1"\n'
        '[tool.dg]\ndirectory_type = "project"\n[tool.dg.project]\nroot_module = "mine"\n',
    )
    photos.write("src/mine/__init__.py", "")
    photos.write("src/mine/defs/__init__.py", "")
    photos.write(
        "src/mine/definitions.py",
        "import pathlib, dagster as dg\n"
        "defs = dg.Definitions.merge(\n"
        "    dg.load_from_defs_folder(path_within_project=pathlib.Path(__file__).parent),\n"
        "    dg.Definitions(resources={'compute': 'our own'}),\n"
        ")\n",
    )
    scaffold, launch = re.search(r"^(dg scaffold .*)\n(.*)", MANUAL, re.MULTILINE).groups()
    shell(scaffold, home)
    (shown,) = re.findall(r"```yaml\n(type: .*?)```", MANUAL, re.DOTALL)
    written = photos / "src/mine/defs/photos/defs.yaml"
    assert yaml.safe_load(written.read_text()) == yaml.safe_load(shown.replace("captions", ""))
    written.write_text(shown)
    shell(launch, home)
    assert len(read_tars(photos / "shards")) == home.metadata("dataset")["kept"] == 8
    assert "dagster/input_data_version/captions" in home.records("refresh")[-1].tags


@pytest.fixture
def daemon(home, photos, tmp_path):
    def start(*code):
        command = [PROGRAMS / "dagster-daemon", "run", *(code or MODULE)]
        return started(command, tmp_path / "daemon.log", cwd=photos.root, env=home.environment)

    return start


def ticks_of(instance, name):
    """A schedule's or a sensor's finished ticks, oldest first."""
    states = [state for state in instance.all_instigator_state() if state.instigator_name == name]
    ticks = (t for s in states for t in instance.get_ticks(s.instigator_origin_id, s.selector_id))
    return [tick for tick in ticks if tick.status.value != "STARTED"][::-1]


@pytest.mark.slow
def test_the_manuals_project_runs_in_order_and_then_follows_its_table_under_a_daemon(
    home, photos, daemon
):
    """Its definitions name no executor, so this is Dagster's multiprocess one."""
    photos.configure(schedule={"cron": "* * * * *"})
    photos.write("definitions.py", re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1])
    (photos / "photos.csv").rename(photos / "catalogue.csv")
    instance = home.instance

    def events(*path):
        return instance.fetch_materializations(dg.AssetKey(path), 99, ascending=True).records

    def write_the_table():
        captions = runpy.run_path(photos / "definitions.py")["captions"]
        dg.materialize([captions], instance=instance)

    shell(re.search(r"^dagster asset materialize -f .*", MANUAL, re.MULTILINE)[0], home)
    order = [["captions"], *(home.key(a).path for a in (*STAGES[::6], "dataset")), ["training"]]
    times = [events(*path)[-1].timestamp for path in order]
    assert times == sorted(times)
    assert events("training")[0].asset_materialization.metadata["tars"].value == 3
    assert [home.shards(asset) for asset in STAGES] == [SHARDS] * len(STAGES)

    write_the_table()
    before = instance.get_runs_count()
    with daemon("-f", "definitions.py"):
        wait_for(lambda: ticks_of(instance, "photos_schedule"), "the schedule")
        wait_for(lambda: ticks_of(instance, "follow"), "the automation condition")
        unchanged = ticks_of(instance, "photos_schedule")[0]
        assert unchanged.skip_reason == "All 3 shards are up to date."
        assert (instance.get_runs_count(), len(home.records("dataset"))) == (before, 1)

        photos.add(2)
        photos.edit_caption("0001", "an edited caption")
        photos.write("catalogue.csv", (photos / "photos.csv").read_text())
        write_the_table()
        wait_for(lambda: len(events("training")) > 1, "the training run", 420)
        seen = len(ticks_of(instance, "follow"))
        wait_for(lambda: len(ticks_of(instance, "follow")) > seen, "its next evaluation")
    assert sum(len(tick.run_ids) for tick in ticks_of(instance, "follow")) == 1
    assert events("training")[-1].asset_materialization.metadata["tars"].value == 4
    assert sorted(home.shards("filtered_shards")[3:]) == ["00000", "00002", "00003"]
    assert home.metadata("text_embeddings/clip_text", "00000")["rows computed"] == 1
    assert home.metadata("image_embeddings/dino", "00000")["rows computed"] == 0
    assert read_tars(photos / "shards")["0001"]["txt"] == b"an edited caption"


@pytest.mark.slow
def test_a_backfill_of_every_asset_records_each_shard_once_though_some_are_fresh(
    home, photos, daemon
):
    from dagster._core.execution.backfill import BulkActionStatus, PartitionBackfill

    home.materialize(["source_scan"])
    assert home.materialize(STAGES, ("00001", "00001")).success
    backfill = PartitionBackfill.from_asset_partitions(
        "all",
        home.definitions().resolve_asset_graph(),
        partition_names=SHARDS,
        asset_selection=list(map(home.key, [*WHOLES, *STAGES])),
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
    assert sorted(home.shards("filtered_shards")[1:]) == SHARDS
    assert len(read_tars(photos / "shards")) == home.metadata("dataset")["kept"] == 8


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
        "import socket; socket.gethostname = lambda: 'another-host'\n"
        "from embedding_assets.orchestration import recovery\n"
        "recovery._WATCH_SECONDS, recovery._EXPIRY_SECONDS = 0.5, 5\n"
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
    ids=["ours, on another host", "dagsters, on this one"],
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
