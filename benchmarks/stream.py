"""How well a run feeds a model: whole processes, tars to tars, on a simulated accelerator.

Each figure is a difference between a larger and a smaller dataset, which takes start-up out.
"""

import io
import json
import math
import shutil
import statistics
import sys
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import architectures, data, rivals, simulated
from benchmarks.encoders import tars_of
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


class Pair:
    """One pipeline on a smaller and a larger dataset."""

    def __init__(self, folder: Path, sources: dict[int, Path], rate: float, **spec: object) -> None:
        self.sources, self._rate = sources, rate
        self.runs = {n: pipeline(folder / str(n), source, **spec) for n, source in sources.items()}
        self.added = max(sources) - min(sources)
        self.reports, self.megabytes, self.threads = {}, {}, defaultdict(list)

    def seconds(self) -> float:
        taken, cpu = {}, {}
        for count, ours in self.runs.items():
            ours.clear()
            taken[count], self.megabytes[count], output = ours.command("run", self._rate)
            report, _, threads = output.rpartition("\n")
            self.reports[count], cpu[count] = json.loads(report), json.loads(threads)
        for name, seconds in cpu[max(cpu)].items():
            self.threads[name].append(seconds - cpu[min(cpu)][name])
        return taken[max(taken)] - taken[min(taken)]

    def check(self) -> None:
        count = min(self.runs)
        check_tars(self.runs[count].folder / "shards", self.sources[count])
        if any(report["kept"] != count for count, report in self.reports.items()):
            raise SystemExit("Samples went missing.")


def _sources(folder: Path, *counts: int) -> dict[int, Path]:
    return {count: data.tars(folder / f"in{count}", count) for count in counts}


def busy(folder: Path) -> Iterator[Row]:
    sources = _sources(folder, 3000, 12_000)
    kinds = {"one image encoder": {}, "with a text encoder and a filter": {"text": True}}
    kinds["the same, no pixel cache"] = {"text": True, **_REGIMES[", no pixel cache"]}
    for number, (name, spec) in enumerate(kinds.items()):
        pair = Pair(folder / str(number), sources, RATE, **spec)
        seconds = alternate({name: pair.seconds}, pair.check)[name]
        working = pair.added / RATE * (1 + ("text" in spec) / simulated.TEXT_SPEED)
        work = f"Simulated accelerator of {RATE} images/s, {name}"
        yield Row(
            work,
            "share of the time busy",
            f"{working:.1f} s of {seconds:.1f} s",
            working / seconds,
            0.95,
        )
        idle = 1000 * (seconds - working) / pair.added
        yield Row(work, "idle time for each sample", "ms", idle, 0.15, True)


def free(folder: Path) -> Iterator[Row]:
    sources = _sources(folder, 3000, 13_000)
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

    targets = {"loop": 1.5, "ray_data": 1.2, "daft": 1.2}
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
        for thread, found in pair.threads.items():
            each = 1000 * statistics.median(found) / pair.added
            yield Row(work, f"CPU time of the {thread} for each sample", "ms", each, 0.15, True)
