"""A strict stand-in for two CUDA devices: `python -m tests.cuda.stand_in SETTINGS run FILE`.

Its tensors say `cuda:0` or `cuda:1`, and hold CPU values. It keeps the rules that a real GPU
enforces, and those that a real GPU lets a program break in silence:

- An operation on tensors of two devices raises.
- A non-blocking copy to the host holds garbage until a later event of its device is waited for.
- An event can be timed only after a wait for it, or for a later event of its device.

It has no real kernels, and one stream for each device. SETTINGS is JSON: see `Settings`.
"""

import atexit
import io
import json
import os
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.simulated import in_child_processes
from embedding_assets.compute.inference import Inference
from embedding_assets.execution import host

aten, CPU, DEVICES = torch.ops.aten, torch.device("cpu"), 2
_TAKE_HOST_TENSORS = {
    aten.copy_,
    aten.index,
    aten.index_put,
    aten.index_put_,
    aten._has_compatible_shallow_copy_type,
}


class Settings(NamedTuple):
    logs: str
    """Each process writes its counts into this folder as it ends."""
    most_rows: int = 10**9
    """A larger batch of images runs out of memory."""
    dies_after: int = 10**9
    """After this many batches, a device reports an illegal memory access for good."""
    in_processes: bool = False
    """Use worker processes, and hold the first device back until the second has run a batch."""


settings, counts, current = Settings(""), Counter(), threading.local()


class Stream:
    """One device's copies to the host, which arrive only when somebody waits for them."""

    def __init__(self):
        self.copies, self.arrived, self.batches, self._lock = [], 0, 0, threading.Lock()
        self.reached = 0.0
        """When the newest event that was waited for had been recorded."""

    def synchronize(self, until=None):
        with self._lock, torch._C._DisableTorchDispatch(), torch.inference_mode():
            for target, values in self.copies[self.arrived : until]:
                target.copy_(values)
                self.arrived += 1


streams = defaultdict(Stream)


def number_of(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return getattr(current, "number", 0) if index is None else index


@contextmanager
def selected(device):
    before, current.number = number_of(), number_of(device)
    try:
        yield
    finally:
        current.number = before


class Event:
    def __init__(self, *, enable_timing=False, blocking=False):
        self._is_timed = enable_timing

    def record(self, stream):
        self._stream, self._position, self._time = stream, len(stream.copies), time.perf_counter()

    def synchronize(self):
        self._stream.batches += 1
        if self._stream.batches > settings.dies_after:
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
        self._stream.synchronize(self._position)
        self._stream.reached = max(self._stream.reached, self._time)

    def elapsed_time(self, end):
        if not (self._is_timed and end._time <= end._stream.reached):
            raise torch.AcceleratorError("CUDA error: device not ready")
        return 1000 * (end._time - self._time)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, number):
        with torch.inference_mode(False):
            layout = held.shape, held.stride(), held.storage_offset()
            tensor = cls._make_wrapper_subclass(
                cls, *layout, dtype=held.dtype, device=torch.device("cuda", number)
            )
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"{self.held} on {self.device}"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return dispatch(operation, arguments, options or {})


