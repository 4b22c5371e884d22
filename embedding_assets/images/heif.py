"""Adds HEIC support to our private copy of Pillow.

The plugin that pillow_heif ships would register with the host program's Pillow instead.
"""

from typing import Any

import pillow_heif

from embedding_assets.images.pillow import Image, ImageFile


class HeifFile(ImageFile.ImageFile):
    """A Pillow plugin that reads a HEIF file's primary image, which libheif turns upright."""

    format = "HEIF"

    def _open(self) -> None:
        self._heif = pillow_heif.open_heif(self.fp)
        self._mode, self._size = self._heif.mode, self._heif.size

    def load(self) -> Any:
        if self._im is None:
            heif, data = self._heif, self._heif.data  # Decoding may correct the size.
            self._size = heif.size
            self.im = Image.frombytes(heif.mode, heif.size, data, "raw", heif.mode, heif.stride).im
        return Image.Image.load(self)


Image.register_open("HEIF", HeifFile, pillow_heif.is_supported)
