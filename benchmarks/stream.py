"""How well a run feeds a model: whole processes, tars to tars, on a simulated accelerator.

Each figure is a difference between a larger and a smaller dataset, which takes start-up out.
"""

import io
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import architectures, data, rivals, simulated, text_loop
from benchmarks.encoders import MINILM, tars_of
from benchmarks.harness import Ours, Row, alternate, faster, process, require_close

RATE = 150
_DAFT = Path(__file__).parent.parent / ".venv-daft/bin/python"
_REGIMES = {"": {}, ", no pixel cache": {"preprocess": {"cache_pixels": False}}}
"""Past 14,000 samples the cache is off by default."""


def pipeline(folder: Path, source: Path, /, *, text: bool = False, **spec: object) -> Ours:
    transform = {"resize": [rivals.SIDE] * 2, "crop": "none"}
    image = {"model": architectures.vit_b32(folder / "vit", tiny=True), "transform": transform}
    if text:
        model = architectures.gemma(folder / "gemma", tiny=True)
        pair = {"image": "picture/image", "text": "text/caption", "threshold": -1}
        spec |= {
            "text_embeddings": {"text": {"model": model, "pooling": "mean"}},
            "filters": [{"kind": "caption_similarity", **pair}],
        }
    spec.setdefault("source", {"kind": "webdataset", "path": f"{source}/*.tar"})
    return Ours(
        folder,
        image_embeddings={"picture": image},
        exports=tars_of("picture/image"),
        **spec,
    )


def members(folder: Path) -> dict[str, dict[str, bytes]]:
    found = defaultdict(dict)
    for path in folder.glob("*.tar"):
        with tarfile.open(path) as tar:
            for member in tar:
                key, _, extension = member.name.partition(".")
                found[key][extension] = tar.extractfile(member).read()
    return found


def check_tars(out: Path, source: Path, tolerance: float = 0.01) -> None:
    """Every sample is there, and one in ten has the vector that Pillow's pixels give."""
    written, given = members(out), members(source)
    if {k: (s["jpg"], s["txt"]) for k, s in written.items()} != {
        k: (s["jpg"], s["txt"]) for k, s in given.items()
    }:
        raise SystemExit(f"The tars in {out} do not hold the source's samples.")
    keys = sorted(given)[::10]
    expected = rivals.model(np.stack([rivals.pixels_of(given[key]["jpg"]) for key in keys]))
    require_close([np.load(io.BytesIO(written[key]["v.npy"])) for key in keys], expected, tolerance)


def report_of(output: str) -> tuple[dict, dict[int, float]]:
    """A simulated run's JSON report, and the seconds that each accelerator worked."""
    lines = output.splitlines()
    own = [line.split()[-2:] for line in lines if line.startswith(simulated.REPORT)]
    report = "\n".join(line for line in lines if not line.startswith(simulated.REPORT))
    return json.loads(report), {int(number): float(seconds) for number, seconds in own}


class Pair:
    """One pipeline on a smaller and a larger dataset."""

    def __init__(
        self, folder: Path, sources: dict[int, Path], rate: float, devices: int = 1, **spec: object
    ) -> None:
        self.sources, self._device = sources, (rate, devices)
        self.runs = {n: pipeline(folder / str(n), source, **spec) for n, source in sources.items()}
        self.added = max(sources) - min(sources)
        self.reports, self.megabytes, self.least_busy = {}, {}, []

    def seconds(self) -> float:
        taken, worked = {}, {}
        for count, ours in self.runs.items():
            ours.clear()
            taken[count], self.megabytes[count], output = ours.command("run", *self._device)
            self.reports[count], worked[count] = report_of(output)
        small, large = sorted(taken)
        added = (worked[large].get(n, 0) - worked[small].get(n, 0) for n in range(self._device[1]))
        self.least_busy.append(min(added) / (taken[large] - taken[small]))
        return taken[large] - taken[small]

    def check(self) -> None:
        count = min(self.runs)
        check_tars(self.runs[count].folder / "shards", self.sources[count])
        if any(report["kept"] != count for count, report in self.reports.items()):
            raise SystemExit("Samples went missing.")


def tar_sources(folder: Path, *counts: int) -> dict[int, Path]:
    return {count: data.tars(folder / f"in{count}", count) for count in counts}


def busy(folder: Path) -> Iterator[Row]:
    sources = tar_sources(folder, 1000, 9000)
    kinds = {"one image encoder": {}, "with a text encoder and a filter": {"text": True}}
    kinds["the same, no pixel cache"] = {"text": True, **_REGIMES[", no pixel cache"]}
    for number, (name, spec) in enumerate(kinds.items()):
        pair = Pair(folder / str(number), sources, RATE, **spec)
        seconds = alternate({name: pair.seconds}, pair.check)[name]
        working = pair.added / RATE * (1 + ("text" in spec) / simulated.TEXT_SPEED)
        work = f"Simulated accelerator of {RATE} images/s, {name}"
        figures = f"{working:.1f} s of {seconds:.1f} s"
        yield Row(work, "share of the time busy", figures, working / seconds, 0.95)


