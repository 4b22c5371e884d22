"""Downloading against img2dataset, and images in Parquet against images in tars.

Rates are differences between a larger and a smaller dataset, which takes start-up out.
"""

import json
import math
import os
import random
import shutil
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks import data, stream, web
from benchmarks.harness import Ours, Row, alternate, faster, process, timed
from embedding_assets import open_dataset

_IMG2DATASET = Path(__file__).parent.parent / ".venv-img2dataset/bin/python"
_REASONS = {
    "gone": "download_not_found",
    "dead": "download_connection",
    "large": "download_too_large",
    "barred": "download_opted_out",
}
_DOWNLOAD_ALONE = """
import sys
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.events import ignore_event
from embedding_assets.execution.scheduler import Scheduler, engine_for
from embedding_assets.pipeline.loading import load_pipeline
with Graph(load_pipeline(sys.argv[1])) as graph:
    Scheduler(graph).scan()
    list(engine_for(graph).update([graph.downloads], graph.store.shards(), ignore_event))
"""
_THEIRS = """
import os, sys
from img2dataset import download
download(
    sys.argv[1], output_folder=sys.argv[2], input_format="csv", caption_col="caption",
    output_format="webdataset", processes_count=os.cpu_count(), thread_count=int(sys.argv[3]),
    number_sample_per_shard=1000, resize_mode="no", skip_reencode=True, extract_exif=False,
    compute_hash=None, disable_all_reencoding=sys.argv[4] == "False",
)
"""


@contextmanager
def _hosts() -> Iterator[int]:
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "benchmarks.web", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            yield port
        finally:
            server.kill()


def _check_downloads(ours: Ours, count: int) -> None:
    table = open_dataset(ours.file).table()
    found = dict(zip(table["key"], (r.partition(":")[0] for r in table["reason"]), strict=True))
    if found != {str(n): _REASONS.get(web.kind_of(n), "") for n in range(count)}:
        raise SystemExit(f"The outcomes are wrong: {Counter(found.values())}")
    for key, members in stream.members(ours.folder / "shards").items():
        if members["jpg"] != data.web_jpeg(int(key)):
            raise SystemExit(f"The image of {key} is wrong.")


