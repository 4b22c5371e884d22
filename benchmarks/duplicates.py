"""Recall and time of the near-duplicate search: `python -m benchmarks.duplicates`.

One row in 50 gets a partner at a random place, with a cosine at most 0.005 above the threshold:
the hardest pairs that must still be found. The figures are of whole `run` processes: one that adds
the filter to a store which has the vectors, and one after 1% more rows have come.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Ours, totals
from embedding_assets import open_dataset

_CHUNK = 50_000


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def isotropic(count, width, random):
    """No direction is likelier than another, so an index has no structure to use."""
    for start in range(0, count, _CHUNK):
        yield unit(random.standard_normal((min(_CHUNK, count - start), width), np.float32))


def clustered(count, width, random):
    """Like embeddings: a shared mean, a decaying spectrum, and 2,000 topics of very unequal size.

    Cosines are about 0.25 between topics and 0.7 within one. The largest holds 4% of the rows.
    """
    spectrum = np.arange(1, width + 1, dtype=np.float32) ** -0.35
    rotation = np.linalg.qr(random.standard_normal((width, width)))[0].astype(np.float32)

    def directions(rows):
        return unit(random.standard_normal((rows, width), np.float32) * spectrum)

    topics = 0.25**0.5 * directions(1) + 0.45**0.5 * directions(2000)
    shares = np.arange(1, len(topics) + 1) ** -0.75
    for start in range(0, count, _CHUNK):
        rows = min(_CHUNK, count - start)
        centres = topics[random.choice(len(topics), rows, p=shares / shares.sum())]
        yield unit(centres + 0.3**0.5 * directions(rows)) @ rotation


def planted(make, count, width, threshold):
    """The vectors, and the rows of each pair as (pairs, 2)."""
    random = np.random.default_rng(0)
    vectors = np.concatenate(list(make(count, width, random)))
    pairs = random.permutation(count)[: count // 50 * 2].reshape(-1, 2)
    first, other = vectors[pairs[:, 0]], vectors[pairs[:, 1]]
    across = unit(other - first * np.sum(first * other, axis=1, keepdims=True))
    cosines = threshold + random.uniform(0.0001, 0.005, (len(pairs), 1))
    vectors[pairs[:, 1]] = cosines * first + np.sqrt(1 - cosines**2) * across
    return vectors, pairs


def recall(originals, pairs):
    """The share of pairs that did not survive whole."""
    return float(np.mean((originals[pairs] >= 0).any(axis=1)))


_MODEL = """
import os
import numpy as np
from embedding_assets.plugins import TextEncoder

class Planted(TextEncoder):
    file: str
    width: int

    def encode(self, model, texts):
        with open(self.file, "rb") as file:
            rows = [os.pread(file.fileno(), 4 * self.width, 4 * self.width * int(t)) for t in texts]
        return np.frombuffer(b"".join(rows), np.float32).reshape(len(texts), -1).copy()
"""


def measure(folder, make, count, width, threshold):
    """Yield the figures of a first search, and of one after 1% more rows."""
    vectors, pairs = planted(make, total := count + count // 100, width, threshold)
    vectors.astype(np.float32, copy=False).tofile(folder / "vectors")
    del vectors
    (folder / "planted.py").write_text(_MODEL)
    (folder / "in").mkdir()
    model = {"kind": "planted:Planted", "file": str(folder / "vectors"), "width": width}
    spec = {
        "source": {"kind": "table", "path": "in", "key": "id", "texts": {"id": "id"}},
        "text_embeddings": {"v": model},
    }

    def add_rows(first, last):
        for start in range(first, last, 20_000):
            keys = [f"{n:09d}" for n in range(start, min(start + 20_000, last))]
            pq.write_table(pa.table({"id": keys}), folder / f"in/{start:09d}.parquet")

    def search(rows):
        near = {"kind": "duplicates", "column": "v/id", "threshold": threshold}
        usage = totals((ours := Ours(folder, **spec, filters=[near])).arguments())
        originals = np.zeros(rows, int)
        for batch in open_dataset(ours.file).batches([]):
            originals[batch["key"].cast(pa.int64())] = -1
        return rows, usage, recall(originals, pairs[pairs.max(axis=1) < rows])

    add_rows(0, count)
    totals(Ours(folder, **spec).arguments())
    yield search(count)
    add_rows(count, total)
    yield search(total)


def main():
    makers = {make.__name__: make for make in (isotropic, clustered)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[2_000_000])
    parser.add_argument("--data", nargs="+", choices=makers, default=list(makers))
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--threshold", type=float, default=0.95)
    options = parser.parse_args()
    print(
        "| Data | Vectors | Their MB | Recall | Seconds | CPU seconds | Peak MB of all processes |"
    )
    print("|-|-:|-:|-:|-:|-:|-:|")
    for name, count in product(options.data, options.sizes):
        with tempfile.TemporaryDirectory() as folder:
            found = measure(Path(folder), makers[name], count, options.width, options.threshold)
            for rows, usage, share in found:
                size = rows * options.width * 4 / 1e6
                print(f"| {name} | {rows:,} | {size:,.0f} | {share:.1%} | {usage} |", flush=True)


if __name__ == "__main__":
    main()
