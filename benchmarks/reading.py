"""Reading 1,000,000 vectors in 1,000 shards for training: `python -m benchmarks.reading`.

The vectors come from a table, as a model's speed plays no part. At full size it needs 10 GB of
disk and 16 GB of free memory, so that every contender reads from the page cache.
"""

import argparse
import multiprocessing
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader

from benchmarks.harness import HEADER, Ours, Row, alternate, faster, timed
from embedding_assets import open_dataset
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.scheduler import Scheduler
from embedding_assets.pipeline.loading import load_pipeline

COLUMN, BATCH, MOST_FILES = "vectors/text", 256, 256
_ENCODER = """
import numpy as np
from embedding_assets.plugins import TextEncoder

class Vectors(TextEncoder):
    width: int

    def encode(self, model, texts):
        return np.float32(texts)[:, None] + np.arange(self.width, dtype=np.float32)
"""


def vectors(numbers, width: int) -> np.ndarray:
    return np.float32(numbers)[:, None] + np.arange(width, dtype=np.float32)


def build_store(folder: Path, samples: int, shards: int, width: int) -> Path:
    ours = Ours(
        folder,
        source={"kind": "table", "path": "rows.parquet", "key": "id", "texts": {"text": "id"}},
        shard_size=samples // shards,
        text_embeddings={"vectors": {"kind": "table_vectors:Vectors", "width": width}},
        compute={"batch_size": 1000},
    )
    (folder / "table_vectors.py").write_text(_ENCODER)
    pq.write_table(pa.table({"id": [f"{n:09d}" for n in range(samples)]}), folder / "rows.parquet")
    with Graph(load_pipeline(ours.file)) as graph:
        (scheduler := Scheduler(graph)).scan()
        scheduler.run()
    return ours.file


def build_rivals(folder: Path, samples: int, width: int) -> None:
    """The file that `create_group(str(n))["vector"] = row` gives, in a quarter of the time."""
    np.save(folder / "all.npy", every := vectors(range(samples), width))
    space, everything = h5py.h5s.create_simple((width,)), h5py.h5s.ALL
    with h5py.File(folder / "groups.h5", "w") as file:
        for number, row in enumerate(every):
            group = h5py.h5g.create(file.id, b"%d" % number)
            dataset = h5py.h5d.create(group, b"vector", h5py.h5t.NATIVE_FLOAT, space)
            dataset.write(everything, everything, row)


class Groups(torch.utils.data.Dataset):
    """As the usual training script reads such a file."""

    def __init__(self, path: Path, samples: int) -> None:
        self.file, self.samples = h5py.File(path, "r"), samples

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> dict:
        return {"key": str(index), COLUMN: torch.from_numpy(self.file[str(index)]["vector"][()])}


def _loader(dataset, shuffle: bool, reads: int, watch: Callable[[dict], None]) -> float:
    batches = iter(DataLoader(dataset, BATCH, shuffle=shuffle))
    next(batches)  # The permutation is made once an epoch, however little of it is timed.
    return timed(lambda: [watch(batch) for batch in islice(batches, reads // BATCH)])


def _warm(path: Path, timing: Callable[[], float]) -> Callable[[], float]:
    """A virtual machine may take back cached pages, so each timing has its files read first."""

    def run() -> float:
        buffer = bytearray(8 << 20)
        for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
            with file.open("rb", buffering=0) as opened:
                while opened.readinto(buffer):
                    pass
        return timing()

    return run


def _require_equal(keys, found) -> None:
    if not np.array_equal(found, vectors(list(map(int, keys)), found.shape[1])):
        raise SystemExit("A vector is not that of its key.")


def loading(file: Path, samples: int, reads: int) -> list[Row]:
    ours, groups = open_dataset(file).torch([COLUMN]), Groups(file.parent / "groups.h5", samples)
    sets = {"shuffled": (ours, True), "in order": (ours, False), "groups": (groups, True)}

    def check() -> None:
        for case in sets.values():
            _loader(*case, 20 * BATCH, lambda b: _require_equal(b["key"], b[COLUMN].numpy()))

    contenders = {
        name: _warm(
            file.parent / ("groups.h5" if name == "groups" else "store"),
            partial(_loader, *case, reads, lambda _: None),
        )
        for name, case in sets.items()
    }
    seconds, work = alternate(contenders, check), "Shuffled `torch()`"
    return [
        faster(work, against, reads // BATCH * BATCH, seconds["shuffled"], seconds[name], target)
        for name, against, target in (
            ("in order", "the same in order", 0.5),
            ("groups", "an HDF5 group for each sample", 5),
        )
    ]


def footprint(file: Path, reads: int) -> list[Row]:
    """In a new process. Memory is the growth of its resident set, once all shards are read."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (MOST_FILES, MOST_FILES))
    data, process = open_dataset(file), psutil.Process()
    warm = open_dataset(file.parent / "small" / file.name).torch([COLUMN])
    _loader(warm, True, BATCH, lambda _: None)  # Libraries take their memory at first use.
    before, files = process.memory_info().rss, []
    dataset = data.torch([COLUMN])
    for index in np.random.default_rng(0).integers(len(dataset), size=(reads // BATCH, BATCH)):
        dataset.collate([dataset[number] for number in index])
        files.append(process.num_fds())
    each = (process.memory_info().rss - before) / len(dataset) - len(dataset[0]["key"])
    return [
        Row("Memory beyond the keys", "bytes a sample", f"{each:.0f} B", each, 100, True),
        Row(
            "Open files", f"`ulimit -n {MOST_FILES}`", str(max(files)), max(files), MOST_FILES, True
        ),
    ]


def stacking(file: Path) -> Row:
    def ours() -> tuple:
        return open_dataset(file).matrix(COLUMN)

    def check() -> None:
        keys, found = ours()
        for start in range(0, len(keys), 10_000):
            _require_equal(keys[start : start + 10_000], found[start : start + 10_000])

    store, one_file = file.parent / "store", file.parent / "all.npy"

    def in_used_memory(work: Callable[[], object]) -> float:
        """A virtual machine may hand free memory back, and its first use then costs seconds."""
        np.ones(2 * one_file.stat().st_size, np.uint8)
        return timed(work)

    contenders = {
        "ours": _warm(store, partial(in_used_memory, ours)),
        "theirs": _warm(one_file, partial(in_used_memory, partial(np.load, one_file))),
    }
    seconds = alternate(contenders, check)
    figures = f"{seconds['ours']:.2f} s, {seconds['theirs']:.2f} s"
    ratio = seconds["ours"] / seconds["theirs"]
    return Row("`open_dataset` and `matrix`", "`numpy.load`", figures, ratio, 3, True)


def compare(folder: Path, samples: int, shards: int, width: int) -> list[Row]:
    file, reads = folder / "pipeline.yaml", min(samples // 2, 50_000)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        if not file.exists():
            folder.mkdir(parents=True, exist_ok=True)
            rivals = pool.submit(build_rivals, folder, samples, width)
            build_store(folder / "small", 4 * BATCH, 4, width)
            build_store(folder, samples, shards, width)
            rivals.result()
        small = pool.submit(footprint, file, reads).result()
    return [*loading(file, samples, reads), *small, stacking(file)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--shards", type=int, help="default: one for each 1,000 samples")
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--keep", type=Path, help="a folder to build in, or built in before")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sizes = given.samples, given.shards or max(1, given.samples // 1000), given.width
        print(HEADER, *compare((given.keep or Path(scratch)).absolute(), *sizes), sep="\n")
