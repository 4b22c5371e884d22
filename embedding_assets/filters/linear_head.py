"""The `linear_head` filter, which scores a stored vector with a few linear layers."""

import math
from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np
from pydantic import model_validator

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import OneOrMore, PathText, invalid, locate
from embedding_assets.core.sample import Array
from embedding_assets.filters.base import FilterContext, unit_length
from embedding_assets.filters.head_layers import Head, HeadError, read_head
from embedding_assets.filters.scoring import Scorer, VectorFilter

_erf = np.vectorize(math.erf, otypes=[float])
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "tanh": np.tanh,
}


class LinearHead(VectorFilter):
    """Scores each vector with a few linear layers, as aesthetic and safety scorers do."""

    path: PathText
    """A safetensors file of the layers. With `model`, the file is in that repository, and the
    default is `model.safetensors`."""
    model: str | None = None
    """A repository on the Hugging Face hub, or a local folder, that holds the file."""
    revision: str | None = None
    """A branch, tag or commit of `model`. By default, the store pins the commit that it finds at
    first use."""
    normalize: bool = False
    """Scale the vector to unit length first."""
    hidden_activation: OneOrMore[Literal["none", "relu", "gelu", "silu", "tanh"]] | None = None
    """The activation after each layer but the last: one for all, or a list with one for each. It is
    required if there are several layers, because the file does not say."""
    activation: Literal["none", "sigmoid"] = "none"
    """The activation after the last layer."""
    keep: Literal["above", "below"] = "above"
    """Whether to keep the scores `above` the threshold, or those at and `below` it."""

    @model_validator(mode="before")
    @classmethod
    def _usual_file(cls, data: Any) -> Any:
        return {**data, "path": data.get("path", "model.safetensors")} if "model" in data else data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.revision is not None and self.model is None:
            raise invalid("applies only with `model`.", "revision")
        return self

    @property
    def keeps_above(self) -> bool:
        return self.keep == "above"

    @property
    def _name(self) -> str:
        return self.path if self.model is None else f"{self.path} of {self.model}"

    def commit(self, context: FilterContext) -> str | None:
        """Return the pinned commit if the head is on the hub, and otherwise None."""
        if self.model is None or locate(context.base, self.model).is_dir():
            return None
        return context.hub_commit(self.model, self.revision, self.path)

    def outside_inputs(self, context: FilterContext) -> object:
        return self.commit(context) or digest_bytes(self._bytes(context))

    def _bytes(self, context: FilterContext) -> bytes:
        if self.model and (commit := self.commit(context)):
            return context.hub_file(self.model, commit, self.path).read_bytes()
        file = locate(locate(context.base, self.model or "."), self.path)
        try:
            return file.read_bytes()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise PipelineError(
                f"{self.label}: there is no file {file}. Correct `path`, which is relative to "
                f"{'the pipeline file' if self.model is None else '`model`'}."
            ) from None

    def _activations(self, head: Head) -> list[Callable[[Array], Array]]:
        hidden, names = len(head.layers) - 1, self.hidden_activation or ()
        if hidden and not names:
            raise HeadError(
                f"has {len(head.layers)} layers ({head.contents}), and no file says what lies "
                f"between them. Set `hidden_activation` to one of {', '.join(_ACTIVATIONS)}: "
                "LAION's aesthetic predictor has `none`, and its NSFW detector `relu`."
            )
        if len(names) > 1 and len(names) != hidden:
            raise HeadError(
                f"has {hidden} hidden layer(s), and `hidden_activation` lists {len(names)}. Give "
                "one for each, or one for all."
            )
        return [_ACTIVATIONS[name] for name in (names if len(names) > 1 else names * hidden)]

    def scorer(self, context: FilterContext) -> Scorer:
        try:
            head = read_head(self._bytes(context))
            activations = self._activations(head)
        except HeadError as error:
            raise PipelineError(f"{self.label}: {self._name} {error}") from None
        *hidden, last = head.layers

        def score(vector: Array) -> tuple[float, str]:
            if len(vector) != head.width:
                raise PipelineError(
                    f"{self.label}: {self._name} takes {head.width} dimensions and {self.column} "
                    f"has {len(vector)}. Use the model that the head was trained on."
                )
            values = unit_length(vector) if self.normalize else vector
            if head.mean is not None:
                values = (values - head.mean) / head.std
            # One vector at a time, so that no score depends on the others of its shard.
            for layer, activate in zip(hidden, activations, strict=True):
                values = activate(layer.weight @ values + layer.bias)
            value = float(last.weight[0] @ values) + last.bias.item()
            return (1 + math.tanh(value / 2)) / 2 if self.activation == "sigmoid" else value, ""

        return score
