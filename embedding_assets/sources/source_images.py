"""The source's images, as the stages and readers get them."""

from collections.abc import Callable
from functools import cached_property

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import LostImageError, SourceChangedError
from embedding_assets.core.sample import ImageRef
from embedding_assets.sources.base import ImageReader
from embedding_assets.store.locations import Location
from embedding_assets.store.packs import PackReader, pack_of


class SourceImages:
    """The source is not touched until an image is asked for."""

    def __init__(self, open_reader: Callable[[], ImageReader], packs: Location) -> None:
        self._open_reader, self._packs = open_reader, PackReader(packs)

    @cached_property
    def reader(self) -> ImageReader:
        return self._open_reader()

    def file_of(self, ref: ImageRef) -> Location | str:
        """Or the address of an image that was not downloaded."""
        if ref.is_packed:
            return self._packs.folder / pack_of(ref)
        return ref.address or self.reader.file_of(ref)

    def read(self, ref: ImageRef) -> bytes:
        """An image's bytes, which are never other than those that its digest stands for."""
        if ref.is_packed:
            if (data := self._packs.read(ref)) is None:
                raise LostImageError(self.file_of(ref))
            return data
        try:
            data = b"" if ref.address else self.reader.read(ref)
        except FileNotFoundError:
            data = b""
        if digest_bytes(data) != ref.digest:
            raise SourceChangedError(self.file_of(ref))
        return data

    def close(self) -> None:
        if "reader" in vars(self):
            self.reader.close()
