"""One linear layer on a stored vector, as aesthetic and safety scorers are."""

import math
from pathlib import Path
from typing import Literal

import numpy as np
from safetensors import SafetensorError, deserialize

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import PathText, locate
from embedding_assets.core.sample import Array
from embedding_assets.filters.base import FilterContext, unit_length
from embedding_assets.filters.scoring import Scorer, VectorFilter

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class LinearHead(VectorFilter):
    path: PathText
    """A safetensors file: a weight of shape (1, width) or (width,), and perhaps a bias."""
    normalize: bool = False
    """Scale the vector to unit length first."""
    activation: Literal["none", "sigmoid"] = "none"
    keep: Literal["above", "below"] = "above"

    @property
    def keeps_above(self) -> bool:
        return self.keep == "above"

    def outside_inputs(self, context: FilterContext) -> object:
        return digest_bytes(self._bytes(context.base))

    def _bytes(self, base: Path) -> bytes:
        try:
            return locate(base, self.path).read_bytes()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise PipelineError(
                f"{self.label}: there is no file {locate(base, self.path)}. Correct `path`, which "
                "is relative to the pipeline file."
            ) from None

    def _layer(self, base: Path) -> tuple[Array, float]:
        try:
            entries = deserialize(self._bytes(base))  # type: ignore[no-untyped-call]
            tensors = {name: _widen(**entry) for name, entry in entries}
        except (SafetensorError, KeyError):
            raise PipelineError(
                f"{self.label}: {self.path} is not a safetensors file of floating-point tensors. "
                "Save the layer with `safetensors.torch.save_file(layer.state_dict(), path)`."
            ) from None
        weights = [t for t in tensors.values() if t.size > 1 and t.shape[:-1] in ((), (1,))]
        biases = [t for name, t in tensors.items() if t.size == 1 and name.endswith("bias")]
        if len(weights) != 1 or len(biases) > 1 or len(tensors) != 1 + len(biases):
            held = ", ".join(f"{name} {tensor.shape}" for name, tensor in sorted(tensors.items()))
            raise PipelineError(
                f"{self.label}: {self.path} is not one linear layer with one output. It holds: "
                f"{held or 'nothing'}. Save only a weight of shape (1, width) and its `bias`, or "
                "write a deeper head as a filter of your own."
            )
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise PipelineError(f"{self.label}: {self.path} holds NaN or infinity. Save it again.")
        return weights[0].ravel(), biases[0].item() if biases else 0.0

    def scorer(self, context: FilterContext) -> Scorer:
        weight, bias = self._layer(context.base)

        def score(vector: Array) -> tuple[float, str]:
            if len(vector) != len(weight):
                raise PipelineError(
                    f"{self.label}: {self.path} takes {len(weight)} dimensions and {self.column} "
                    f"has {len(vector)}. Use the model that the head was trained on."
                )
            value = float(weight @ (unit_length(vector) if self.normalize else vector)) + bias
            return (1 + math.tanh(value / 2)) / 2 if self.activation == "sigmoid" else value, ""

        return score


def _widen(dtype: str, shape: list[int], data: bytes) -> Array:
    """As float64. The library's own numpy reader cannot take bfloat16."""
    values = np.frombuffer(data, _DTYPES[dtype])
    if dtype == "BF16":
        values = (values.astype("<u4") << 16).view("<f4")
    return values.astype(np.float64).reshape(shape)