def download(folder: Path, sizes: tuple[int, int] = (4000, 24_000)) -> Iterator[Row]:
    """The hosts take their share of the same cores."""
    if not _IMG2DATASET.exists():
        raise SystemExit(f"`make {_IMG2DATASET.parts[-3]}` installs img2dataset.")
    os.environ |= {"NO_ALBUMENTATIONS_UPDATE": "1", "WANDB_MODE": "disabled"}
    fields = {"key": "id", "images": {"image": "{url}"}, "texts": {"caption": "caption"}}
    with _hosts() as port:
        tables, runs = {}, {}
        for count in sizes:
            rows = ((n, web.address(n, port), t) for n, t in enumerate(data.texts(count, 12)))
            tables[count] = data.table(folder / f"{count}.csv", ["id", "url", "caption"], rows)
            runs[count] = Ours(
                folder / str(count),
                source={"kind": "table", "path": str(tables[count]), **fields},
                download={"allow_private": True, "max_bytes": web.MAX_BYTES},
                exports={"tars": {"kind": "webdataset", "path": "shards"}},
            )

        def ours(whole: bool) -> float:
            taken = []
            for run in runs.values():
                run.clear()
                alone = [sys.executable, "-c", _DOWNLOAD_ALONE, str(run.file)]
                taken.append((run.command() if whole else process(alone)).seconds)
            return taken[1] - taken[0]

        def theirs(decode: bool, connections: int) -> float:
            taken, threads = [], str(connections // os.cpu_count())
            for table in tables.values():
                shutil.rmtree(out := folder / "theirs", ignore_errors=True)
                arguments = str(table), str(out), threads, str(decode)
                taken.append(process([str(_IMG2DATASET), "-c", _THEIRS, *arguments]).seconds)
            return taken[1] - taken[0]

        def check() -> None:
            _check_downloads(runs[sizes[0]], sizes[0])
            stats = (json.loads(path.read_text()) for path in folder.glob("theirs/*_stats.json"))
            # It has no cap on bytes.
            kept = sum(web.kind_of(n) not in _REASONS.keys() - {"large"} for n in range(sizes[1]))
            if sum(found["successes"] for found in stats) != kept:
                raise SystemExit("img2dataset lost images.")

        contenders = {f"ours {whole}": partial(ours, whole) for whole in (False, True)}
        for decode, connections in ((d, c) for d in (False, True) for c in (256, 512)):
            contenders[f"{decode} {connections}"] = partial(theirs, decode, connections)
        seconds = alternate(contenders, check)
    works = {False: "`downloaded_images` alone", True: "`run`: download, decode, tars"}
    for whole, work in works.items():
        best = min(seconds[f"{whole} {connections}"] for connections in (256, 512))
        against = f"img2dataset, {'decoding' if whole else 'not decoding'}"
        yield faster(work, against, sizes[1] - sizes[0], seconds[f"ours {whole}"], best, 1)


def _parquet_files(folder: Path, count: int, group: int) -> Path:
    """Written by the datasets library, with snappy pages as most files on the hub have."""
    import datasets
    import pyarrow.parquet as pq

    folder.mkdir(parents=True)
    captions = data.texts(count, 12)
    kinds = {"id": "string", "caption": "string"}
    features = {name: datasets.Value(kind) for name, kind in kinds.items()}
    for start in range(0, count, 5000):
        numbers = range(start, min(start + 5000, count))
        columns = {
            "id": [f"{n:09d}" for n in numbers],
            "caption": [captions[n] for n in numbers],
            "image": [{"bytes": data.web_jpeg(n), "path": None} for n in numbers],
        }
        rows = datasets.Dataset.from_dict(
            columns, datasets.Features(features, image=datasets.Image())
        )
        pq.write_table(rows.data.table, folder / f"train-{start:09d}.parquet", row_group_size=group)
    return folder


def parquet(folder: Path, sizes: tuple[int, int] = (3000, 15_000)) -> Iterator[Row]:
    """With a model that costs nothing, and no pixel cache, so that three stages read each image."""
    spec = {"preprocess": {"cache_pixels": False}}
    tars = {count: data.tars(folder / f"tars{count}", count) for count in sizes}
    pairs = {"tars": stream.Pair(folder / "tars", tars, math.inf, **spec)}
    fields = {"key": "id", "images": {"image": "{image}"}, "texts": {"caption": "caption"}}
    for group in (100, 2000):
        pair = pairs[f"row groups of {group:,}"] = stream.Pair(folder / str(group), tars, math.inf)
        for count, run in pair.runs.items():
            files = _parquet_files(folder / f"in{group}-{count}", count, group)
            source = {"kind": "table", "path": str(files), **fields}
            pair.runs[count] = stream.pipeline(run.folder, files, source=source, **spec)

    def check() -> None:
        for pair in pairs.values():
            pair.check()

    seconds = alternate({name: pair.seconds for name, pair in pairs.items()}, check)
    for name, pair in list(pairs.items())[1:]:
        yield faster(f"Parquet, {name}", "tars", pair.added, seconds[name], seconds["tars"], 0.8)
    for name, pair in pairs.items():
        small, large = (pair.megabytes[count] for count in sizes)
        work, figures = (
            f"Peak memory, {name}, {sizes[1]:,} images",
            f"{large:,.0f} MB, {small:,.0f} MB",
        )
        yield Row(work, f"{sizes[0]:,} images", figures, large / small, 1.3, True)


def shuffled_parquet(folder: Path, count: int = 30_000) -> Iterator[Row]:
    """One epoch of `torch()` with decoded images, which take more room than a reader may hold."""
    source = {"kind": "table", "key": "id", "images": {"image": "{image}"}}
    ours = Ours(folder, source=source | {"path": str(_parquet_files(folder / "in", count, 100))})
    ours.command()

    def epoch(order: list[int]) -> float:
        train = open_dataset(ours.file).torch(["image"])
        return timed(lambda: sum(train[index]["image"].shape[0] for index in order))

    orders = {
        "in order": list(range(count)),
        "shuffled": random.Random(0).sample(range(count), count),
    }
    taken = alternate({name: partial(epoch, order) for name, order in orders.items()}, lambda: None)
    work = "Shuffled `torch()` over images in Parquet"
    yield faster(work, "in order", count, taken["shuffled"], taken["in order"], 0.2)