class Factories(TorchDispatchMode):
    """Catches the operations that make a tensor on a device from none that is there."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        return dispatch(operation, arguments, options or {})


def move(tensor, device, dtype, non_blocking=False, copy=False):
    source = tensor.device.index if isinstance(tensor, DeviceTensor) else None
    target = number_of(device) if device.type == "cuda" else None
    if (source, tensor.dtype) == (target, dtype) and not copy:
        return tensor
    with torch.inference_mode():
        values = getattr(tensor, "held", tensor).to(dtype, copy=True)
    if target is not None:
        counts[f"operations on cuda:{target}"] += 1
        counts["pinned uploads"] += source is None and non_blocking and tensor.is_pinned()
        return DeviceTensor(values, target)
    counts["pixels downloaded"] += dtype == torch.uint8 and values.ndim >= 3
    if not non_blocking:
        streams[source].synchronize()
        return values
    counts["late copies"] += 1
    late = torch.full_like(values, 77)  # Finite, so that no check for NaN can hide a missing wait.
    streams[source].copies.append((late, values))
    return late


def dispatch(operation, arguments, options):
    leaves, kind = pytree.tree_leaves((arguments, options)), operation.overloadpacket
    there = [leaf for leaf in leaves if isinstance(leaf, DeviceTensor)]
    named = next((leaf for leaf in leaves if isinstance(leaf, torch.device)), None)
    if not there and not (named and named.type == "cuda"):
        return operation(*arguments, **options)
    if kind in (aten.to, aten._to_copy) and named:
        given = dict(zip((a.name for a in operation._schema.arguments), arguments, strict=False))
        given |= options
        dtype, copy = given.get("dtype") or given["self"].dtype, given.get("copy")
        return move(given["self"], named, dtype, given.get("non_blocking", False), copy)
    if kind in (aten.to, aten.type_as):
        return operation.decompose(*arguments, **options)
    devices = {str(leaf.device) for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim}
    if len(devices - ({"cpu"} if kind in _TAKE_HOST_TENSORS else set())) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}")
    number = number_of(named) if named and named.type == "cuda" else there[0].device.index
    counts[f"operations on cuda:{number}"] += 1
    if kind in (aten.conv2d, aten.convolution) and len(arguments[0]) > settings.most_rows:
        counts["out of memory"] += 1
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def on_host(leaf):
        return CPU if isinstance(leaf, torch.device) else getattr(leaf, "held", leaf)

    arguments, options = pytree.tree_map(on_host, (arguments, options))
    with torch.inference_mode():
        result = operation(*arguments, **options)
    if named == CPU:
        return result
    tensors = (leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
    changed = {id(on_host(t)): t for t in tensors} if operation._schema.is_mutable else {}
    return pytree.tree_map_only(
        torch.Tensor,
        lambda tensor: (
            changed[id(tensor)] if id(tensor) in changed else DeviceTensor(tensor, number)
        ),
        result,
    )


def pin_memory(tensor):
    counts[f"operations on cuda:{number_of()}"] += 1  # It opens a context on the current device.
    pinned = tensor.clone()
    pinned.was_pinned = True
    return pinned


def decode_jpeg(files, mode, device):
    counts["decoded on the device"] += len(files)
    images = (Image.open(io.BytesIO(file.numpy())).convert("RGB") for file in files)
    return [torch.from_numpy(np.array(image)).permute(2, 0, 1).to(device) for image in images]


def _catch_factories(run):
    """Wrap a thread's main function, as a dispatch mode holds for one thread only."""

    def wrapped(*arguments):
        torch._C._set_only_lift_cpu_tensors(True)
        with Factories():
            return run(*arguments)

    return wrapped


def _hold_back_the_first_device():
    """The second server takes seconds to start, and tiny models would be done by then."""
    run, used = Inference.run, Path(settings.logs, "second device used")

    def held_back(inference, inputs, names, since=0):
        if since and inference.model.device.target.index:
            used.touch()
        deadline = time.monotonic() + 120
        while since and not used.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        return run(inference, inputs, names, since)

    Inference.run = held_back


def install(text):
    global settings
    settings = Settings(**json.loads(text))
    # These register their operators, which looks for the real CUDA library.
    import torchvision.io
    import transformers.modeling_utils  # noqa: F401

    torch._C._ensureCUDADeviceGuardSet()
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_available=lambda: True,
        device_count=lambda: DEVICES,
        current_device=number_of,
        device=selected,
        current_stream=lambda device=None: streams[number_of(device)],
        synchronize=lambda device=None: streams[number_of(device)].synchronize(),
        Event=Event,
        get_device_name=lambda device=None: f"stand-in {number_of(device)}",
        get_device_capability=lambda device=None: (9, 0),
        get_device_properties=lambda device=None: SimpleNamespace(total_memory=80 << 30, major=9),
        is_current_stream_capturing=lambda: False,
        manual_seed_all=lambda seed: None,
        empty_cache=lambda: None,
    )
    torch.accelerator.empty_cache = lambda: None
    torch.Tensor.pin_memory = pin_memory
    torch.Tensor.is_pinned = lambda tensor: hasattr(tensor, "was_pinned")
    torchvision.io.decode_jpeg = decode_jpeg
    threading.Thread.run = _catch_factories(threading.Thread.run)
    if settings.in_processes:
        host._IMAGES_WORTH_PROCESSES = 0
        _hold_back_the_first_device()
    log = Path(settings.logs, f"{os.getpid()}.json")
    atexit.register(lambda: counts and log.write_text(json.dumps(counts)))


if __name__ == "__main__":
    from embedding_assets.cli import main

    install(given := sys.argv.pop(1))
    in_child_processes(f"from tests.cuda.stand_in import install; install({given!r})")
    _catch_factories(main)()
