"""What an image encoder asks of preprocessing."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from embedding_assets.core.errors import SampleError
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


class Original(NamedTuple):
    """An image's bytes, and what is to be made of them."""

    data: bytes
    digest: str
    preparations: Sequence[Preparation]


def prepare_images(
    originals: Sequence[Original], max_pixels: int, *_: object
) -> list[list[Arrays | str]]:
    """Each image is decoded once. Its results end with the reason of the first that fails."""
    results: list[list[Arrays | str]] = []
    for data, digest, preparations in originals:
        results.append([])
        try:
            picture = Picture(data, max_pixels)
            for preparation in preparations:
                results[-1].append(preparation(picture, digest))
        except SampleError as error:
            results[-1].append(str(error))
    return results
