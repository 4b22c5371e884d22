"""Dagster's history in real PostgreSQL, with the dagster.yaml that the manual gives."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.kit.dagster import CHECKOUT, History, free_port, started, wait_for
from tests.kit.project import computed

pytestmark = pytest.mark.services


@pytest.fixture
def database(tmp_path, monkeypatch):
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    assert initdb, "Install PostgreSQL."
    programs, port = Path(initdb).resolve().parent, str(free_port())
    account = {"user": "postgres", "cwd": "/"} if os.geteuid() == 0 else {}  # It refuses root.
    with tempfile.TemporaryDirectory() as folder:
        if account:
            shutil.chown(folder, "postgres")
        subprocess.run(
            [initdb, "-U", "postgres", "-A", "trust", "-E", "UTF8", folder],
            check=True,
            capture_output=True,
            **account,
        )
        server = [programs / "postgres", "-D", folder, "-h", "127.0.0.1", "-p", port, "-k", folder]
        url = f"postgresql://postgres@127.0.0.1:{port}/postgres"

        def query(sql):
            return subprocess.run(
                [programs / "psql", url, "-Atc", sql], capture_output=True, text=True
            ).stdout.strip()

        with started(server, tmp_path / "postgres.log", **account) as process:
            wait_for(lambda: query("select 1"), "PostgreSQL")
            monkeypatch.setenv("DAGSTER_POSTGRES_URL", url)
            yield query
            process.send_signal(2)  # Its sessions leave its process group, so it must end them.
            process.wait()


def test_the_pipeline_runs_with_its_history_in_postgres(photos, database, tmp_path):
    (settings,) = re.findall(
        r"```yaml\n(storage:.*?)```", (CHECKOUT / "docs/scaling.md").read_text(), re.DOTALL
    )
    home = History(photos, tmp_path / "home", settings)
    recorded = (
        "select string_agg(partition, ',' order by id) from event_logs "
        "where dagster_event_type = 'ASSET_MATERIALIZATION' and asset_key like '%dino%'"
    )
    with home.instance:
        assert (
            photos.command("run", "pipeline.yaml", "--json", env=home.environment).json()["kept"]
            == 8
        )
        assert database(recorded) == "00000,00001,00002"
        photos.edit_caption("0004", "edited")
        result = photos.command("run", "pipeline.yaml", "--json", env=home.environment).json()
        assert computed(result)["clip_text/caption"] == 1
        assert database(recorded) == "00000,00001,00002,00001"
        assert home.instance.event_log_storage.get_concurrency_info("gpu").slot_count == 1
    assert not (tmp_path / "home/history").exists()
