"""A Dagster home to look into, and Dagster's own processes."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from embedding_assets.orchestration.home import SETTINGS

PROGRAMS = Path(sys.executable).parent
CHECKOUT = Path(__file__).parent.parent.parent


def wait_for(condition, what, seconds=240):
    """The first true value of `condition()`. The limit only keeps a hang from lasting for ever."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.3)
    return value


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextlib.contextmanager
def started(command, log, **options):
    """A process in a group of its own, all of which is killed afterwards."""
    with open(log, "wb") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, start_new_session=True, **options
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(Path(log).read_text(errors="replace")[-6000:])


class History:
    """What Dagster has recorded of one project. Without a folder it is kept in memory."""

    def __init__(self, project, home=None, settings=SETTINGS):
        import dagster as dg

        self.project, self.home, self.options = project, home, {}
        if home is None:
            self.instance = dg.DagsterInstance.ephemeral()
        else:
            home.mkdir(exist_ok=True)
            (home / "dagster.yaml").write_text(settings)
            self.instance = dg.DagsterInstance.from_config(str(home))

    @property
    def environment(self):
        return os.environ | {
            "DAGSTER_HOME": str(self.home),
            "EMBEDDING_ASSETS_PIPELINES": str(self.project.file),
            "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}",
        }

    def key(self, asset):
        import dagster as dg

        return dg.AssetKey([self.project.spec["name"], *asset.split("/")])

    def definitions(self):
        from embedding_assets import build_definitions

        return build_definitions(self.project.file, **self.options)

    def materialize(self, assets, shards=None, definitions=None, tags=None, run_config=None):
        """One run in this process. `shards` is the first and the last."""
        job = (definitions or self.definitions()).resolve_implicit_global_asset_job_def()
        ends = zip(("start", "end"), shards or (), strict=False)
        return job.execute_in_process(
            {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}, **(run_config or {})},
            instance=self.instance,
            asset_selection=[self.key(a) if isinstance(a, str) else a for a in assets],
            tags={f"dagster/asset_partition_range_{end}": shard for end, shard in ends}
            | (tags or {}),
            raise_on_error=False,
        )

    def refresh(self):
        result = self.materialize(["refresh"])
        assert result.success, failure_of(result)
        return result

    def records(self, asset):
        """The asset's materialisations, oldest first."""
        found = self.instance.fetch_materializations(self.key(asset), 10_000, ascending=True)
        return [record.asset_materialization for record in found.records]

    def shards(self, asset):
        return [event.partition for event in self.records(asset)]

    def versions(self, asset):
        return {
            event.partition: event.tags["dagster/data_version"] for event in self.records(asset)
        }

    def metadata(self, asset, shard=None):
        latest = [event for event in self.records(asset) if event.partition == shard][-1]
        return {name: entry.value for name, entry in latest.metadata.items()}

    def failed(self, asset):
        """The shards that the UI shows as failed."""
        partitions = self.definitions().resolve_asset_graph().get(self.key(asset)).partitions_def
        shards = self.instance.get_dynamic_partitions(partitions.name)
        statuses = self.instance.get_status_by_partition(self.key(asset), shards, partitions)
        return [s for s in shards if statuses and statuses[s] and statuses[s].value == "FAILED"]

    def unsynced(self, asset):
        """The shards that the UI shows as unsynced."""
        graph, key = self.definitions().resolve_asset_graph(), self.key(asset)
        shards = self.instance.get_dynamic_partitions(f"{self.project.spec['name']}_shards")
        shards = shards if graph.get(key).is_partitioned else [None]
        return [s for s in shards if stale_status(self.instance, graph, key, s) != "FRESH"]


def stale_status(instance, graph, key, partition):
    """Asked of the resolver that the UI uses."""
    from dagster._core.definitions.data_version import CachingStaleStatusResolver
    from dagster._core.loader import LoadingContextForTest

    resolver = CachingStaleStatusResolver(instance, graph, LoadingContextForTest(instance))
    return resolver.get_status(key, partition).value


def failure_of(result):
    return " ".join(
        str(event.step_failure_data.error) for event in result.get_step_failure_events()
    )
