"""A run's closing words: failures grouped by reason, and data that stays text."""

import contextlib

import dagster as dg

import embedding_assets
from tests.kit.data import csv_text, jpeg

SOURCE = {
    "kind": "table",
    "path": "t.csv",
    "key": "id",
    "images": {"image": "{file}"},
    "texts": {"caption": "caption"},
}


def run(project, rows):
    project.write("good.jpg", jpeg(0))
    project.write("page.jpg", "<html>")
    project.write(
        "t.csv", csv_text([dict(zip(("id", "file", "caption"), r, strict=True)) for r in rows])
    )
    return project.configure(source=SOURCE, shard_size=3).cli("run", "pipeline.yaml")


def test_failures_are_grouped_over_shards_with_an_example_and_a_way_to_list_them(project):
    files = ["good.jpg", "page.jpg", "lost1.jpg", "lost2.jpg", "good.jpg", "lost3.jpg"]
    call = run(project, [(f"k{n}", file, "x") for n, file in enumerate(files)])

    assert call.status == 0
    lines = [" ".join(line.split()) for line in call.out.splitlines()]
    assert lines[:5] == [
        "photos: 6 samples in 2 shards: 2 kept, 0 filtered, 4 failed.",
        "Version 1: 2 added, 0 removed, 0 changed.",
        "Not kept:",
        "3 failed image_missing such as 'k2': lost1.jpg",
        "1 failed not_an_image such as 'k1': it holds HTML or XML, as a failed download does",
    ]
    with contextlib.chdir(project.root):
        listed = eval(
            lines[5].removeprefix("To list them all: "), {"embedding_assets": embedding_assets}
        )
    assert listed["key"].tolist() == ["k1", "k2", "k3", "k5"]


def test_a_run_in_which_nothing_succeeds_fails_with_the_commonest_reason(project):
    call = run(project, [("a", "page.jpg", "x"), ("b", "lost.jpg", "x"), ("c", "gone.jpg", "x")])
    assert call.status == 1
    assert "No sample succeeded. 2 of 3 failed like 'b': image_missing: lost.jpg" in call.err
    assert "Traceback" not in call.err


def test_markup_stays_text_in_the_terminal_and_in_dagster(project):
    markup = "[bold]x[/red] <b>y</b> ![z](u) `|"
    call = run(project, [("good", "good.jpg", markup), (markup, f"\x1b[2J{markup}", "x")])

    assert call.status == 0, call.err
    assert f"such as {markup!r}: \\x1b[2J{markup}" in call.out
    assert "\x1b" not in call.out + call.err
    with dg.DagsterInstance.from_config(str(project / "dagster_home")) as instance:
        event = instance.get_latest_materialization_event(dg.AssetKey(["photos", "selection"]))
    (row,) = event.asset_materialization.metadata["this shard: failures"].records
    assert row.data["key"] == markup  # The UI shows a table's cells as text.
