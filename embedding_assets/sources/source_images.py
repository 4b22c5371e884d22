"""The source's images, as the stages and readers get them."""

from collections.abc import Callable
from functools import cached_property

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import SourceChangedError
from embedding_assets.core.sample import ImageRef
from embedding_assets.sources.base import ImageReader


class SourceImages:
    """The source is not touched until an image is asked for."""

    def __init__(self, open_reader: Callable[[], ImageReader]) -> None:
        self._open_reader = open_reader

    @cached_property
    def reader(self) -> ImageReader:
        return self._open_reader()

    def read(self, ref: ImageRef) -> bytes:
        """An image's bytes, which are never other than those that its digest stands for."""
        try:
            data = self.reader.read(ref)
        except FileNotFoundError:
            data = b""
        if digest_bytes(data) != ref.digest:
            raise SourceChangedError(self.reader.root / ref.path)
        return data

    def close(self) -> None:
        if "reader" in vars(self):
            self.reader.close()
