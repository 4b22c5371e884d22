"""What a change costs at ten times the rows: `python -m benchmarks.scale [ROWS ...]`.

The source is Parquet files of 20,000 short texts, of which one in 100 is a copy. The pipeline has
hashed splits, `duplicates` and a shuffled, repacked export. The model is simulated: it gives eight
numbers from a text's hash. Every figure is of whole commands, with Dagster.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import data
from benchmarks.harness import HEADER, Ours, Row, Totals, totals

_FILE_ROWS = 20_000
_MODEL = """
import hashlib
import numpy as np
from embedding_assets.plugins import TextEncoder

class Hashes(TextEncoder):
    def encode(self, model, texts):
        digests = b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
        return np.frombuffer(digests, np.int8).reshape(-1, 8).astype(np.float32)
"""
_CHANCE = random.Random(0)
_STOCK = [data.sentence(_CHANCE, _CHANCE.randint(5, 12)) for _ in range(5000)]


def _write_file(folder: Path, number: int, edit: str = "") -> None:
    rows = range(number * _FILE_ROWS, (number + 1) * _FILE_ROWS)
    originals = (row // 2 if row % 100 == 99 else row for row in rows)
    texts = [f"{_STOCK[row % len(_STOCK)]} {row}" for row in originals]
    texts[5] += edit
    table = pa.table({"id": [f"{row:09d}" for row in rows], "text": texts})
    pq.write_table(table, folder / f"{number:05d}.parquet")


def measure(folder: Path, rows: int) -> dict[str, Totals]:
    ours = Ours(
        folder,
        source={"kind": "table", "path": "in", "key": "id", "texts": {"text": "text"}},
        splits={"train": 0.9, "val": 0.1},
        text_embeddings={"text": {"kind": "hashes:Hashes"}},
        filters=[{"kind": "duplicates"}],
        exports={"hub": {"kind": "huggingface", "path": "hub", "shuffle": True, "repack": 5000}},
    )
    (folder / "hashes.py").write_text(_MODEL)
    (folder / "in").mkdir()
    files, found = rows // _FILE_ROWS, {}

    def step(name: str, *words: str, computed: int | None = None) -> None:
        command = [sys.executable, "-m", "embedding_assets", words[0], str(ours.file), *words[1:]]
        found[name] = usage = totals(command)
        print(f"| {rows:,} | {name} | {usage} |", flush=True)
        if computed is not None:
            report = json.loads(usage.output)
            exported = sum(pq.read_metadata(p).num_rows for p in folder.glob("hub/data/*.parquet"))
            if not 0.98 * computed <= report["columns"]["text/text"]["computed"] <= computed:
                raise SystemExit(f"{name} should have computed about {computed:,} rows: {report}")
            if not exported == report["kept"] < report["samples"]:
                raise SystemExit(f"{name} exported {exported:,} rows: {report}")

    for number in range(files):
        _write_file(folder / "in", number)
    step("first run", "run", "--json", computed=rows)
    _write_file(folder / "in", files // 2, " and more")
    step("one-row edit", "run", "--json", computed=1)
    _write_file(folder / "in", files)
    step("appended file", "run", "--json", computed=_FILE_ROWS)
    step("why", "why", "000000099")
    step("report", "report", "-o", str(folder / "report.html"))
    step("gc", "gc")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[100_000, 1_000_000])
    sizes, found = parser.parse_args().rows, []
    print("| Rows | Work | Seconds | CPU seconds | Peak MB of all processes |\n|-:|-|-:|-:|-:|")
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            found.append(measure(Path(folder), rows))
    print(f"\n{HEADER}")
    small, large = found[0], found[-1]
    edit, first = large["one-row edit"].seconds, large["first run"].seconds
    if sizes[-1] >= 20_000_000:
        print(
            Row(
                "One-row edit",
                "the first run",
                f"{edit:.0f} s, {first:.0f} s",
                edit / first,
                0.01,
                True,
            )
        )
    targets = [("first run", "megabytes", 1.5)]
    for work in ("one-row edit", "appended file"):
        targets += [(work, "cpu_seconds", 1.5), (work, "megabytes", 1.3)]
    for work, figure, target in targets if len(sizes) > 1 else ():
        ours, theirs = getattr(large[work], figure), getattr(small[work], figure)
        what, against = f"{work} at {sizes[-1]:,} rows, {figure}", f"{sizes[0]:,} rows"
        print(Row(what, against, f"{ours:,.1f}, {theirs:,.1f}", ours / theirs, target, True))


if __name__ == "__main__":
    main()
