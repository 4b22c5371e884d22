"""What an image encoder asks of preprocessing."""

from typing import Protocol

from embedding_assets.core.sample import Arrays
from embedding_assets.images.decode import Picture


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
