"""Worker processes and model servers give what one process gives, and end with their run."""

import os
import signal
import subprocess
import sys
from collections import Counter

import psutil
import pyarrow.parquet as pq
import pytest

from embedding_assets.core.errors import PipelineError, ProcessEndedError
from embedding_assets.execution import host
from embedding_assets.execution.scheduler import Scheduler
from embedding_assets.orchestration.provenance import Recorder
from embedding_assets.scan import rows
from embedding_assets.sources.base import ImageReader
from tests.faults.outputs import Everything, copy_of, results
from tests.kit.dagster import CHECKOUT, History, wait_for
from tests.kit.data import csv_text, jpeg, tar_bytes
from tests.kit.project import computed

PLUGINS = """
import os
import sys
import time
from pathlib import Path

from embedding_assets.core.errors import PipelineError
from embedding_assets.plugins import Filter, TextEncoder

HERE = Path(__file__).parent


class Number(TextEncoder):
    def encode(self, model, texts):
        if "fatal 7" in texts and (order := HERE / "server order").exists():
            order.unlink()
            os.kill(os.getpid(), 9)
        with (HERE / "encoded").open("a") as log:
            log.write("".join(f"{text}\\n" for text in texts))
        return [[float(text.split()[1])] for text in texts]


class Watch(Filter):
    def score(self, sample):
        (HERE / f"worker {os.getpid()}").write_text(str("torch" in sys.modules))
        if sample.key == "25" and (order := HERE / "order").exists():
            what = order.read_text()
            order.unlink()
            if what == "die":
                os.kill(os.getpid(), 9)
            if what == "refuse":
                raise PipelineError("The filter refuses.")
            time.sleep(600)
        return 1.0
"""


@pytest.fixture
def in_processes(monkeypatch):
    monkeypatch.setattr(host, "_IMAGES_WORTH_PROCESSES", 0)
    monkeypatch.setattr(rows, "_WORK_WORTH_PROCESSES", 0)
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.fixture
def numbers(project):
    """Forty rows in four shards. Every shard holds the same ten texts."""
    project.write("t.csv", csv_text([{"id": n, "text": f"text {n % 10}"} for n in range(10, 50)]))
    project.write("watching.py", PLUGINS)
    return project.configure(
        source={"kind": "table", "path": "t.csv", "key": "id", "texts": {"caption": "text"}},
        shard_size=10,
        text_embeddings={"it": {"kind": "watching:Number"}},
        filters=[{"kind": "watching:Watch", "threshold": 0}],
        exports={"out": {"kind": "parquet", "path": "out", "arrays": {"v": "it/caption"}}},
        compute={"workers": 2},
    )


def assert_whole(numbers):
    data = numbers.data()
    assert [data.get(str(n), "it/caption")[0] for n in range(10, 50)] == list(range(10)) * 4
    assert len(list(numbers.root.glob("out/*.parquet"))) == 4
    assert numbers.cli("verify", "pipeline.yaml").status == 0


def test_every_export_is_the_same_as_from_one_process(tmp_path, models, in_processes):
    apart = Everything(tmp_path / "apart", models).configure(compute={"workers": 2})
    alone = copy_of(apart, tmp_path / "alone").configure(compute={"workers": 1})
    for _ in ("first run", "after edits"):
        assert computed(apart.run()) == computed(alone.run())
        assert results(apart) == results(alone)
        apart.edit()
        alone.edit()


def test_plugins_run_in_workers_without_torch_and_no_text_is_encoded_twice(numbers, in_processes):
    assert computed(numbers.run()) == {"it/caption": 10}

    assert sorted((numbers / "encoded").read_text().replace("a photo\n", "").splitlines()) == [
        f"text {n}" for n in range(10)
    ]
    workers = {
        int(path.name.split()[1]): path.read_text() for path in numbers.root.glob("worker *")
    }
    assert (list(workers.values()), os.getpid() in workers) == (["False", "False"], False)
    assert_whole(numbers)


