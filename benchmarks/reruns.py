"""What a rerun costs, start-up, and how memory grows."""

import json
import sys
from collections.abc import Iterator
from functools import partial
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


def edit(folder: Path, each: int = 10) -> Iterator[Row]:
    """Small shards and a tiny model, so that what each shard costs shows."""
    model = architectures.gemma(folder / "model", tiny=True)
    captions, edits = data.texts(1000 * each, 12), counting()

    def pipeline(shards: int) -> Ours:
        (folder / str(shards)).mkdir()
        return Ours(
            folder / str(shards),
            source=data.text_source(folder / str(shards), captions[: shards * each]),
            shard_size=each,
            text_embeddings={"text": {"model": model, "pooling": "mean"}},
            filters=[{"kind": "duplicates"}],
            exports=tars_of("text/caption"),
        )

    runs, reports = {shards: pipeline(shards) for shards in (100, 1000)}, {}
    for ours in runs.values():
        ours.command()

    def rerun(shards: int) -> float:
        captions[55] = f"edited {next(edits)}"
        data.text_source(runs[shards].folder, captions[: shards * each])
        seconds, _, output = runs[shards].command()
        reports[shards] = json.loads(output)["columns"]["text/caption"]
        return seconds

    def check() -> None:
        _require(
            all(r == {"computed": 1, "reused": n * each - 1} for n, r in reports.items()),
            "one row to be computed",
        )

    seconds = alternate({shards: partial(rerun, shards) for shards in runs}, check)
    work = f"One caption edited, with `duplicates`, 1,000 shards of {each}, whole process"
    figures = f"{seconds[1000]:.1f} s, {seconds[100]:.1f} s"
    yield Row(work, "100 shards", figures, seconds[1000] / seconds[100], 1.5, True)


def startup(folder: Path) -> Iterator[Row]:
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
    yield Row(
        "Start-up: `run` on one image, with a new Dagster home",
        "importing torch and loading DINOv2-small",
        f"{seconds['ours']:.1f} s, {seconds['script']:.1f} s",
        seconds["ours"] / seconds["script"],
        1.3,
        True,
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
