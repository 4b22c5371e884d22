"""The Lance table: it follows the source, keeps the user's indexes, and survives a kill."""

import runpy
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pyarrow as pa
import pytest

from tests.kit.dagster import CHECKOUT
from tests.kit.data import csv_text
from tests.kit.project import computed
from tests.retrieval.kit import Documents, needs_lance, prose

pytestmark = needs_lance


@pytest.fixture
def docs(tmp_path, models):
    return Documents(
        tmp_path / "own", models, kind="lance", path="db/docs.lance", columns=["folder"]
    )


def table(docs):
    import lance

    return lance.dataset(docs / "db/docs.lance")


def rows(docs, *columns):
    found = table(docs).to_table().sort_by([("key", "ascending"), ("item", "ascending")])
    return found.select(columns or ["key", "item", "passage", "start", "end", "folder"]).to_pylist()


def assert_equals_a_clean_build(docs, models):
    clean = Documents(docs.root.parent / "clean", models, 0)
    shutil.copytree(docs / "docs", clean / "docs")
    clean.configure(**docs.spec).run()
    assert rows(docs) == rows(clean)
    for ours, theirs in zip(rows(docs, "vector"), rows(clean, "vector"), strict=True):
        assert ours["vector"] == pytest.approx(theirs["vector"], abs=1e-5)
    shutil.rmtree(clean.root)


def add_indexes(docs):
    table(docs).create_index("vector", "IVF_FLAT", num_partitions=1)
    table(docs).create_scalar_index("passage", "INVERTED", stem=False)
    table(docs).create_scalar_index("key", "BTREE")


def test_one_commit_changes_only_the_rows_that_differ_and_indexes_survive(docs, models):
    docs.run()
    add_indexes(docs)
    version = table(docs).version
    docs.run()
    assert table(docs).version == version
    before = table(docs).to_table(["key"], with_row_address=True).to_pylist()

    docs.write("docs/0.md", prose(0) + "\nZebra stands in a new paragraph at the very end of it.")
    docs.write("docs/new/moved.md", (docs / "docs/1.md").read_bytes())
    for name in ("1.md", "2.md"):
        (docs / "docs" / name).unlink()
    assert computed(docs.run()) == {"it/passage": 1}

    assert (table(docs).version, len(table(docs).describe_indices())) == (version + 1, 3)
    after = table(docs).to_table(["key"], with_row_address=True).to_pylist()
    assert [r for r in before if r["key"] not in ("1.md", "2.md")] == after[
        : len(after) - sum(r not in before for r in after)
    ]
    assert sum(row["key"] == "0.md" and row not in before for row in after) == 1
    assert_equals_a_clean_build(docs, models)
    assert docs.cli("verify").status == 0

    opened = pytest.importorskip("lancedb").connect(docs / "db").open_table("docs")
    for query in ("zebra", rows(docs, "key", "vector")[0]["vector"]):
        assert opened.search(query).limit(1).to_list()[0]["key"] == "0.md"


def test_the_table_is_mended_after_other_hands_or_new_columns(docs, models):
    import lance

    docs.run()
    table(docs).add_columns({"mine": "item + 1"})
    table(docs).delete("key = '3.md'")
    lance.write_dataset(table(docs).head(2), table(docs).uri, mode="append")
    docs.run()
    assert "mine" in table(docs).schema.names
    assert_equals_a_clean_build(docs, models)

    for file in (docs / "db/docs.lance/data").iterdir():
        file.write_bytes(b"damaged")
    assert docs.cli("verify").status == 1
    docs.run()
    assert_equals_a_clean_build(docs, models)

    add_indexes(docs)
    docs.spec["exports"]["out"]["columns"] = ["extension"]
    assert "Create its indexes again" in docs.configure().run()["warnings"][0]
    assert "folder" not in table(docs).schema.names


def test_a_table_that_we_did_not_write_is_replaced_only_when_asked(docs):
    import lance

    lance.write_dataset(pa.table({"theirs": [1]}), docs / "db/docs.lance")
    assert "is in the way of the lance export" in docs.cli("run").err
    assert table(docs).to_table().to_pylist() == [{"theirs": 1}]
    docs.spec["exports"]["out"]["existing"] = "replace"
    docs.configure().run()
    assert len(rows(docs)) > 10


