"""The command line on a simulated accelerator: `python -m benchmarks.simulated RATE run FILE`.

Models are loaded as usual, but their forward pass is replaced. It uses next to no CPU, and takes
1/RATE seconds an image and a tenth of that a text. As on CUDA, a call returns at once unless a
batch is queued already, and events tell when the work has ended. A rate of `inf` costs nothing.
Its last line gives the CPU seconds of the two threads that every sample must pass.
"""

import json
import os
import sys
import time

GRID = 32
"""An image's vector is its pixels at this spacing: 147 values for 224 pixels."""
TEXT_SPEED = 10


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.perf_counter()))


class Event:
    def __init__(self, moment: float) -> None:
        self.moment = moment

    def query(self) -> bool:
        return time.perf_counter() >= self.moment

    def synchronize(self) -> None:
        _sleep_until(self.moment)

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end.moment - self.moment)


class Accelerator:
    def __init__(self, rate: float) -> None:
        self.rate, self._last_start, self._free = rate, 0.0, 0.0
        self.thread_times: list[float] = []

    def launch(self, images: float) -> None:
        self.thread_times.append(time.thread_time())
        _sleep_until(self._last_start)
        self._last_start = max(time.perf_counter(), self._free)
        self._free = self._last_start + images / self.rate

    def mark(self) -> Event:
        return Event(max(time.perf_counter(), self._free))

    def install(self, patch=setattr) -> None:
        import torch

        from embedding_assets.compute.device import Device
        from embedding_assets.encoders.models.text import TextModel
        from embedding_assets.encoders.models.vision import VisionModel

        def see(_, batch):
            self.launch(len(batch["pixels"]))
            return {"embedding": batch["pixels"][:, ::GRID, ::GRID].flatten(1).float()}

        def read(_, batch):
            self.launch(len(batch["input_ids"]) / TEXT_SPEED)
            total = (batch["input_ids"] * batch["attention_mask"]).sum(1, keepdim=True)
            return {"embedding": (total * torch.arange(1, 148) % 251).float()}

        patch(VisionModel, "forward", see)
        patch(TextModel, "forward", read)
        patch(Device, "mark", lambda _: self.mark())
        patch(Device, "batch_tokens", 65536)  # As on a large GPU.


if __name__ == "__main__":
    from embedding_assets.cli import main
    from embedding_assets.encoders.base import Encoder

    accelerator, load = Accelerator(float(sys.argv.pop(1))), Encoder.load
    os.environ["OMP_NUM_THREADS"] = (
        "1"  # A GPU's work would leave none of torch's threads spinning.
    )
    # Not before a model is loaded, so that torch is imported when it would be.
    Encoder.load = lambda *arguments: accelerator.install() or load(*arguments)
    try:
        main()
    finally:
        times = accelerator.thread_times or [0]
        print(
            json.dumps({"main thread": time.thread_time(), "model's thread": times[-1] - times[0]})
        )
