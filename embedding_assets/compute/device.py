"""Choosing the device and the precision, and telling when its memory has run out."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from embedding_assets.core.errors import NoRoomError, PipelineError


@dataclass(frozen=True)
class Device:
    target: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, name: str, precision: str) -> "Device":
        if name == "auto":
            name = "cuda" if torch.cuda.is_available() else "cpu"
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
    def other_gpus(self) -> int:
        return torch.cuda.device_count() - 1 if self.is_cuda else 0

    @property
    def batch_tokens(self) -> int:
        """On a CPU, small batches stay in the cache and are faster. A GPU wants to be full."""
        if not self.is_cuda:
            return 1280
        gibibytes = torch.cuda.get_device_properties(self.target).total_memory >> 30
        return 65536 if gibibytes >= 38 else 16384

    def mark(self) -> Any:
        """An event after the work queued so far; None where a call ends only when its work has."""
        if not self.is_cuda:
            return None
        # Waiting for an event that is not `blocking` spins a core.
        event = torch.cuda.Event(enable_timing=True, blocking=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.target))
        return event

    @contextmanager
    def exact(self) -> Iterator[None]:
        """No TF32 and no autocast, whatever torch's defaults or a trainer say; then as before."""
        backends: Any = torch.backends
        cudnn, onednn = backends.cudnn, backends.mkldnn
        with ExitStack() as stack:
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
    """Only CUDA's own allocator has a class for it. The driver, cuBLAS, MPS and the CPU do not."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError)
        and bool(re.search("out of memory|allocate memory|_ALLOC_FAILED", str(error)))
    )


@contextmanager
def room_to_load(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise NoRoomError(
            f"There is not enough memory to load the model {model!r}. Free the device's memory, "
            "set `precision: bfloat16`, or choose another `compute.device` or a smaller model."
        ) from error
