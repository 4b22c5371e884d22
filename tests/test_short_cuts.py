"""A run that finds nothing changed reads no table and starts no Dagster, and never wrongly so."""

import shutil

import pytest

from embedding_assets.execution.engine import Engine
from embedding_assets.execution.events import ignore_event
from embedding_assets.orchestration import launch
from embedding_assets.scan import scan
from tests.kit.dagster import History
from tests.kit.data import jpeg, tar_bytes


def calls_of(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


TABLE = {
    "kind": "table",
    "path": "in/*.csv",
    "images": {"image": "{file}"},
    "texts": {"caption": "text"},
}
FOLDER, TARS = {"kind": "folder", "path": "in"}, {"kind": "webdataset", "path": "in"}


@pytest.mark.parametrize(
    ("source", "path", "content"),
    [
        (TABLE, "in/1.csv", "file,text\na.jpg,two\nb.jpg,one\n"),
        (TABLE, "in/2.csv", "file,text\nc.jpg,new\n"),
        (TABLE, "in/a.jpg", jpeg(9)),
        (TABLE, "in/a.jpg", None),
        (TABLE, "in/b.jpg", jpeg(9)),
        (FOLDER, "in/a.txt", "two"),
        (FOLDER, "in/a.txt", None),
        (FOLDER, "in/a.json", '{"views": 2}'),
        (FOLDER, "in/a.jpg", jpeg(9)),
        (FOLDER, "in/deep/c.jpg", jpeg(9)),
        (FOLDER, "in/metadata.csv", "file_name,views\na.jpg,2\n"),
        (TARS, "in/0.tar", tar_bytes({"a.jpg": jpeg(9)})),
        (TARS, "in/1.tar", tar_bytes({"b.jpg": jpeg(9)})),
    ],
    ids=lambda value: (
        value["kind"] if isinstance(value, dict) else "bytes" if isinstance(value, bytes) else None
    ),
)
def test_the_scan_is_skipped_until_any_input_changes(project, monkeypatch, source, path, content):
    project.write("in/1.csv", "file,text\na.jpg,one\nb.jpg,two\n")
    project.write("in/a.jpg", jpeg(0))
    project.write("in/a.txt", "one")
    project.write("in/0.tar", tar_bytes({"a.jpg": jpeg(0)}))
    scans = calls_of(monkeypatch, scan, "look_at_source")
    project.configure(source=source).run()
    project.run()
    assert len(scans) == 1
    before = (project / "store/manifest/00000.parquet").read_bytes(), project.outcomes()
    if content is None:
        (project / path).unlink()
    else:
        project.write(path, content)
    with project.graph() as graph:
        scan.scan_source(graph.pipeline, graph.store)
        list(Engine(graph).update([graph.manifest], ["00000"], ignore_event))
    assert len(scans) == 2
    assert ((project / "store/manifest/00000.parquet").read_bytes(), project.outcomes()) != before


def test_dagster_is_started_unless_the_store_and_the_history_are_both_up_to_date(
    photos, monkeypatch
):
    photos.configure(
        text_embeddings={},
        image_embeddings={},
        filters=[],
        exports={"out": {"kind": "webdataset", "path": "out"}},
    )
    refreshes = calls_of(monkeypatch, launch, "refresh")

    def starts_dagster():
        refreshes.clear()
        assert photos.cli("run", "pipeline.yaml", "--json").json()["kept"] == 8
        return bool(refreshes)

    def wipe_an_asset():
        history = History(photos, photos / "dagster_home")
        with history.instance:
            history.instance.wipe_assets([history.key("selection")])

    assert [starts_dagster(), starts_dagster()] == [True, False]
    for change in (
        lambda: photos.edit_caption("0000", "edited"),
        lambda: (photos.edit_caption("0000", "built without Dagster"), photos.run()),
        (photos / "out/00001.tar").unlink,
        wipe_an_asset,
        lambda: shutil.rmtree(photos / "dagster_home/history"),
    ):
        change()
        assert [starts_dagster(), starts_dagster()] == [True, False]
