"""The command line on simulated accelerators: `python -m benchmarks.simulated RATE run FILE`.

Models are loaded as usual, but their forward pass is replaced. It uses next to no CPU, and takes
1/RATE seconds an image and a tenth of that a text. As on CUDA, a call returns at once unless a
batch is queued already, and events tell when the work has ended. A rate of `inf` costs nothing.
A rate of `60x4` gives four accelerators. Each prints the seconds for which it worked, at its end.
"""

import atexit
import os
import sys
import time

from embedding_assets.compute import child_process
from embedding_assets.serving.server import ModelServer

GRID = 32
"""An image's vector is its pixels at this spacing: 147 values for 224 pixels."""
TEXT_SPEED = 10
REPORT = "simulated accelerator:"
FIRST_BATCH = "simulated accelerator has begun"


def in_child_processes(statement: str, patch=setattr) -> None:
    """Have every worker and model server run a statement as it starts."""
    main = child_process._MAIN.replace("; _main()", f"; {statement}; _main()")
    patch(child_process, "_MAIN", main)


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.perf_counter()))


class Event:
    def __init__(self, moment: float) -> None:
        self.moment = moment

    def synchronize(self) -> None:
        _sleep_until(self.moment)

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end.moment - self.moment)


class Accelerator:
    def __init__(self, rate: float, count: int = 1) -> None:
        self.rate, self._count, self._last_start, self._free = rate, count, 0.0, 0.0
        self.worked, self._has_begun = 0.0, False

    def launch(self, images: float) -> None:
        if images > 3 and not self._has_begun:  # The trials of a loaded model are smaller.
            self._has_begun = True
            os.write(2, f"{FIRST_BATCH}\n".encode())
        _sleep_until(self._last_start)
        self._last_start = max(time.perf_counter(), self._free)
        self._free = self._last_start + images / self.rate
        self.worked += images / self.rate

    def mark(self) -> Event:
        return Event(max(time.perf_counter(), self._free))

    def install(self, patch=setattr) -> None:
        import torch

        from embedding_assets.compute import device
        from embedding_assets.compute.inference import Model

        def call(_, batch):
            if "pixels" in batch:
                self.launch(len(batch["pixels"]))
                return {"embedding": batch["pixels"][:, ::GRID, ::GRID].flatten(1).float()}
            self.launch(len(batch["input_ids"]) / TEXT_SPEED)
            total = (batch["input_ids"] * batch["attention_mask"]).sum(1, keepdim=True)
            return {"embedding": (total * torch.arange(1, 148) % 251).float()}

        patch(Model, "__call__", call)
        patch(device.Device, "mark", lambda _: self.mark())
        patch(device.Device, "batch_tokens", 65536)  # As on a large GPU.
        patch(device, "device_names", lambda _: ["cpu"] * self._count)


def simulate(setting: str) -> None:
    """Replace the device when a model is first loaded, so that torch is imported as usual."""
    rate, _, count = setting.partition("x")
    accelerator, load = Accelerator(float(rate), int(count or 1)), ModelServer._load

    def first_load(server, name):
        ModelServer._load = load
        accelerator.install()
        # One write, so that the lines of several servers do not mix.
        atexit.register(
            lambda: os.write(1, f"{REPORT} {server._number} {accelerator.worked}\n".encode())
        )
        return load(server, name)

    ModelServer._load = first_load


if __name__ == "__main__":
    from embedding_assets.cli import main

    setting = sys.argv.pop(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # A GPU's work leaves none of torch's threads spinning.
    simulate(setting)
    in_child_processes(f"from benchmarks.simulated import simulate; simulate({setting!r})")
    main()