def devices(folder: Path, count: int = 4, rate: int = 60) -> Iterator[Row]:
    """The smaller run is long enough for every server to have started."""
    pair = Pair(folder, tar_sources(folder, 5000, 14_000), rate, count)
    seconds = alternate({"devices": pair.seconds}, pair.check)["devices"]
    work = f"{count} simulated accelerators of {rate} images/s, with no option set"
    figures, least = f"{pair.added / seconds:.0f} images/s", statistics.median(pair.least_busy)
    yield Row(work, "share of the time that the idlest was busy", figures, least, 0.9)


def short_texts(folder: Path, counts: tuple[int, int] = (40_000, 240_000)) -> Iterator[Row]:
    texts, runs = data.texts(max(counts), 12), {}
    for count in counts:
        runs[count] = ours = Ours(
            folder / str(count),
            source={"kind": "table", "path": "in.parquet", "key": "id", "texts": {"text": "text"}},
            text_embeddings={"minilm": {"model": MINILM}},
            exports={"out": {"kind": "parquet", "path": "shards", "arrays": {"v": "minilm/text"}}},
        )
        rows = {"id": [f"{n:09d}" for n in range(count)], "text": texts[:count]}
        pq.write_table(pa.table(rows), ours.folder / "in.parquet")

    def with_ours(ours: Ours) -> float:
        ours.clear()
        return ours.command("run", math.inf).seconds

    def with_the_loop(ours: Ours) -> float:
        files = (str(ours.folder / name) for name in ("in.parquet", "loop.parquet"))
        return process([sys.executable, text_loop.__file__, MINILM, *files]).seconds

    def difference(run: Callable[[Ours], float]) -> float:
        return run(runs[max(counts)]) - run(runs[min(counts)])

    def check() -> None:
        ours, theirs = (
            pq.read_table(runs[max(counts)].folder / n) for n in ("shards", "loop.parquet")
        )
        for mine, other in ("key", "id"), ("text", "text"), ("v", "v"):
            if not ours[mine].equals(theirs[other]):
                raise SystemExit(f"The column {mine} differs from the loop's.")

    contenders = {
        "ours": partial(difference, with_ours),
        "loop": partial(difference, with_the_loop),
    }
    seconds, added = alternate(contenders, check), max(counts) - min(counts)
    work = f"{added:,} short texts, Parquet to Parquet, a model that costs nothing"
    yield faster(work, "a tokenizer and pyarrow loop", added, seconds["ours"], seconds["loop"], 1)


def free(folder: Path) -> Iterator[Row]:
    sources = tar_sources(folder, 3000, 13_000)
    pairs = {
        name: Pair(folder / str(number), sources, math.inf, **spec)
        for number, (name, spec) in enumerate(_REGIMES.items())
    }

    def rival(name: str) -> float:
        taken, python = [], _DAFT if name == "daft" else sys.executable
        for count, source in sources.items():
            shutil.rmtree(out := folder / f"{name}{count}", ignore_errors=True)
            taken.append(
                process([str(python), rivals.__file__, name, str(source), str(out)]).seconds
            )
        return taken[1] - taken[0]

    targets = {"loop": 2, "ray_data": 1.2, "daft": 1.2}
    if not _DAFT.exists():
        print(
            f"Daft is left out: `make bench` installs it in {_DAFT.parent.parent}.", file=sys.stderr
        )
        del targets["daft"]

    def check() -> None:
        for pair in pairs.values():
            pair.check()
        for name in targets:
            check_tars(folder / f"{name}3000", sources[3000], 0.03 if name == "daft" else 0)

    contenders = {name: pair.seconds for name, pair in pairs.items()}
    seconds = alternate(contenders | {name: partial(rival, name) for name in targets}, check)
    for regime, pair in pairs.items():
        for name, target in targets.items():
            work = f"A model that costs nothing{regime}"
            yield faster(work, name, pair.added, seconds[regime], seconds[name], target)


def first_batch(folder: Path, counts: tuple[int, int] = (5, 500)) -> Iterator[Row]:
    """The tars are hard links to one, which the scan reads as it would any other."""
    (tar,) = data.tars(folder / "one", 1000).glob("*.tar")

    def seconds(count: int) -> float:
        source = folder / f"in{count}"
        if not source.exists():
            source.mkdir()
            for number in range(count):
                os.link(tar, source / f"{number:05d}.tar")
        (ours := pipeline(folder / str(count), source, preprocess={"cache_pixels": False})).clear()
        start, command = time.perf_counter(), ours.arguments("run", RATE)
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as run:
            if not any(line.startswith(simulated.FIRST_BATCH) for line in run.stderr):
                raise SystemExit("No batch reached the model.")
            taken = time.perf_counter() - start
            run.terminate()
            run.communicate()
        return taken

    taken = alternate({count: partial(seconds, count) for count in counts}, lambda: None)
    few, many = taken.values()
    work, figures = f"Time to the first batch, {counts[1]} tars", f"{many:.1f} s, {few:.1f} s"
    yield Row(work, f"{counts[0]} tars", figures, many / few, 1.2, at_most=True)
