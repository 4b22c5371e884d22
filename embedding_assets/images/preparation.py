"""What an image encoder asks of preprocessing."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from embedding_assets.core.sample import Arrays
from embedding_assets.images.decode import Picture

_CHUNK_BYTES = 2 << 20


class Preparation(Protocol):
    """Turns a picture into the arrays that a model starts from. It is called on many threads."""

    @property
    def fingerprint(self) -> str:
        """Equal for preparations that give equal arrays, which then share one pixel cache."""

    @property
    def nbytes(self) -> int | None:
        """About how large one result is. None if results must not be cached."""

    def batch_order(self, width: int, height: int, orientation: int) -> tuple[float, ...]:
        """Sorting by this brings together the images that come out at one size."""

    def __call__(self, picture: Picture, digest: str) -> Arrays: ...


def chunk_size(preparation: Preparation) -> int:
    """How many images to hand to a decoding thread at once."""
    return max(1, min(16, _CHUNK_BYTES // (preparation.nbytes or _CHUNK_BYTES)))


class Original(NamedTuple):
    """An image's bytes, and what is to be made of them."""

    data: bytes
    digest: str
    preparations: Sequence[Preparation]
