"""Keeps a SQLite table of passages in step with a pipeline, from what `diff` says has changed.

    python examples/sync_sqlite.py pipeline.yaml text/passage passages.db

For another database, replace the SQL statements. The pipeline must not filter single chunks.
"""

import json
import sqlite3
import subprocess
import sys

import embedding_assets


def command(*words: object) -> str:
    arguments = [sys.executable, "-m", "embedding_assets", *map(str, words)]
    return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout


def sync(pipeline: str, column: str, database: sqlite3.Connection) -> int:
    """Return the number of documents that were written or deleted."""
    database.execute("CREATE TABLE IF NOT EXISTS passages (key, item, text, vector)")
    database.execute("CREATE INDEX IF NOT EXISTS by_key ON passages (key)")
    [(old,)] = database.execute("PRAGMA user_version")
    versions = json.loads(command("history", pipeline, "--json"))["versions"]
    if (new := versions[-1]["number"]) == old:
        return 0
    data = embedding_assets.open_dataset(pipeline, version=new)
    kept = data.table().query("status == 'kept'").set_index("key")[column.partition("/")[2]]
    keys = list(kept.index)
    if old:
        changes = json.loads(command("diff", pipeline, old, new, "--json"))
        keys = [*changes["added"], *changes["changed"], *changes["removed"]]
    command("tag", pipeline, f"synced-{new}", "--version", new)  # `gc` keeps a tagged version.
    with database:  # One transaction, so that a crash leaves the rows and their version together.
        database.executemany("DELETE FROM passages WHERE key = ?", ([key] for key in keys))
        for key in keys:
            for item, text in enumerate(kept.get(key, [])):
                row = key, item, text, data.get(key, column, item=item).tobytes()
                database.execute("INSERT INTO passages VALUES (?, ?, ?, ?)", row)
        database.execute(f"PRAGMA user_version = {new:d}")
    if old:
        command("tag", pipeline, f"synced-{old}", "--delete")
    return len(keys)


if __name__ == "__main__":
    file, name, path = sys.argv[1:]
    print(f"{sync(file, name, sqlite3.connect(path))} document(s) were brought up to date.")