@pytest.mark.parametrize(
    ("order", "error", "message"),
    [
        ("die", ProcessEndedError, "A worker's process ended unexpectedly"),
        ("refuse", PipelineError, "The filter refuses"),
    ],
)
def test_a_worker_that_dies_or_raises_loses_only_its_shard(
    numbers, in_processes, order, error, message
):
    numbers.write("order", order)
    with pytest.raises(error, match=message):
        numbers.run()
    assert len(list(numbers.root.glob("out/*.parquet"))) == 3

    assert computed(numbers.run()) == {"it/caption": 0}
    assert_whole(numbers)


def test_a_model_server_that_is_killed_fails_no_sample(numbers, in_processes):
    numbers.write("t.csv", (numbers / "t.csv").read_text().replace("47,text 7", "47,fatal 7"))
    numbers.write("server order", "die")
    with pytest.raises(ProcessEndedError, match="A model server's process ended unexpectedly"):
        numbers.run()

    # Which of the other shards had their answers in time varies, so count what the store lacks.
    receipts = numbers.root.glob("store/embeddings/it/caption/*/*.parquet")
    items = (item for path in receipts for item in pq.read_table(path).to_pylist())
    stored = {item["digest"] for item in items if item["state"] == "done"}

    result = numbers.run()

    assert len(stored) <= 10
    assert (result["kept"], computed(result)) == (40, {"it/caption": 11 - len(stored)})
    assert_whole(numbers)


@pytest.mark.slow
def test_workers_and_servers_end_when_the_driver_is_killed(numbers):
    numbers.write("order", "hang")
    program = (
        "from embedding_assets.execution import host; host._IMAGES_WORTH_PROCESSES = 0; "
        "from embedding_assets.cli import main; main()"
    )
    arguments = "run", numbers.file, "--job-offset=0", "--job-count=1"
    with subprocess.Popen([sys.executable, "-c", program, *arguments], cwd=CHECKOUT) as driver:
        wait_for(lambda: not (numbers / "order").exists(), "the filter")
        children = psutil.Process(driver.pid).children()
        driver.send_signal(signal.SIGKILL)

    def has_ended(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(children) == 3
    wait_for(lambda: all(map(has_ended, children)), "the children's end", 30)
    numbers.run()
    assert_whole(numbers)


def test_tars_that_are_scanned_in_processes_give_the_same_samples(project, in_processes):
    for tar in range(3):
        files = {f"{tar}{n}.jpg": jpeg(n) for n in range(4)}
        project.write(f"in/{tar}.tar", tar_bytes(files | {f"{tar}0.txt": b"a caption"}))
    tables = []
    for workers in (2, 1):
        source = {"kind": "webdataset", "path": "in/*.tar"}
        project.configure(
            source=source, store=f"store{workers}", compute={"workers": workers}
        ).run()
        tables.append(project.data().table())
    assert (len(tables[0]), tables[0].equals(tables[1])) == (12, True)


def test_a_shard_reads_each_image_once_for_all_its_stages(photos, monkeypatch):
    with photos.graph() as graph:  # The first scan looks at a few images, to see their format.
        Scheduler(graph).scan()
    reads, read = Counter(), ImageReader.read
    monkeypatch.setattr(ImageReader, "read", lambda *a: reads.update([a[1].path]) or read(*a))
    assert photos.configure(preprocess={"cache_pixels": False}).run()["kept"] == 8
    assert list(reads.values()) == [1] * 8


def test_many_shards_are_recorded_by_another_process(numbers, in_processes, monkeypatch):
    monkeypatch.setattr(Recorder, "report", None)  # In this process only.
    assert numbers.configure(shard_size=3).cli("run", "pipeline.yaml").status == 0

    history = History(numbers, numbers / "dagster_home")
    with history.instance:
        for asset in ("raw_manifest", "text_embeddings/it", "selection", "out"):
            assert (len(history.versions(asset)), history.unsynced(asset)) == (14, [])
