"""The Ray engine, on a real cluster of two nodes."""

import json
import os
import signal
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from embedding_assets.orchestration import internals
from tests.kit.dagster import History, started, wait_for
from tests.kit.data import jpeg, read_tars
from tests.kit.hanging import has_ended, hung_process, with_a_hanging_encoder
from tests.kit.project import Photos, computed
from tests.published.web import Links, Web

pytestmark = pytest.mark.services

# An encoder of a user's own, which leaves a line for each load and can hang once.
WITNESS = """
import os, time
from pathlib import Path
from embedding_assets import plugins

class Witness(plugins.TextEncoder):
    folder: str

    def load(self, device):
        import ray

        node = ray.get_runtime_context().get_node_id()
        with open(Path(self.folder, "loads"), "a") as log:
            log.write(f"{node} {os.getpid()} {ray.get_gpu_ids()}\\n")

    def encode(self, model, texts):
        hang = Path(self.folder, "hang")
        if "photo number 9" in texts and hang.exists() and not hang.read_text():
            hang.write_text(str(os.getpid()))
            time.sleep(600)
        while len(Path(self.folder, "loads").read_text().splitlines()) < 2:
            time.sleep(0.1)  # Or one worker could take every shard before the other is up.
        return [[len(text), 1.0] for text in texts]
"""


@pytest.fixture(scope="module")
def cluster():
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 2, "num_gpus": 1, "object_store_memory": 100 << 20}
    found = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        found.add_node(**node)
        found.wait_for_nodes()
        yield found
    finally:
        found.shutdown()


@pytest.fixture
def pair(tmp_path, models, cluster):
    """The same photos twice: built here, and set to run on the cluster."""
    near, far = (
        Photos(tmp_path / name, models, count=16, shard_size=2) for name in ("near", "far")
    )
    for project in (near, far):
        project.write("img/0003.jpg", "broken")
    near.run()
    far.write("witness.py", WITNESS)
    far.spec["text_embeddings"]["a_witness"] = {"kind": "witness:Witness", "folder": str(tmp_path)}
    return near, far.configure(compute={"engine": "ray", "address": cluster.address})


def assert_same_results(near, far):
    assert far.outcomes() == near.outcomes()
    ours, theirs = read_tars(far / "shards"), read_tars(near / "shards")
    assert len(ours) == len(theirs) == 15
    for key, sample in theirs.items():
        assert [ours[key][name] for name in ("jpg", "txt", "json")] == [
            sample[name] for name in ("jpg", "txt", "json")
        ]
        np.testing.assert_allclose(ours[key]["dino.npy"], sample["dino.npy"], atol=1e-5)
    assert far.cli("verify", "pipeline.yaml").status == 0


def loads(tmp_path):
    return [line.split(" ", 2) for line in (tmp_path / "loads").read_text().splitlines()]


def test_two_nodes_share_the_work_and_each_actor_loads_its_model_once(pair, tmp_path):
    near, far = pair
    far.spec["compute"]["shards_per_run"] = 4
    history = History(far.configure())
    history.refresh()
    assert_same_results(near, far)
    assert len(loads(tmp_path)) == len({node for node, *_ in loads(tmp_path)}) == 2
    for asset in ("preprocessed_hdf5", "image_embeddings/dino", "filtered_shards"):
        assert sorted(history.shards(asset)) == [f"{n:05d}" for n in range(8)]
    for asset in ("text_embeddings/clip_text", "image_embeddings/dino", "filtered_shards"):
        assert len({event.metadata["worker"].value for event in history.records(asset)}) == 2


def test_killing_a_worker_in_mid_run_loses_nothing(pair, tmp_path):
    near, far = pair
    (tmp_path / "hang").touch()

    def kill_the_worker_that_hangs():
        os.kill(int(wait_for((tmp_path / "hang").read_text, "the worker")), signal.SIGKILL)

    killer = threading.Thread(target=kill_the_worker_that_hangs)
    killer.start()
    result = far.run()
    killer.join()
    assert "A Ray worker died on shard 00004. Another takes it over." in result["warnings"]
    # The worker may have had other shards too, whose stored rows the next one reuses.
    assert sum(result["columns"]["a_witness/caption"].values()) == 16
    assert_same_results(near, far)


def test_a_worker_whose_cuda_context_has_died_is_replaced(pair, tmp_path):
    near, far = pair
    hang = "hang.write_text(str(os.getpid()))\n            time.sleep(600)\n"
    dies = (
        "hang.write_text(str(os.getpid()))\n"
        "        if hang.read_text() == str(os.getpid()):\n"
        "            raise RuntimeError('CUDA error: an illegal memory access was encountered')\n"
    )
    far.write("witness.py", WITNESS.replace(hang, dies))
    (tmp_path / "hang").touch()
    assert any("A Ray worker died" in warning for warning in far.run()["warnings"])
    assert_same_results(near, far)


def test_a_cancelled_run_ends_its_workers_and_frees_the_gpu_slot(photos, cluster, tmp_path):
    with_a_hanging_encoder(photos, compute={"engine": "ray", "address": cluster.address})
    photos.configure(shard_size=8).write("hang", "")
    home = History(photos, tmp_path / "home")
    command = [sys.executable, "-m", "embedding_assets", "run", "pipeline.yaml"]
    with (
        home.instance,
        started(command, tmp_path / "run.log", cwd=photos.root, env=home.environment) as process,
    ):
        hung = hung_process(photos)
        assert internals.claims(home.instance, "gpu").holding
        process.terminate()  # As Dagster's launchers cancel a run.
        process.wait(90)
        wait_for(lambda: has_ended(hung), "the worker's end")
        assert not internals.claims(home.instance, "gpu").holding
        assert all(run.is_finished for run in home.instance.get_runs())
        assert home.failed("raw_manifest") == []
    assert photos.run()["kept"] == 8


