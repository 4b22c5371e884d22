"""Gives stages and readers the bytes of a sample's images, from the source or from the store."""

from collections.abc import Callable
from functools import cached_property

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import LostImageError, SourceChangedError
from embedding_assets.core.large_file import LARGE_BYTES, LargeFile
from embedding_assets.core.sample import ImageRef
from embedding_assets.sources.base import ImageReader
from embedding_assets.store.locations import Location
from embedding_assets.store.packs import PackReader, pack_of


def is_a_large_file(ref: ImageRef) -> bool:
    """Return whether this is a separate file, too large to hold in memory without need."""
    return ref.size > LARGE_BYTES and not (ref.member or ref.is_packed or ref.address)


class SourceImages:
    """Reads images from the source or the store's packs. The source is opened at first use."""

    def __init__(self, open_reader: Callable[[], ImageReader], packs: Location) -> None:
        self._open_reader, self._packs = open_reader, PackReader(packs)

    @cached_property
    def reader(self) -> ImageReader:
        return self._open_reader()

    def file_of(self, ref: ImageRef) -> Location | str:
        """Return the file that holds an image, or the URL of an image that was not downloaded."""
        if ref.is_packed:
            return self._packs.folder / pack_of(ref)
        return ref.address or self.reader.file_of(ref)

    def read(self, ref: ImageRef) -> bytes:
        """Return an image's bytes. Raise if they are missing or no longer match their digest."""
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

    def open_large(self, ref: ImageRef) -> LargeFile | None:
        """Open a large file to be read in pieces. Return None for one that `read` should read."""
        if not is_a_large_file(ref):
            return None
        try:
            return LargeFile((file := self.reader.file_of(ref)).open(ref.stamp), ref.digest, file)
        except FileNotFoundError:
            raise SourceChangedError(self.file_of(ref)) from None

    def close(self) -> None:
        if "reader" in vars(self):
            self.reader.close()
