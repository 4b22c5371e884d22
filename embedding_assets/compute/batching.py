"""Groups a model's inputs into batches, which are filled to a number of tokens."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from embedding_assets.compute.failures import Failure
from embedding_assets.core.sample import Arrays

_MOST_OUTPUT_BYTES = 256 << 20
_FIRST_TOKENS = 8192
"""The most tokens in a batch, until a first batch has shown how large the outputs are."""

T = TypeVar("T")
Sharing: TypeAlias = Literal["any", "equal_lengths", "none"]
"""Says which inputs of one shape may share a batch without changing each other's values."""


class Prepared(NamedTuple):
    """One input, ready to be put in a batch."""

    inputs: Any
    tokens: int
    """The input's cost in a batch: a text's tokens, or an image's patches."""
    shape: Hashable = None
    """Only inputs of one shape share a batch."""
    remark: str = ""


class Encoded(NamedTuple):
    """A model's results for one batch."""

    positions: list[int]
    """The position of each of `items` among the inputs of their request."""
    items: Sequence[Arrays]
    remarks: list[str]
    failures: list[Failure]
    seconds: Mapping[str, float]
    """The time that the batch took, by activity."""
    decoder: str = ""
    """`nvjpeg` if the GPU decoded the request's plain JPEGs, and `refused` if it would not."""


class BatchLimit:
    """Limits the size of a batch. The limit shrinks for good when the device runs out of memory."""

    def __init__(
        self, tokens: int, most_items: int, items: int | None, sharing: Sharing = "any"
    ) -> None:
        """Set the limits. `items` is the user's batch size, which replaces every other limit."""
        self._sharing, self._chosen = sharing, items is not None
        self._items = items or most_items
        self._tokens: float = math.inf if self._chosen else tokens
        self._tokens_by_output: float = math.inf if self._chosen else _FIRST_TOKENS

    def allows(self, items: int, longest: int) -> bool:
        return items <= self._items and items * longest <= min(self._tokens, self._tokens_by_output)

    def full_batch(self, tokens: int) -> int:
        """Return how many inputs of this many tokens fill a batch."""
        return max(1, int(min(self._items, self._tokens / tokens)))

    def saw_output(self, tokens: int, size: int) -> None:
        """Limit later batches by output size, given that `tokens` tokens produced `size` bytes.

        The outputs of a few batches wait in the host's memory at a time, which on CUDA is pinned.
        """
        if not self._chosen:
            self._tokens_by_output = tokens * _MOST_OUTPUT_BYTES / max(size, 1)

    def may_share(self, first: Prepared, second: Prepared) -> bool:
        if self._sharing == "equal_lengths" and first.tokens != second.tokens:
            return False
        return self._sharing != "none" and first.shape == second.shape

    def halve(self, items: int, longest: int) -> None:
        self._tokens = min(self._tokens, items * longest // 2)


def batches(
    inputs: Iterable[tuple[T, Prepared]], limit: BatchLimit
) -> Iterator[list[tuple[T, Prepared]]]:
    """Cut `inputs` into batches in the order given; the caller sorts them by length or shape."""
    batch: list[tuple[T, Prepared]] = []
    longest = 0
    for entry in inputs:
        prepared = entry[1]
        longest = max(longest, prepared.tokens)
        if batch and not (
            limit.may_share(batch[0][1], prepared) and limit.allows(len(batch) + 1, longest)
        ):
            yield batch
            batch, longest = [], prepared.tokens
        batch.append(entry)
    if batch:
        yield batch
