"""Defines `Media`, the interface that images and videos both implement."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from embedding_assets.core.errors import SampleError
from embedding_assets.core.options import Limits
from embedding_assets.core.sample import Arrays
from embedding_assets.images.pillow import Image
from embedding_assets.images.preparation import Original


class Media(ABC):
    """Opens, probes, decodes and previews the files of one kind of media.

    The methods are called on many threads. They raise `SampleError` for a file that cannot be used.
    """

    reads_in_pieces: ClassVar[bool] = False
    """Whether a method's `content` may be a `LargeFile`. Otherwise it is always bytes."""

    @abstractmethod
    def rules(self, limits: Limits) -> tuple[object, ...]:
        """Return the settings that decide whether a file is accepted. When they change, files are
        probed again."""

    @abstractmethod
    def open(self, content: Any, limits: Limits) -> Any:
        """Read a file's header, and return the object that preparations take. That object decodes
        the file only once."""

    @abstractmethod
    def probe(self, opened: Any, *, decode: bool) -> tuple[Arrays, str]:
        """Return the header to store, such as the size, and a remark on it. With `decode`, also
        find the damage that only decoding shows."""

    @abstractmethod
    def preview(self, content: Any, limits: Limits, side: int) -> Image.Image:
        """Return an upright RGB picture of the file, with no side longer than `side`."""

    def prepare(self, original: Original, limits: Limits) -> Iterator[Arrays | str]:
        """Yield each preparation's arrays for a file. At the first failure, yield its reason as a
        string and stop."""
        try:
            opened = self.open(original.data, limits)
            for preparation in original.preparations:
                yield preparation(opened, original.digest)
        except SampleError as error:
            yield str(error)
