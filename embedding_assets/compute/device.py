"""Chooses the device and the precision, and recognises out-of-memory and device errors."""

import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from embedding_assets.core.errors import DeviceError, NoRoomError, PipelineError


class Event(Protocol):
    """A point in a device's queue of work, as `torch.cuda.Event` is."""

    def synchronize(self) -> None: ...

    def elapsed_time(self, end: Any, /) -> float: ...


class _Now:
    """The `Event` of a device whose calls return only when their work is done."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_Now") -> float:
        return 1000 * (end._time - self._time)


def device_names(choice: str) -> list[str]:
    """Return the devices that `compute.device` names. `auto` is every visible GPU, or the CPU."""
    if choice != "auto":
        return choice.split(",")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [f"cuda:{number}" for number in range(count)] or ["cpu"]


@dataclass(frozen=True)
class Device:
    """The device that a model runs on, and the precision that it computes in."""

    target: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, choice: str, precision: str) -> "Device":
        """Return the first of the devices that `choice` stands for."""
        name = device_names(choice)[0]
        target = torch.device(name)
        if target.type == "cuda" and (target.index or 0) >= torch.cuda.device_count():
            raise PipelineError(
                f"The device {name!r} is not here: torch sees {torch.cuda.device_count()} GPUs. "
                "Set the device to `auto` or `cpu`."
            )
        if target.type == "mps" and not torch.backends.mps.is_available():
            raise PipelineError("The device 'mps' is not here. Set the device to `auto` or `cpu`.")
        if precision == "auto":
            # Older GPUs only emulate bfloat16, which is slower than float32.
            native = target.type == "cuda" and torch.cuda.get_device_capability(target)[0] >= 8
            precision = "bfloat16" if native else "float32"
        return cls(target, getattr(torch, precision))

    @property
    def is_cuda(self) -> bool:
        return self.target.type == "cuda"

    @property
    def decodes_jpeg(self) -> bool:
        return self.is_cuda

    @property
    def batch_tokens(self) -> int:
        """The number of tokens to put in a batch.

        On a CPU, small batches stay in the cache and are faster. A GPU is fastest when it is full.
        """
        if not self.is_cuda:
            return 1280
        gibibytes = torch.cuda.get_device_properties(self.target).total_memory >> 30
        return 65536 if gibibytes >= 38 else 16384

    def selected(self) -> AbstractContextManager[object]:
        """Make this the thread's current GPU, so that nothing opens a context on the first GPU."""
        return torch.cuda.device(self.target) if self.is_cuda else nullcontext()

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor in memory from which this device can copy while it computes."""
        with self.selected():
            return tensor.pin_memory() if self.is_cuda and tensor.is_cpu else tensor

    def mark(self) -> Event:
        """Return an event after the work that is queued so far."""
        if not self.is_cuda:
            return _Now()
        # Waiting for an event that is not `blocking` spins a core.
        event = torch.cuda.Event(enable_timing=True, blocking=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.target))
        return event

    @contextmanager
    def exact(self) -> Iterator[None]:
        """Turn off TF32 and autocast inside the block, whatever torch's defaults or a trainer
        set."""
        backends: Any = torch.backends
        cudnn, onednn = backends.cudnn, backends.mkldnn
        with self.selected(), ExitStack() as stack:
            # torch refuses to give its older switches while they disagree with the newer ones.
            with suppress(RuntimeError):
                if cudnn.allow_tf32:
                    for flags in (cudnn.conv, cudnn.rnn):
                        stack.callback(_restore, flags, flags.fp32_precision)
                    stack.callback(setattr, cudnn, "allow_tf32", True)
                    cudnn.allow_tf32 = False
            with suppress(RuntimeError):
                if (precision := torch.get_float32_matmul_precision()) != "highest":
                    for flags in (backends.cuda.matmul, onednn.matmul):
                        stack.callback(_restore, flags, flags.fp32_precision)
                    stack.callback(torch.set_float32_matmul_precision, precision)
                    torch.set_float32_matmul_precision("highest")
            for flags in (backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv):
                if flags.fp32_precision not in ("ieee", "none"):
                    stack.callback(_restore, flags, flags.fp32_precision)
                    flags.fp32_precision = "ieee"
            if torch.is_autocast_enabled(self.target.type):
                stack.enter_context(torch.autocast(self.target.type, enabled=False))
            yield

    def describe(self) -> dict[str, str]:
        name = torch.cuda.get_device_name(self.target) if self.is_cuda else self.target.type
        return {"device": name, "precision": str(self.dtype).removeprefix("torch.")}


def _restore(flags: Any, precision: str) -> None:
    flags.fp32_precision = "none"  # If it had only followed a wider setting, it does so again.
    if flags.fp32_precision != precision:
        flags.fp32_precision = precision


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error means that memory ran out.

    Only CUDA's own allocator has an exception class for that. The errors of the driver, cuBLAS, MPS
    and the CPU are recognised by their messages.
    """
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError)
        and bool(re.search("out of memory|allocate memory|_ALLOC(ATION)?_FAILED", str(error)))
    )


def is_device_error(error: BaseException) -> bool:
    """Whether the device or one of its libraries failed, which no sample is to be blamed for."""
    return isinstance(error, torch.AcceleratorError) or (
        isinstance(error, RuntimeError)
        and bool(
            re.search(r"CUDA error|cuDNN error|\b(CU[A-Z]+|MIOPEN|HIP[A-Z]+)_STATUS_", str(error))
        )
    )


@contextmanager
def room_to_load(model: str) -> Iterator[None]:
    """Turn a lack of memory, or an unsupported GPU, during a model's load into a helpful error."""
    try:
        yield
    except Exception as error:
        if "no kernel image is available" in str(error):
            raise DeviceError(
                f"torch {torch.__version__} has no code for this GPU. Install a build of torch for "
                "its architecture, or choose another `compute.device`."
            ) from error
        if not is_out_of_memory(error):
            raise
        raise NoRoomError(
            f"There is not enough memory to load the model {model!r}. Free the device's memory, "
            "set `precision: bfloat16`, or choose another `compute.device` or a smaller model."
        ) from error
