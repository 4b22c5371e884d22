"""A model's errors: which may come from one input, and what is said when they do not."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from embedding_assets.compute.batching import Prepared
from embedding_assets.core.errors import EmbeddingAssetsError, SampleError, is_transient

MOST_FAILURES = 20
"""Among one shard's inputs. More point to the encoder, not to the inputs."""


class Failure(NamedTuple):
    """An input on which the model raised, when given it alone."""

    label: Any
    prepared: Prepared
    error: Exception

    def __str__(self) -> str:
        return f"{type(self.error).__name__}: {' '.join(str(self.error).split())[:200]}"

    def reason(self) -> SampleError:
        reason = SampleError("encoder_error", str(self))
        reason.__cause__ = self.error
        return reason


def may_come_from_an_input(error: Exception) -> bool:
    if isinstance(error, OSError):
        return not (error.errno or is_transient(error))
    stops = EmbeddingAssetsError | ImportError
    return isinstance(error, SampleError) or not isinstance(error, stops)


def encoder_at_fault(
    model: str, inputs: str, failures: Sequence[Failure], name: Callable[[Any], str]
) -> EmbeddingAssetsError:
    frame = traceback.extract_tb(failures[0].error.__traceback__)[-1]
    names = ", ".join(name(failure.label) for failure in failures[:3])
    error = EmbeddingAssetsError(
        f"The encoder {model!r} raises on {inputs}, such as {names}: {failures[0]} "
        f"({frame.filename}, line {frame.lineno}). Fix the encoder or its options, or leave those "
        "inputs out, and run again."
    )
    error.__cause__ = failures[0].error
    return error
