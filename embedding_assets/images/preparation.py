"""Defines `Preparation`, the interface of an image encoder's preprocessing."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from embedding_assets.core.sample import Arrays
from embedding_assets.images.decode import Picture

_CHUNK_BYTES = 2 << 20


class Preparation(Protocol):
    """Turns a picture into the arrays that a model starts from. It is called on many threads."""

    @property
    def fingerprint(self) -> str:
        """A hash of the settings. Preparations with equal arrays share it, and so one pixel
        cache."""

    @property
    def nbytes(self) -> int | None:
        """The approximate size of one result in bytes, or None if results must not be cached."""

    def batch_order(self, width: int, height: int, orientation: int) -> tuple[float, ...]:
        """Return a sort key that groups the images whose results have the same size."""

    def __call__(self, picture: Picture, digest: str) -> Arrays: ...


def chunk_size(preparation: Preparation) -> int:
    """Return how many images to hand to a decoding thread at once."""
    return max(1, min(16, _CHUNK_BYTES // (preparation.nbytes or _CHUNK_BYTES)))


class Original(NamedTuple):
    """A file's bytes and digest, and the preparations to apply to the file."""

    data: bytes
    digest: str
    preparations: Sequence[Preparation]
