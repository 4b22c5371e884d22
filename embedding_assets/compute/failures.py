"""Tells a model's errors that one input may have caused from those that are the model's fault."""

import traceback
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import NamedTuple

from embedding_assets.core.errors import EmbeddingAssetsError, SampleError, is_transient

MOST_FAILURES = 20
"""The most inputs of one shard on which a model may raise. With more, the encoder is blamed."""


class Failure(NamedTuple):
    """An input for which the model gave no arrays."""

    position: int
    """The input's position in its request."""
    reason: SampleError
    place: str = ""
    """The file and line at which the model raised, if it did."""

    @classmethod
    def from_error(cls, position: int, error: Exception) -> "Failure":
        words = " ".join(str(error).split())[:200]
        reason = SampleError("encoder_error", f"{type(error).__name__}: {words}")
        reason.__cause__, frame = error, traceback.extract_tb(error.__traceback__)[-1]
        return cls(position, reason, f"{frame.filename}, line {frame.lineno}")


def may_come_from_an_input(error: Exception) -> bool:
    if isinstance(error, OSError):
        return not (error.errno or is_transient(error))
    stops = EmbeddingAssetsError | ImportError | CancelledError
    return isinstance(error, SampleError) or not isinstance(error, stops)


def encoder_at_fault(
    model: str, inputs: str, failure: Failure, names: Sequence[str]
) -> EmbeddingAssetsError:
    """Return the error for a model that raises too often. `names` identify the failed inputs."""
    error = EmbeddingAssetsError(
        f"The encoder {model!r} raises on {inputs}, such as {', '.join(names[:3])}: "
        f"{str(failure.reason).partition(': ')[2]} ({failure.place}). Fix the encoder or its "
        "options, or leave those inputs out, and run again."
    )
    error.__cause__ = failure.reason.__cause__
    return error
