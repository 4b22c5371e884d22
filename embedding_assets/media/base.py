"""What every kind of media can do with a file's bytes: probe, decode and preview."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from embedding_assets.core.errors import SampleError
from embedding_assets.core.options import Limits
from embedding_assets.core.sample import Arrays
from embedding_assets.images.pillow import Image
from embedding_assets.images.preparation import Original


class Media(ABC):
    """Its methods are called on many threads. A file that cannot be used raises `SampleError`."""

    reads_in_pieces: ClassVar[bool] = False
    """Whether the `content` that it gets may be a `LargeFile`. Otherwise it is bytes."""

    @abstractmethod
    def rules(self, limits: Limits) -> tuple[object, ...]:
        """All that decides whether a file is accepted. When it changes, files are probed again."""

    @abstractmethod
    def open(self, content: Any, limits: Limits) -> Any:
        """Read a file's header. Preparations take the result, which decodes the file only once."""

    @abstractmethod
    def probe(self, opened: Any, *, decode: bool) -> tuple[Arrays, str]:
        """Return the header to store, such as the size, and a remark on it. With `decode`, also
        find the damage that only decoding shows."""

    @abstractmethod
    def preview(self, content: Any, limits: Limits, side: int) -> Image.Image:
        """Return an upright RGB picture of the file, with no side longer than `side`."""

    def prepare(self, original: Original, limits: Limits) -> Iterator[Arrays | str]:
        """Yield what each preparation makes of a file. A reason ends it at the first that fails."""
        try:
            opened = self.open(original.data, limits)
            for preparation in original.preparations:
                yield preparation(opened, original.digest)
        except SampleError as error:
            yield str(error)
