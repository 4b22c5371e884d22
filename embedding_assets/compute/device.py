"""Choosing the device and the precision."""

from dataclasses import dataclass

import torch

from embedding_assets.core.errors import PipelineError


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
    def other_gpus(self) -> int:
        return torch.cuda.device_count() - 1 if self.is_cuda else 0

    @property
    def batch_tokens(self) -> int:
        """On a CPU, small batches stay in the cache and are faster. A GPU wants to be full."""
        if not self.is_cuda:
            return 1280
        gibibytes = torch.cuda.get_device_properties(self.target).total_memory >> 30
        return 65536 if gibibytes >= 38 else 16384

    def describe(self) -> dict[str, str]:
        name = torch.cuda.get_device_name(self.target) if self.is_cuda else self.target.type
        return {"device": name, "precision": str(self.dtype).removeprefix("torch.")}