def test_workers_can_share_a_gpu(pair, tmp_path):
    near, far = pair
    far.spec["compute"] |= {"gpus_per_worker": 0.5}
    far.write("witness.py", WITNESS.replace("< 2:", "< 4:"))
    far.configure().run()
    assert sorted(Counter((node, gpus) for node, _, gpus in loads(tmp_path)).values()) == [2, 2]
    assert_same_results(near, far)


# Notes which GPUs its process was given, and which it can see.
SEER = """
import json, os, time
from pathlib import Path
from embedding_assets import plugins

class Seer(plugins.Filter):
    folder: str

    def score(self, sample):
        import ray

        given = ray.get_runtime_context().get_assigned_resources()
        seen = [given["CPU"], given.get("GPU", 0), os.environ.get("CUDA_VISIBLE_DEVICES")]
        with open(Path(self.folder, "seen"), "a") as log:
            log.write(json.dumps(seen) + "\\n")
        while Path(self.folder, "hold").exists():
            time.sleep(0.1)
        return 0
"""


def watched(project, **compute):
    project.write("seer.py", SEER)
    project.write("texts.csv", "text\na\nb\nc")
    return project.configure(
        source={"kind": "table", "path": "texts.csv", "texts": {"text": "text"}},
        shard_size=1,
        filters=[{"kind": "seer:Seer", "folder": str(project.root)}],
        compute={"engine": "ray", **compute},
    )


def seen(project):
    return [json.loads(line) for line in (project / "seen").read_text().splitlines()]


def test_a_worker_that_is_given_no_gpu_sees_none(project, cluster):
    watched(project, address=cluster.address, gpus_per_worker=0).run()
    assert seen(project) == [[2, 0, ""]] * 3


def run_scaled_to_zero(project, head_cpus, may_add=lambda: True, **compute):
    """Run on a cluster with no GPU node. As an autoscaler does, add one when Ray has a demand."""
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.cluster_utils import Cluster

    def gpu_is_wanted():
        demands = get_cluster_status(cluster.address).resource_demands.ray_task_actor_demand
        return any("GPU" in shape.bundle for demand in demands for shape in demand.bundles_by_count)

    memory = {"object_store_memory": 100 << 20}
    head = memory | {"num_cpus": head_cpus, "num_gpus": 0, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        watched(project, address=cluster.address, **compute)
        run = ThreadPoolExecutor().submit(project.command, "run", "pipeline.yaml")
        wait_for(lambda: run.done() or (gpu_is_wanted() and may_add()), "a demand for a GPU")
        cluster.add_node(num_cpus=3, num_gpus=1, **memory)
        (project / "hold").unlink(missing_ok=True)
        call = run.result()
    finally:
        cluster.shutdown()
    assert call.status == 0, call.err
    return " ".join(call.err.split())


@pytest.mark.parametrize(
    ("head_cpus", "compute"), [(1, {"device": "cuda"}), (0, {"gpus_per_worker": 1})]
)
def test_gpu_nodes_that_are_scaled_to_zero_are_asked_for(project, head_cpus, compute):
    said = run_scaled_to_zero(project, head_cpus, **compute)
    assert seen(project) == [[3, 1, "0"]] * 3
    assert "No Ray node has a GPU to give, so the autoscaler is asked for one." in said


def test_by_default_cpus_work_only_until_the_autoscaler_has_added_a_gpu(project):
    project.write("hold", "")
    said = run_scaled_to_zero(project, 1, (project / "seen").exists)
    assert seen(project) == [[1, 0, ""], [3, 1, "0"], [3, 1, "0"]]
    assert "Until then, workers use CPUs" in said


def test_a_workers_error_is_the_users_one_message(photos, cluster):
    photos.write("shards/00001.tar", "someone else's")
    call = photos.configure(compute={"engine": "ray", "address": cluster.address}).cli(
        "run", "pipeline.yaml"
    )
    assert call.status == 2
    assert call.err.splitlines()[-1].endswith(
        "set `existing: replace` on the export to replace such files."
    )
    assert "Traceback" not in call.err


def test_with_no_address_ray_starts_on_this_host_and_only_for_stale_shards(photos, monkeypatch):
    photos.configure(compute={"engine": "ray", "workers": 2})
    assert photos.command("run", "pipeline.yaml", "--json").json()["kept"] == 8
    monkeypatch.setattr("ray.init", None)
    assert set(computed(photos.run()).values()) == {0}


def test_workers_download_their_shards_and_a_later_run_retries(tmp_path, cluster):
    with Web() as web:
        links = Links(tmp_path / "links", web)
        links.add_photos(*range(6))
        web.serve("/4.jpg", {"status": 503}, jpeg(4))
        links.configure(compute={"engine": "ray", "address": cluster.address}).options(tries=1)
        assert links.run()["downloads"] == {"requested": 6, "to_retry": 1}
        assert links.run()["downloads"] == {"requested": 1, "to_retry": 0}
    assert links.images() == {str(n): jpeg(n) for n in range(6)}
