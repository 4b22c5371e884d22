"""How scanning and planning grow: `python -m benchmarks.scan`."""

import argparse
import contextlib
import json
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet

from benchmarks import architectures, data
from benchmarks.harness import HEADER, Ours, Row, alternate, checkout, faster, process

_SCAN = """
import sys
from embedding_assets.pipeline.loading import load_pipeline
from embedding_assets.scan.scan import scan_source
pipeline = load_pipeline(sys.argv[1])
store = pipeline.store()
print(scan_source(pipeline, store).samples)
store.close()
"""
FIRST_RELEASE = "102f107"
_FIRST_SCAN = """
import sys
from embedding_assets.pipeline import load_pipeline
from embedding_assets.stages.scan import scan_source
from embedding_assets.stages.workspace import Workspace
workspace = Workspace(load_pipeline(sys.argv[1]))
scan_source(workspace)
workspace.close()
"""


def _pipeline(folder: Path, rows: int, model: str, parquet: bool = False) -> Ours:
    folder.mkdir()
    chance = random.Random(0)
    captions = [data.sentence(chance, chance.randint(5, 20)) for _ in range(5000)]
    cells = (
        (f"{n * 2654435761 % 10**12:012d}", f"{captions[n % 5000]} {n}", n % 977)
        for n in range(rows)
    )
    path = data.table(folder / "texts.csv", ["id", "caption", "views"], cells)
    if parquet:
        options = pyarrow.csv.ConvertOptions(column_types={"id": "string"})
        table, path = pyarrow.csv.read_csv(path, convert_options=options), folder / "texts.parquet"
        pyarrow.parquet.write_table(table, path)
    source = {"kind": "table", "path": str(path), "key": "id", "texts": {"caption": "caption"}}
    encoder = {"model": model, "pooling": "mean"}
    return Ours(folder, source=source, shard_size=10_000, text_embeddings={"text": encoder})


def _scan(ours: Ours):
    return process([sys.executable, "-c", _SCAN, str(ours.file)])


def against_the_first_release(folder: Path, rows: int, model: str) -> Row:
    """It needs a clone with its history."""
    ours, old, planned = (
        _pipeline(folder / "parquet", rows, model, parquet=True),
        folder / "old",
        [],
    )
    checkout(FIRST_RELEASE, old)

    def scan_and_plan(script: str, code: Path) -> float:
        ours.clear()
        with contextlib.chdir(code):
            steps = process([sys.executable, "-c", script, str(ours.file)]), ours.command("plan")
        planned.append(json.loads(steps[1].output)["columns"])
        return sum(step.seconds for step in steps)

    def check() -> None:
        if planned[0] != planned[1]:
            raise SystemExit(f"The plans differ: {planned}")

    contenders = {"ours": (_SCAN, Path.cwd()), "first": (_FIRST_SCAN, old)}
    seconds = alternate(
        {name: partial(scan_and_plan, *how) for name, how in contenders.items()}, check
    )
    work = f"Scan, then plan, {rows:,} Parquet rows"
    return faster(work, FIRST_RELEASE, rows, seconds["ours"], seconds["first"], 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="the smallest of three sizes")
    rows = parser.parse_args().rows
    print(HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = architectures.gemma(folder / "model", tiny=True)
        print(against_the_first_release(folder, 10 * rows, model), flush=True)
        pipelines = {size: _pipeline(folder / str(size), size, model) for size in (rows, 10 * rows)}
        peaks, planned = dict.fromkeys(pipelines, 0.0), {}

        def scan_and_plan(size: int) -> float:
            pipelines[size].clear()
            steps = _scan(pipelines[size]), pipelines[size].command("plan")
            peaks[size] = max(peaks[size], *(step.megabytes for step in steps))
            planned[size] = json.loads(steps[1].output)["columns"]["text/caption"]["computed"]
            return sum(step.seconds for step in steps)

        def check() -> None:
            if any(size != count for size, count in planned.items()):
                raise SystemExit(f"Rows went missing: {planned}")

        seconds = alternate(
            {size: lambda size=size: scan_and_plan(size) for size in pipelines}, check
        )
        work, (small, large) = f"Scan, then plan, {10 * rows:,} text rows", seconds.values()
        print(Row(work, f"{rows:,} rows", f"{large:.1f} s, {small:.1f} s", large / small, 12, True))
        print(
            Row(
                work,
                "1 GB of memory",
                f"{peaks[10 * rows]:,.0f} MB",
                peaks[10 * rows] / 1000,
                1,
                True,
            ),
            flush=True,
        )
        huge = _pipeline(folder / "huge", 100 * rows, model)
        for name in ("Scan", "Scan again, after a row is added,"):
            usage = _scan(huge)
            figures = f"{usage.megabytes:,.0f} MB, in {usage.seconds:.0f} s"
            print(
                Row(
                    f"{name} {int(usage.output):,} text rows (one run)",
                    "4 GB of memory",
                    figures,
                    usage.megabytes / 4000,
                    1,
                    True,
                ),
                flush=True,
            )
            with (huge.folder / "texts.csv").open("a") as table:
                table.write("new,one more row,0\n")


if __name__ == "__main__":
    main()
