"""Checks, when a model loads, that each output row depends only on its own input."""

from contextlib import suppress

import torch

from embedding_assets.compute.batching import Prepared, Sharing
from embedding_assets.compute.inference import Model
from embedding_assets.core.errors import PipelineError


def agree(first: torch.Tensor, second: torch.Tensor, dtype: torch.dtype) -> bool:
    """Return whether two outputs differ by no more than rounding in `dtype` explains."""
    if first.shape != second.shape:
        return False
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    first, second = (output.cpu().double().nan_to_num(0, 0, 0) for output in (first, second))
    return bool((first - second).norm() <= tolerance * first.norm())


def values_of(output: torch.Tensor) -> list[float]:
    """Return up to about a thousand values from all over an output."""
    flat = output.cpu().double().nan_to_num(0, 0, 0).flatten()
    return list(flat[:: 1 + len(flat) // 1000].tolist())


def safe_sharing(name: str, model: Model) -> Sharing:
    """Test which inputs may share a batch: `any`, `equal_lengths` or `none`.

    Raise if the model gives different values in two passes over the same input.
    """
    probes, dtype = model.probes(), model.device.dtype

    def rows(batch: list[Prepared]) -> torch.Tensor:
        return next(iter(model(model.collate(batch)).values()))

    def survives_padding() -> bool:
        return all(
            agree(own, row[: len(own)] if row.ndim > 1 else row, dtype)
            for own, row in zip(alone, rows(probes), strict=True)
        )

    def ignores_its_neighbour() -> bool:
        # In half precision, another batch size alone can round a deep model's row far apart.
        own = alone[-1] if dtype == torch.float32 else rows([probes[-1]] * 2)[0]
        return agree(own, rows(probes[-2:])[1], dtype)

    alone = [rows([probe])[0] for probe in probes]
    model.probe_values = values_of(alone[0])
    if not agree(alone[0], rows(probes[:1])[0], dtype):
        raise PipelineError(
            f"The model {name!r} gives different values each time it runs on the same input, so "
            "they cannot be stored. Turn off the random step in its config.json, such as masking "
            "or hashing with no seed, or use another model."
        )
    with suppress(Exception):  # It may not take padding, or the device have no room for a batch.
        if probes[0].tokens != probes[-1].tokens and survives_padding():
            return "any"
    with suppress(Exception):
        if probes[-2].tokens == probes[-1].tokens and ignores_its_neighbour():
            return "equal_lengths"
    return "none"
