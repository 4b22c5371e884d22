"""What a rerun costs, start-up, and how memory grows."""

import json
import sys
from collections.abc import Iterator
from itertools import count as counting
from pathlib import Path

from benchmarks import architectures, data
from benchmarks.encoders import DINO, tars_of
from benchmarks.harness import Ours, Row, alternate, process

_STAT_SCRIPT = """
import csv, os, sys
with open(sys.argv[1], newline="") as file:
    sizes = [os.stat(f"{sys.argv[2]}/{row['id']}.jpg").st_size for row in csv.DictReader(file)]
print(len(sizes))
"""


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise SystemExit(f"The benchmark went wrong: expected {what}.")


def _tiny(folder: Path, source: dict, side: int, **spec: object) -> Ours:
    model = architectures.dino(folder / "model", side, tiny=True, patch=side // 4)
    return Ours(
        folder,
        source=source,
        image_embeddings={"tiny": {"model": model}},
        exports=tars_of("tiny/image"),
        **spec,
    )


def unchanged(folder: Path, count: int = 100_000) -> Iterator[Row]:
    _, source = data.captioned_photos(folder, count, long_side=48)
    ours, last = _tiny(folder / "ours", source, 28), {}
    ours.command()

    def rerun() -> float:
        seconds, _, last["ours"] = ours.command()
        return seconds

    def script() -> float:
        seconds, _, last["script"] = process(
            [sys.executable, "-c", _STAT_SCRIPT, source["path"], str(folder / "images")]
        )
        return seconds

    def check() -> None:
        rows = json.loads(last["ours"])["columns"]["tiny/image"]
        _require(rows == {"computed": 0, "reused": int(last["script"])}, "every row to be reused")

    seconds = alternate({"ours": rerun, "script": script}, check)
    figures = f"{seconds['ours']:.2f} s, {seconds['script']:.2f} s"
    work = f"`run` with nothing changed, {count:,} samples, whole process"
    yield Row(
        work,
        "a script that reads the table and stats each file",
        figures,
        seconds["ours"] / seconds["script"],
        5,
        True,
    )


def changed(folder: Path, count: int = 400, shards: int = 4) -> Iterator[Row]:
    paths, source = data.captioned_photos(folder, count)
    spec = {"image_embeddings": {"dino": {"model": DINO}}, "exports": tars_of("dino/image")}
    ours, seeds, vectors = (
        Ours(folder / "ours", source=source, shard_size=count // shards, **spec),
        counting(count),
        [],
    )

    def rerun() -> float:
        vectors[:] = ours.arrays("dino/image")
        for path in paths[::100]:
            data.photo(next(seeds)).save(path, quality=88)
        return ours.rerun()

    def check() -> None:
        moved = [
            (old != new).any() for old, new in zip(vectors, ours.arrays("dino/image"), strict=True)
        ]
        _require(
            moved == [n % 100 == 0 for n in range(count)],
            "only the changed images' vectors to change",
        )

    seconds = alternate({"first": ours.first_run, "rerun": rerun}, check)
    work = f"Rerun after 1% of {count} images change, in all {shards} shards, DINOv2-small"
    yield Row(
        work,
        "the first run",
        f"{seconds['rerun']:.2f} s, {seconds['first']:.1f} s",
        seconds["rerun"] / seconds["first"],
        0.05,
        True,
    )


def startup(folder: Path) -> Iterator[str]:
    _, source = data.captioned_photos(folder, 1)
    ours = Ours(
        folder / "ours",
        source=source,
        image_embeddings={"dino": {"model": DINO}},
        exports=tars_of("dino/image"),
    )
    script = (
        f"import torch; from transformers import AutoModel; AutoModel.from_pretrained({DINO!r})"
    )

    def first() -> float:
        ours.clear()
        return ours.command().seconds

    seconds = alternate(
        {"ours": first, "script": lambda: process([sys.executable, "-c", script]).seconds},
        lambda: _require(len(ours.arrays("dino/image")) == 1, "one vector"),
    )
    yield (
        f"| Start-up: `run` on one image, with a new Dagster home | importing torch and loading "
        f"DINOv2-small | {seconds['ours']:.1f} s, {seconds['script']:.1f} s | | |"
    )


def memory(folder: Path, count: int = 1000) -> Iterator[Row]:
    """A tiny model on 224 px pixels, so that holding a shard's pixels would show."""
    few, many = (
        data.captioned_photos(folder / str(n), n, long_side=256)[1] for n in (count, 10 * count)
    )
    runs = {
        "small": _tiny(folder / "small", few, 224, shard_size=count),
        "samples": _tiny(folder / "samples", many, 224, shard_size=count),
        "shard": _tiny(folder / "shard", many, 224, shard_size=10 * count),
    }

    def peak(ours: Ours) -> float:
        ours.clear()
        return ours.command().megabytes

    def check() -> None:
        _require(
            [len(ours.arrays("tiny/image")) for ours in runs.values()]
            == [count, 10 * count, 10 * count],
            "a vector for each sample",
        )

    peaks = alternate({name: lambda ours=ours: peak(ours) for name, ours in runs.items()}, check)
    for name, work in (
        ("samples", f"{10 * count:,} samples"),
        ("shard", f"a shard of {10 * count:,}"),
    ):
        figures = f"{peaks[name]:,.0f} MB, {peaks['small']:,.0f} MB"
        yield Row(
            f"Peak memory of `run`, {work}",
            f"one shard of {count:,}",
            figures,
            peaks[name] / peaks["small"],
            1.3,
            True,
        )
