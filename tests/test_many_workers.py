"""Job arrays, and how a cluster is shared out."""

import json
import subprocess
import sys

import pytest

from embedding_assets.compute.options import Compute
from embedding_assets.compute.ray_pool import share_out
from embedding_assets.core.errors import PipelineError
from embedding_assets.scan import scan
from embedding_assets.scan.sharding import shard_size_for
from tests.kit.dagster import History
from tests.kit.data import read_tars
from tests.kit.project import Photos, computed


@pytest.mark.slow
def test_jobs_started_together_compute_each_row_once_and_a_plain_run_records_them(tmp_path, models):
    photos = Photos(tmp_path, models, count=14, shard_size=2)
    photos.spec["exports"]["one_file"] = {
        "kind": "embeddings_h5",
        "path": "all.h5",
        "arrays": {"v": "dino/image"},
    }
    command = [
        sys.executable,
        "-m",
        "embedding_assets",
        "run",
        photos.configure().file,
        "--json",
        "--job-count=3",
    ]
    jobs = [
        subprocess.Popen([*command, f"--job-offset={n}"], stdout=subprocess.PIPE) for n in range(3)
    ]
    results = [json.loads(job.communicate()[0]) for job in jobs]
    assert [set(computed(result).values()) for result in results] == [{6}, {4}, {4}]
    assert (
        len(read_tars(photos / "shards"))
        == sum(json.loads((photos / "shards/sizes.json").read_text()).values())
        == 14
    )
    assert not (photos / "dagster_home").exists()
    assert not (photos / "all.h5").exists()

    assert set(computed(photos.cli("run", "pipeline.yaml", "--json").json()).values()) == {0}
    assert (photos / "all.h5").exists()
    assert len(History(photos, photos / "dagster_home").shards("image_embeddings/dino")) == 7


def test_a_job_takes_the_scan_that_another_finished_while_it_waited(photos, monkeypatch):
    with photos.graph() as first, photos.graph() as second:
        lock = second.store.lock

        def overtaken(name, *rest):
            if name == "scan":
                scan.scan_source(first.pipeline, first.store, shared=True)
                photos.add(1)
            return lock(name, *rest)

        with monkeypatch.context() as patch:
            patch.setattr(second.store, "lock", overtaken)
            assert scan.scan_source(second.pipeline, second.store, shared=True).samples == 8
        assert scan.scan_source(second.pipeline, second.store, shared=True).samples == 9


@pytest.mark.parametrize(
    "flags", [["--job-offset=3", "--job-count=3"], ["--job-offset=0"], ["--job-count=2"]]
)
def test_wrong_job_flags_are_refused(photos, flags):
    call = photos.cli("run", "pipeline.yaml", *flags)
    assert (call.status, "--job-offset" in call.err) == (2, True)


GPU_HOST, CPU_HOST = {"CPU": 64, "GPU": 8}, {"CPU": 16}


@pytest.mark.parametrize(
    ("options", "nodes", "expected"),
    [
        ({}, [GPU_HOST], (8, 8, 1)),
        ({}, [CPU_HOST, GPU_HOST, GPU_HOST], (16, 8, 1)),
        ({"gpus_per_worker": 0.25}, [GPU_HOST], (32, 2, 0.25)),
        ({"workers": 2}, [GPU_HOST], (2, 32, 1)),
        ({"device": "cpu"}, [GPU_HOST, CPU_HOST], (2, 16, 0)),
        ({"workers": 4}, [{"CPU": 2}], (4, 0.5, 0)),
        ({"workers": 16}, [GPU_HOST], (16, 8, 1)),
        ({"address": "auto", "device": "cuda", "workers": 4}, [CPU_HOST], (4, 1, 1)),
    ],
)
def test_ray_workers_get_every_gpu_and_a_fair_share_of_cores(options, nodes, expected):
    assert share_out(Compute(**options), nodes) == expected


def test_asking_for_gpus_that_no_node_has_is_refused():
    with pytest.raises(PipelineError, match="No Ray node has a GPU"):
        share_out(Compute(gpus_per_worker=1), [CPU_HOST])


def test_a_gpu_as_the_device_of_workers_that_get_none_is_refused():
    with pytest.raises(PipelineError, match="leaves no GPU for the device 'cuda'"):
        share_out(Compute(gpus_per_worker=0, device="cuda"), [GPU_HOST])


def test_a_new_stores_shards_are_sized_by_their_work_and_their_number(photos, models):
    def sizes():
        return [shard_size_for(photos.graph().spec, n) for n in (20, 3_000_000, 200_000_000)]

    assert sizes() == [1000, 1000, 50_000]
    source = {"kind": "table", "path": "photos.csv", "texts": {"caption": "caption"}}
    photos.configure(source=source, image_embeddings={}, filters=[], exports={})
    assert sizes() == [20_000, 20_000, 50_000]
    photos.configure(text_embeddings={"states": {"model": models.clip, "output": "tokens"}})
    assert sizes() == [1000, 1000, 50_000]


def test_a_store_keeps_the_shard_size_that_it_began_with(project, models):
    project.write("texts.csv", "text\n" + "\n".join(f"row {number}" for number in range(1500)))
    project.configure(source={"kind": "table", "path": "texts.csv", "texts": {"text": "text"}})
    assert project.run()["shards"] == 1
    project.write("texts.csv", "text\n" + "\n".join(f"row {number}" for number in range(2500)))
    project.configure(text_embeddings={"states": {"model": models.clip, "output": "tokens"}})
    assert project.plan()["stale_shards"] == ["00000"]


def test_plan_warns_past_ten_thousand_partitions(project):
    project.write("texts.csv", "text\n" + "\n".join(f"row {number}" for number in range(10_001)))
    project.configure(
        source={"kind": "table", "path": "texts.csv", "texts": {"text": "text"}}, shard_size=1
    )
    assert "10,001 shards make Dagster slow" in project.cli("plan", "pipeline.yaml").err
    assert not project.configure(shard_size=2).cli("plan", "pipeline.yaml").err
