"""Reads the layers of a `linear_head` filter from a safetensors file."""

import re
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, deserialize

from embedding_assets.core.sample import Array, Arrays

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_STATISTIC = re.compile(r"(?:.*\.)?(mean|variance|std)")
_LEAST_STD = 1e-7
"""The lower bound on a standard deviation, as in Keras, where the usual safety head is from."""


class HeadError(Exception):
    """Raised for an unusable head file. The message is written to follow the file's name."""


class Layer(NamedTuple):
    """One linear layer of a head."""

    name: str
    weight: Array
    """The weights, with the shape (outputs, inputs)."""
    bias: Array


class Head(NamedTuple):
    """A chain of linear layers, with an optional mean and std for its input, all in float64."""

    layers: list[Layer]
    """The layers from input to output. The last has one output."""
    mean: Array | None
    std: Array | None
    contents: str
    """The names and shapes of the file's tensors, for error messages."""

    @property
    def width(self) -> int:
        return int(self.layers[0].weight.shape[1])


def read_head(data: bytes) -> Head:
    """Parse the bytes of a safetensors file as a head. Raises HeadError if it is not one."""
    try:
        entries = deserialize(data)  # type: ignore[no-untyped-call]
        tensors = {name: _widen(**entry) for name, entry in entries}
    except (SafetensorError, KeyError):
        raise HeadError(
            "is not a safetensors file of floating-point tensors. Save the head with "
            "`safetensors.torch.save_file(head.state_dict(), path)`."
        ) from None
    contents = ", ".join(f"{name} {tensors[name].shape}" for name in sorted(tensors, key=_natural))
    head = _one_layer(tensors, contents) or _several_layers(dict(tensors), contents)
    if head is None:
        raise HeadError(
            f"is not a chain of linear layers that ends in one output. It holds: "
            f"{contents or 'nothing'}. Save only each layer's `weight` (outputs, inputs) and "
            "`bias`, numbered in their order, and perhaps the input's `mean` with its `variance` "
            "or `std`; or write the head as a filter of your own."
        )
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise HeadError("holds NaN or infinity. Save it again.")
    return head


def _one_layer(tensors: Arrays, contents: str) -> Head | None:
    """Read the tensors as one layer, or return None. The weight may have any name, and be 1-D."""
    weights = [t for t in tensors.values() if t.size > 1 and t.shape[:-1] in ((), (1,))]
    biases = [t for name, t in tensors.items() if t.size == 1 and name.endswith("bias")]
    if len(weights) != 1 or len(biases) > 1 or len(tensors) != 1 + len(biases):
        return None
    bias = biases[0].ravel() if biases else np.zeros(1)
    return Head([Layer("", weights[0].reshape(1, -1), bias)], None, None, contents)


def _several_layers(tensors: Arrays, contents: str) -> Head | None:
    layers = []
    for name in [name for name, t in tensors.items() if name.endswith("weight") and t.ndim == 2]:
        weight, stem = tensors.pop(name), name.removesuffix("weight")
        layers.append(Layer(stem, weight, tensors.pop(f"{stem}bias", np.zeros(len(weight)))))
    found = {m[1]: t.ravel() for name, t in tensors.items() if (m := _STATISTIC.fullmatch(name))}
    known = sorted(found) in ([], ["mean", "std"], ["mean", "variance"])
    if not known or len(found) != len(tensors) or not (chain := _chained(layers)):
        return None
    if any(len(values) != chain[0].weight.shape[1] for values in found.values()):
        return None
    std = np.sqrt(np.maximum(found["variance"], 0)) if "variance" in found else found.get("std")
    std = None if std is None else np.maximum(std, _LEAST_STD)
    return Head(chain, found.get("mean"), std, contents)


def _chained(layers: list[Layer]) -> list[Layer] | None:
    """Order the layers from input to output, or return None if they form no clear chain.

    A file keeps no order. So the layers are matched by shape from the output backwards, and numbers
    in their names break ties.
    """
    left, chain, width = sorted(layers, key=lambda layer: _natural(layer.name)), list[Layer](), 1
    while left:
        fitting = [n for n, layer in enumerate(left) if len(layer.weight) == width]
        if len({re.sub(r"[0-9]+", "", left[n].name) for n in fitting}) != 1:
            return None
        chain.insert(0, layer := left.pop(fitting[-1]))
        if layer.bias.shape != (width,):
            return None
        width = layer.weight.shape[1]
    return chain


def _natural(name: str) -> str:
    """Return a sort key that puts `layers.2` before `layers.10`."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(9), name)


def _widen(dtype: str, shape: list[int], data: bytes) -> Array:
    """Decode a tensor's bytes as float64. The library's own NumPy reader cannot read bfloat16."""
    values = np.frombuffer(data, _DTYPES[dtype])
    if dtype == "BF16":
        values = (values.astype("<u4") << 16).view("<f4")
    return values.astype(np.float64).reshape(shape)
