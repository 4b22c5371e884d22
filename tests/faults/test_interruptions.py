"""A run that is stopped in mid-shard keeps the rows that it had finished."""

import signal

import pytest

from tests.kit.data import csv_text
from tests.kit.project import computed

ENCODER = """
import os
import signal
import time
from pathlib import Path

from embedding_assets.plugins import TextEncoder

# A shell starts a background job with Ctrl-C ignored, and the tests may be one.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


class Stopped(TextEncoder):
    def encode(self, model, texts):
        if "text 30" in texts and (stop := Path(__file__).with_name("stop")).exists():
            number, victim = stop.read_text().split()
            stop.unlink()
            os.kill(os.getpid() if victim == "server" else os.getppid(), int(number))
            time.sleep(60)
        return [[float(text.split()[1])] for text in texts]
"""
# With no wait between checkpoints, a kill loses only the batches in flight.
EAGER = "from embedding_assets.store import column_update\ncolumn_update._CHECKPOINT_SECONDS = 0\n"
BATCH, IN_FLIGHT = 2, 5


@pytest.mark.parametrize(
    ("fault", "how"),
    [
        (signal.SIGKILL, "array"),
        (signal.SIGKILL, "server"),
        (signal.SIGTERM, "array"),
        (signal.SIGINT, "array"),
        pytest.param(signal.SIGTERM, "dagster", marks=pytest.mark.slow),
    ],
)
def test_only_the_batches_in_flight_are_lost(project, monkeypatch, fault, how):
    project.write("t.csv", csv_text([{"id": n, "text": f"text {n}"} for n in range(10, 50)]))
    project.write("stopped.py", EAGER * ((fault, how) == (signal.SIGKILL, "array")) + ENCODER)
    project.write("stop", f"{int(fault)} {how}")
    project.configure(
        source={"kind": "table", "path": "t.csv", "key": "id", "texts": {"caption": "text"}},
        text_embeddings={"it": {"kind": "stopped:Stopped"}},
        compute={"batch_size": BATCH},
    )
    flags = ["--job-offset=0", "--job-count=1"] * (how != "dagster")
    call = project.command("run", "pipeline.yaml", *flags)
    assert call.status != 0
    assert "Traceback" not in call.err
    assert ("A model server's process ended unexpectedly" in call.err) == (how == "server")

    # Loading the plugin here may set the constant, which must not outlast this test.
    monkeypatch.setattr("embedding_assets.store.column_update._CHECKPOINT_SECONDS", 20)
    plan = project.plan()["columns"]["it/caption"]
    assert 20 <= plan["computed"] <= 20 + BATCH * IN_FLIGHT
    assert plan["why"].endswith("left by an interrupted run")
    assert computed(project.run()) == {"it/caption": plan["computed"]}
    data = project.data()
    assert [data.get(str(n), "it/caption")[0] for n in range(10, 50)] == list(range(10, 50))
    assert project.cli("verify", "pipeline.yaml").status == 0


def test_checkpoints_change_no_result(photos, monkeypatch):
    photos.configure(compute={"batch_size": 1})
    photos.write("img/0001.jpg", b"not an image")
    monkeypatch.setattr("embedding_assets.store.column_update._CHECKPOINT_SECONDS", 0)
    assert photos.run()["kept"] == 7
    assert len(list(photos.root.glob("store/embeddings/dino/image/*/*.h5"))) == 7
    tars = {path.name: path.read_bytes() for path in (photos / "shards").iterdir()}
    monkeypatch.undo()
    photos.spec["exports"]["filtered_shards"]["path"] = "again"
    photos.configure(store="other").run()
    assert {path.name: path.read_bytes() for path in (photos / "again").iterdir()} == tars
