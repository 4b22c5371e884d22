"""Alternating timed runs, and our pipeline as one of the contenders."""

import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import yaml

from embedding_assets import open_dataset
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.model_time import ModelTime
from embedding_assets.execution.scheduler import Scheduler
from embedding_assets.pipeline.loading import load_pipeline

ROUNDS = int(os.environ.get("ROUNDS", 3))


class Row(NamedTuple):
    work: str
    against: str
    figures: str
    ratio: float
    target: float
    at_most: bool = False

    def __str__(self) -> str:
        met = self.ratio <= self.target if self.at_most else self.ratio >= self.target
        target = f"{'≤' if self.at_most else '≥'} {self.target:g}{'' if met else ', missed'}"
        return f"| {self.work} | {self.against} | {self.figures} | {self.ratio:.3g} | {target} |"


HEADER = "| Work | Against | Ours, theirs | Ratio | Target |\n|---|---|---|---|---|"


def faster(work: str, against: str, count: int, ours: float, theirs: float, target: float) -> Row:
    return Row(
        work, against, f"{count / ours:,.1f}/s, {count / theirs:,.1f}/s", theirs / ours, target
    )


def timed(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def alternate(
    contenders: dict[str, Callable[[], float]], check: Callable[[], None], rounds: int = ROUNDS
) -> dict[str, float]:
    """Each contender's median. `check` compares their outputs, before any figure is accepted."""
    taken = {name: [] for name in contenders}
    for number in range(rounds):
        for name, run in contenders.items():
            taken[name].append(run())
        if number == 0:
            check()
    print({name: [round(s, 2) for s in found] for name, found in taken.items()}, file=sys.stderr)
    return {name: statistics.median(found) for name, found in taken.items()}


def require_close(ours, theirs, tolerance: float) -> None:
    """Each array's relative error."""
    for mine, other in zip(ours, theirs, strict=True):
        error = np.linalg.norm(np.float64(mine) - other) / np.linalg.norm(np.float64(other))
        if mine.shape != other.shape or not error <= tolerance:
            raise SystemExit(f"The outputs differ: relative error {error:.2g}, over {tolerance}.")


def checkout(commit: str, folder: Path) -> Path:
    """An earlier commit's code, to run from `folder`."""
    archive = subprocess.run(["git", "archive", commit], capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return folder


class Ours:
    """A pipeline in `folder`."""

    def __init__(self, folder: Path, **spec: object) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.file = folder, folder / "pipeline.yaml"
        self.file.write_text(yaml.safe_dump({"name": "bench", "store": "store", **spec}))
        self._servers = self.share = None

    def clear(self) -> None:
        """Forget every result, but not the models' pins."""
        for path in (
            *self.folder.glob("store/*/"),
            self.folder / "shards",
            self.folder / "dagster_home",
        ):
            if path.name != "models":
                shutil.rmtree(path, ignore_errors=True)

    def graph(self) -> Graph:
        """With its models loaded already, as the baselines' are."""
        graph = Graph(load_pipeline(self.file), servers=self._servers)
        if self._servers is None:
            self._servers = servers = graph.models.servers
            graph.store.open()
            for name in graph.spec.models:
                graph.models.load(name)
            weakref.finalize(self, type(servers).close, servers)
            servers.close = servers.unload = lambda *_: None
        return graph

    def rerun(self) -> float:
        with self.graph() as graph:
            scheduler = Scheduler(graph, (model_time := ModelTime()).add)
            seconds = timed(lambda: (scheduler.scan(), scheduler.run()))
            self.share = model_time.share()
            return seconds

    def first_run(self) -> float:
        self.clear()
        return self.rerun()

    def arguments(
        self, name: str = "run", rate: float | None = None, devices: int = 1
    ) -> list[str]:
        """With a `rate`, the command runs on simulated accelerators."""
        setting = f"{rate}x{devices}".removesuffix("x1")
        module = ["benchmarks.simulated", setting] if rate else ["embedding_assets"]
        return [sys.executable, "-m", *module, name, str(self.file), "--json"]

    def command(self, name: str = "run", rate: float | None = None, devices: int = 1) -> "Usage":
        return process(self.arguments(name, rate, devices))

    def arrays(self, column: str) -> list[np.ndarray]:
        data = open_dataset(self.file)
        return [data.get(key, column) for key in data.table()["key"]]


class Usage(NamedTuple):
    seconds: float
    megabytes: float
    output: str


# A child starts with its parent's peak memory, so it is started from a small process.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def process(command: list[str]) -> Usage:
    """A command's time, start-up included, and its peak resident memory."""
    environment = {name: value for name, value in os.environ.items() if name != "DAGSTER_HOME"}
    done = subprocess.run(
        [sys.executable, "-c", _MEASURE, *command], capture_output=True, text=True, env=environment
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    *output, usage = done.stdout.splitlines()
    seconds, peak = map(float, usage.split())
    return Usage(seconds, peak / (1e6 if sys.platform == "darwin" else 1e3), "\n".join(output))


class Totals(NamedTuple):
    """Of a command and all its processes together."""

    seconds: float
    cpu_seconds: float
    megabytes: float
    """The peak, with shared pages split (PSS). It is sampled five times a second."""
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:,.1f} | {self.cpu_seconds:,.1f} | {self.megabytes:,.0f}"


def totals(command: list[str]) -> Totals:
    environment = {name: value for name, value in os.environ.items() if name != "DAGSTER_HOME"}
    peak, start, before = 0, time.perf_counter(), sum(os.times()[2:4])
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        with psutil.Popen(command, stdout=output, stderr=errors, env=environment) as run:
            while run.poll() is None:
                with suppress(psutil.Error):
                    family = run, *run.children(recursive=True)
                    peak = max(peak, sum(member.memory_full_info().pss for member in family))
                time.sleep(0.2)
        for file in (output, errors):
            file.seek(0)
        if run.returncode:
            raise SystemExit(errors.read())
        cpu = sum(os.times()[2:4]) - before
        return Totals(time.perf_counter() - start, cpu, peak / 1e6, output.read())
