"""What a run's processes cost: time under the GIL, memory, and their share of a CPU model's time.

Each figure is a difference between two whole runs, which takes start-up out.
"""

import math
import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks import baselines, data, stream
from benchmarks.encoders import DINO, best_batch, tars_of
from benchmarks.harness import Ours, Row, alternate, faster, process, require_close, timed, totals

_SAMPLES_PER_SECOND = 100


def _gil_seconds(ours: Ours) -> Counter[str]:
    """How long the driver and the model server held their GILs, by py-spy's samples. Imports are
    left out, as they vary between runs by more than all the rest takes."""
    ours.clear()
    spy = [str(Path(sys.executable).with_name("py-spy")), "record", "--gil", "--subprocesses"]
    spy += ["--nonblocking", "--format=raw", f"--rate={_SAMPLES_PER_SECOND}"]
    spy += ["--output", str(profile := ours.folder / "profile.txt")]
    # py-spy's own status is unreliable once its child has ended, so the caller checks the outputs.
    subprocess.run([*spy, "--", *ours.arguments("run", math.inf)], capture_output=True)
    by_process = defaultdict(list)
    for line in profile.read_text().splitlines():
        by_process[tuple(re.findall(r'process (\d+):"', line))].append(line)
    seconds = Counter()
    for ancestry, lines in by_process.items():
        is_server = any("compute/inference.py" in line for line in lines)
        role = "the driver" if len(ancestry) == 1 else "a model server" if is_server else "others"
        counts = (int(line.split()[-1]) for line in lines if "_find_and_load" not in line)
        seconds[role] += sum(counts) / _SAMPLES_PER_SECOND
    return seconds


def gil(folder: Path) -> Iterator[Row]:
    sources = stream.tar_sources(folder, 15_000, 55_000)
    runs = [stream.pipeline(folder / str(count), source) for count, source in sources.items()]
    small, large = map(_gil_seconds, runs)
    stream.check_tars(runs[0].folder / "shards", sources[min(sources)])
    if len(runs[1].arrays("picture/image")) != max(sources):
        raise SystemExit("Samples went missing.")
    for role in ("the driver", "a model server"):
        each = 1000 * (large[role] - small[role]) / (max(sources) - min(sources))
        yield Row(
            "A model that costs nothing",
            f"GIL time for each image in {role}",
            "ms",
            each,
            0.05,
            True,
        )


def workers(folder: Path, counts: tuple[int, int] = (2, 8)) -> Iterator[Row]:
    """The accelerator is slower than the workers, so each holds all that it may."""
    source = data.tars(folder / "in", 16_000)
    ours = stream.pipeline(folder / "ours", source)

    def peak(count: int) -> float:
        ours.clear()
        return totals([*ours.arguments("run", 300), f"--workers={count}"]).megabytes

    check = partial(stream.check_tars, ours.folder / "shards", source)
    few, many = alternate({count: partial(peak, count) for count in counts}, check).values()
    work = f"Memory of all processes (PSS), {counts[1]} workers against {counts[0]}"
    each = (many - few) / (counts[1] - counts[0])
    yield Row(work, "MB for each added worker", f"{many:,.0f} MB, {few:,.0f} MB", each, 300, True)


def cpu_model(folder: Path, counts: tuple[int, int] = (500, 1000)) -> Iterator[Row]:
    runs = [
        Ours(
            folder / str(count),
            source={"kind": "webdataset", "path": f"{source}/*.tar"},
            image_embeddings={"dino": {"model": DINO}},
            exports=tars_of("dino/image"),
        )
        for count, source in ((n, data.tars(folder / f"in{n}", n, 250)) for n in counts)
    ]
    model, processor, added = (
        baselines.load(DINO),
        baselines.image_processor(DINO),
        counts[1] - counts[0],
    )
    for number in range(32):
        (folder / f"{number}.jpg").write_bytes(data.web_jpeg(number))
    some = torch.stack(list(baselines.Photos([folder / f"{n}.jpg" for n in range(32)], processor)))
    pixels = some[torch.arange(added) % len(some)]
    batch = best_batch(model, pixels, (1, 2, 4, 8, 16, 32))

    def difference() -> float:
        for ours in runs:
            ours.clear()
        small, large = (process(ours.arguments()).seconds for ours in runs)
        return large - small

    @torch.inference_mode()
    def check() -> None:
        require_close(runs[1].arrays("dino/image")[:32], model(some).pooler_output.numpy(), 0.02)

    bare = partial(timed, partial(baselines.bare_forward, model, pixels, batch))
    seconds = alternate({"ours": difference, "bare": bare}, check)
    against = f"the bare forward pass, at its best batch ({batch})"
    yield faster("DINOv2-small on the CPU, tars to tars", against, added, *seconds.values(), 0.93)
