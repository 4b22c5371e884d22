"""Runs linear layers with oneDNN on AMD processors, where torch's default, MKL, is slower.

Both libraries compute in float32, so the values differ only by rounding.
"""

from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from embedding_assets.compute.device import Device

_FEWEST_ROWS = 64
"""The fewest input rows for which oneDNN is used. On a few dozen rows it is no faster."""


class _Linear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.is_nested or input.numel() < _FEWEST_ROWS * self.in_features:
            return super().forward(input)
        output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
            input.contiguous(), self.weight, self.bias, "none", [], ""
        )
        return output


@cache
def _is_faster_here() -> bool:
    # The operator is private to torch, so a release without it just goes the usual way.
    with suppress(OSError, AttributeError, RuntimeError):
        torch.ops.mkldnn._linear_pointwise(torch.ones(2, 2), torch.ones(2, 2), None, "none", [], "")
        # With only AVX2, MKL is the faster one on AMD too.
        has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
        return has_avx512 and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


def speed_up_linear_layers(model: torch.nn.Module, device: Device) -> None:
    if device.target.type == "cpu" and device.dtype == torch.float32 and _is_faster_here():
        for layer in model.modules():
            if type(layer) is torch.nn.Linear and layer.weight.is_contiguous():
                layer.__class__ = _Linear
