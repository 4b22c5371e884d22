"""Measures `clusters` and `diverse`: `python -m benchmarks.subsets [--photos FOLDER]`.

Without photos, it times whole `run` processes that add both filters to a store of vectors. With a
folder that has `train/CLASS` and `test/CLASS`, it compares linear probes on diverse and random
picks. Each seed has its own pool, in which another class is half of the photos.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.duplicates import clustered, unit
from benchmarks.harness import Ours, totals
from embedding_assets import open_dataset

_SMALL_CLASS, _TESTED = 100, 100


def scale(folder, count, width):
    """Return the time and memory of a run that finds 100 clusters and keeps a varied hundredth."""
    (folder / "in").mkdir()
    start = 0
    for vectors in clustered(count, width, np.random.default_rng(0)):
        keys = [f"{n:09d}" for n in range(start, start + len(vectors))]
        start += len(vectors)
        cells = pa.FixedSizeListArray.from_arrays(vectors.astype(np.float32).ravel(), width)
        pq.write_table(pa.table({"id": keys, "v": cells}), folder / f"in/{start:09d}.parquet")
    spec = {
        "source": {"kind": "table", "path": "in", "key": "id", "texts": {"id": "id"}},
        "text_embeddings": {"v": {"kind": "precomputed", "column": "v"}},
    }
    totals(Ours(folder, **spec).arguments())
    filters = [
        {"kind": "clusters", "column": "v/id", "count": 100},
        {"kind": "diverse", "column": "v/id", "fraction": 0.01},
    ]
    return totals(Ours(folder, **spec, filters=filters).arguments())


def accuracy(vectors, labels, train, test):
    """Fit a ridge regression onto one-hot labels, and return its accuracy on the test rows."""
    inputs = np.pad(vectors, ((0, 0), (0, 1)), constant_values=1)
    known, wanted = inputs[train], np.eye(labels.max() + 1)[labels[train]]
    weights = known.T @ np.linalg.solve(known @ known.T + 0.1 * np.eye(len(known)), wanted)
    return np.mean((inputs[test] @ weights).argmax(axis=1) == labels[test])


def probes(folder, photos, counts):
    """Yield each size of pick, and the accuracies of diverse and random picks for each seed."""
    classes = sorted(path.name for path in (photos / "train").iterdir())
    large = _SMALL_CLASS * (len(classes) - 1)
    files = [
        path
        for part, count in (("train", large), ("test", _TESTED))
        for name in classes
        for path in sorted((photos / part / name).iterdir())[:count]
    ]
    labels = np.array([classes.index(path.parent.name) for path in files])
    table = pa.table({"id": np.arange(len(files)), "file": [str(p.resolve()) for p in files]})
    pq.write_table(table, folder / "photos.parquet")
    test = np.arange(large * len(classes), len(files))
    source = {"kind": "table", "path": "photos.parquet", "key": "id", "images": {"image": "{file}"}}
    model = {"model": "facebook/dinov2-small", "transform": {"resize": 112, "crop": 112}}
    spec = {"source": source, "image_embeddings": {"v": model}}
    totals((ours := Ours(folder, **spec)).arguments())
    keys, found = open_dataset(ours.file).matrix("v/image")
    vectors = unit(found[np.argsort(np.array(keys, int))].astype(np.float64))

    def compare(seed, count):
        random = np.random.default_rng(seed)
        sizes = [large if n == seed % len(classes) else _SMALL_CLASS for n in range(len(classes))]
        pool = np.concatenate(
            [n * large + random.permutation(large)[:s] for n, s in enumerate(sizes)]
        )
        (folder / "pool.txt").write_text("\n".join(map(str, pool)))
        filters = [
            {"kind": "where", "column": "id", "in_file": "pool.txt"},
            {"kind": "diverse", "column": "v/image", "count": count, "seed": seed},
        ]
        totals(Ours(folder, **spec, filters=filters).arguments())
        picked = open_dataset(ours.file).batches([]).read_all()["key"].cast(pa.int64()).to_numpy()
        return [
            accuracy(vectors, labels, p, test) for p in (picked, random.permutation(pool)[:count])
        ]

    for count in counts:
        yield count, np.array([compare(seed, count) for seed in range(10)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--picks", type=int, nargs="+", default=[50, 200])
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    if options.photos:
        print("| Picked | Diverse | Random | Seeds that diverse wins |\n|-:|-:|-:|-:|")
        with tempfile.TemporaryDirectory() as folder:
            for count, found in probes(Path(folder), options.photos, options.picks):
                means = " | ".join(f"{own.mean():.1%} ± {own.std():.1%}" for own in found.T)
                print(f"| {count} | {means} | {np.sum(found[:, 0] > found[:, 1])} |", flush=True)
        return
    print("| Vectors | Seconds | CPU seconds | Peak MB of all processes |\n|-:|-:|-:|-:|")
    for count in options.sizes:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {count:,} | {scale(Path(folder), count, 384)} |", flush=True)


if __name__ == "__main__":
    main()
