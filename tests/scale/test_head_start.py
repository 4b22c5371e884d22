"""On a first run the model starts while the scan goes on, and the scan's guards still hold."""

import threading

import pytest

from embedding_assets.scan import head_start
from embedding_assets.scan.parts import PartReader
from embedding_assets.stages.embed import EmbedStage
from tests.kit.dagster import History, failure_of
from tests.kit.data import read_tars
from tests.kit.project import computed
from tests.safe.kit import TARS
from tests.scale.kit import Files, numbered, vector


@pytest.fixture
def slow_scan(monkeypatch):
    """The last file cannot be read until the model has finished a shard."""
    encoded, read, build = threading.Event(), PartReader.read, EmbedStage.build

    def read_in_turn(reader, name, *rest):
        assert name != "3.parquet" or encoded.wait(120)
        return read(reader, name, *rest)

    monkeypatch.setattr(head_start, "_QUICK_SCAN_SECONDS", 0)
    monkeypatch.setattr(PartReader, "read", read_in_turn)
    monkeypatch.setattr(EmbedStage, "build", lambda *given: (build(*given), encoded.set()))


def test_the_first_shards_are_encoded_once_and_end_as_in_any_run(tmp_path, slow_scan):
    project = Files(tmp_path, numbered(4, 5), shard_size=4, exports=TARS)
    project.files[3].append(("k0-1", "another caption"))
    project.save().configure(source=project.spec["source"] | {"on_duplicate": "merge"})
    history = History(project)
    with history.instance:
        history.refresh()
        records = history.records("text_embeddings/v")
        assert sum(event.metadata["rows computed"].value for event in records) == 21
        assert history.metadata("text_embeddings/v", "00001")["rows computed"] == 4
        assert [history.unsynced(asset) for asset in ("text_embeddings/v", "dataset")] == [[], []]
    data = project.data()
    assert list(data.table()["shard"]) == [f"{n // 4:05d}" for n in range(20)]
    assert data.get("k0-1", "v/t", item=1).tolist() == vector("another caption").tolist()
    assert len(read_tars(project / "tars")) == 20


def test_a_repeated_key_in_the_last_file_stops_the_run_before_any_export(tmp_path, slow_scan):
    project = Files(tmp_path, numbered(4, 30), shard_size=30, exports=TARS)
    project.files[3].append(("k0-1", "another caption"))
    history = History(project.save())
    with history.instance:
        assert "'k0-1' is a duplicate" in failure_of(history.materialize(["refresh"]))
    assert not any((project / name).exists() for name in ("tars", "store/versions"))

    result = project.configure(source=project.spec["source"] | {"key": "t"}).run()
    assert result["kept"] == 121
    assert computed(result)["v/t"] <= 91
