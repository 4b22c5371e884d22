"""What reuse and versions cost at 1,000,000 samples: `python -m benchmarks.versions`.

It needs a clone with its history. The model is simulated and costs nothing, so all else shows.
"""

import argparse
import contextlib
import json
import random
import re
import tempfile
from functools import partial
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import architectures, data
from benchmarks.harness import HEADER, ROUNDS, Ours, Row, alternate, checkout

WITHOUT_VERSIONS = "47090c4"
_FREE = float("inf")


def _metadata_bytes(store: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in store.glob(pattern) if path.is_file())


def compare(folder: Path, rows: int) -> list[Row]:
    chance, model = random.Random(0), architectures.gemma(folder / "model", tiny=True)
    stock = [data.sentence(chance, chance.randint(5, 20)) for _ in range(5000)]
    captions, keys = [f"{stock[n % 5000]} {n}" for n in range(rows)], [*map(str, range(rows))]
    source = {"kind": "table", "path": "texts.parquet", "key": "id", "texts": {"text": "text"}}
    spec = {"source": source, "text_embeddings": {"text": {"model": model, "pooling": "mean"}}}
    code = {"ours": Path.cwd(), "before": checkout(WITHOUT_VERSIONS, folder / "code")}
    runs = {name: Ours(folder / name, **spec) for name in code}
    computed, edits, store = {}, count(), runs["ours"].folder / "store"

    def run(name: str) -> float:
        pq.write_table(pa.table({"id": keys, "text": captions}), runs[name].folder / source["path"])
        with contextlib.chdir(code[name]):
            seconds, _, output = runs[name].command(rate=_FREE)
        computed[name] = json.loads(re.search("(?m)^{.*", output)[0])["columns"]["text/text"][
            "computed"
        ]
        return seconds

    def first(name: str) -> float:
        runs[name].clear()
        return run(name)

    def edited(name: str) -> float:
        captions[rows // 2] = f"edited {next(edits)}"
        return run(name)

    def require(number: int) -> None:
        if set(computed.values()) != {number}:
            raise SystemExit(f"Each should have computed {number:,} rows: {computed}.")

    def history_bytes() -> int:
        return sum(_metadata_bytes(store, p) for p in ("versions/**/*", "**/earlier/*/*"))

    found = []
    cases = ("A first run", first, rows, 1), ("A one-row edit", edited, 1, ROUNDS)
    for work, how, number, rounds in cases:
        contenders = {name: partial(how, name) for name in code}
        seconds = alternate(contenders, partial(require, number), rounds)
        figures = f"{seconds['ours']:.1f} s, {seconds['before']:.1f} s"
        ratio = seconds["ours"] / seconds["before"]
        found.append(Row(f"{work}, {rows:,} texts", WITHOUT_VERSIONS, figures, ratio, 1.1, True))
    start = history_bytes()
    edited("ours")
    version, shard = history_bytes() - start, _metadata_bytes(store, "**/00000.parquet")
    figures = f"{version / 1e3:.0f} kB, {shard / 1e3:.0f} kB"
    work = "A version after a one-row edit"
    return [*found, Row(work, "one shard's tables", figures, version / shard, 1.5, True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        print(HEADER, *compare(Path(scratch), parser.parse_args().rows), sep="\n")