KILLED = """
import os, signal, sys, lance
from pathlib import Path
from tests.kit.project import Project
commit = lance.LanceDataset.commit
def struck(*given, **options):
    if sys.argv[2] == "after":
        commit(*given, **options)
    os.kill(os.getpid(), signal.SIGKILL)
lance.LanceDataset.commit = struck
Project(Path(sys.argv[1])).run()
"""


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_kill_at_the_commit_leaves_the_old_table_or_the_new_one(docs, models, moment):
    docs.run()
    old = rows(docs)
    (docs / "docs/1.md").rename(docs / "docs/moved.md")
    assert (
        subprocess.run([sys.executable, "-c", KILLED, docs.root, moment], cwd=CHECKOUT).returncode
        == -9
    )
    left = rows(docs)
    docs.run()
    assert left == (old if moment == "before" else rows(docs))
    assert (rows(docs) != old, table(docs).version) == (True, 2)
    assert_equals_a_clean_build(docs, models)


def test_an_erased_sample_leaves_old_versions_tags_and_indexes(docs):
    docs.write("docs/secret.md", "Qzxjkvw is private.")
    docs.write("takedowns.txt", "")
    docs.configure(filters=[{"kind": "exclude", "keys": "takedowns.txt"}]).run()
    add_indexes(docs)
    table(docs).tags.create("first", 1)
    vector = docs.data().get("secret.md", "it/passage").tobytes()

    def traces(folder):
        files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        marks = b"zxjkvw", b"secret.md", vector
        return {
            p.relative_to(folder).parts[0]
            for p, data in files.items()
            if any(m in data for m in marks)
        }

    assert traces(docs / "db/docs.lance") >= {"data", "_indices"}
    docs.write("takedowns.txt", "secret.md")
    docs.run()
    kept = rows(docs)
    assert "The tag 'first'" in docs.cli("gc").err

    assert traces(docs / "db/docs.lance") == set()
    assert (len(table(docs).versions()), len(table(docs).describe_indices())) == (1, 3)
    assert rows(docs) == kept
    assert docs.data().table().set_index("key")["passage"]["secret.md"] == []
    assert docs.plan()["stale_shards"] == []
    version = table(docs).version
    docs.run()
    assert docs.cli("gc").status == 0
    assert table(docs).version == version


def test_an_optional_field_gives_null_vectors_that_can_still_be_searched(docs):
    docs.write("rows.csv", csv_text([{"id": n, "text": "some text" * (n > 2)} for n in range(5)]))
    source = {
        "kind": "table",
        "path": "rows.csv",
        "key": "id",
        "texts": {"text": "text"},
        "optional": "text",
    }
    docs.configure(
        source=source, chunks={}, exports={"out": {"kind": "lance", "path": "db/docs.lance"}}
    ).run()
    vectors = table(docs).to_table().sort_by("key")["it_text"]
    assert (pa.types.is_fixed_size_list(vectors.type), vectors.is_null().to_pylist()) == (
        True,
        [True] * 3 + [False] * 2,
    )


def test_a_tagged_version_is_exported_as_a_table_of_its_own(docs):
    import lance

    docs.run()
    count = table(docs).count_rows()
    (docs / "docs/1.md").unlink()
    docs.run()
    assert docs.cli("export", "--version", 1, "--to", "old").status == 0
    assert lance.dataset(docs / "old/out").count_rows() == count > table(docs).count_rows()


def test_the_example_keeps_another_database_in_step(docs):
    sync = runpy.run_path(str(CHECKOUT / "examples/sync_sqlite.py"))["sync"]

    def synced():
        docs.run()
        with closing(sqlite3.connect(docs / "copy.db")) as database:
            count = sync(str(docs.file), "it/passage", database)
            found = database.execute(
                "SELECT key, item, text, vector FROM passages ORDER BY 1, 2"
            ).fetchall()
        expected = (r.values() for r in rows(docs, "key", "item", "passage", "vector"))
        assert found == [
            (*rest, pa.array(v, pa.float32()).to_numpy().tobytes()) for *rest, v in expected
        ]
        return count

    assert synced() == 5
    docs.write("docs/0.md", "Short now.")
    (docs / "docs/4.md").unlink()
    docs.run()
    assert docs.cli("gc").status == 0
    assert (synced(), synced()) == (2, 0)
