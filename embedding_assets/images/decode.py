"""Decodes images, detecting the format by content and never by file name.

A damaged image raises an error. Its missing parts are never filled with grey.
"""

import importlib.util
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, TypeAlias

import numpy as np
import PIL.Image
from PIL import ExifTags

from embedding_assets.core.errors import SampleError, install_hint
from embedding_assets.core.sample import Array, Arrays
from embedding_assets.images import jpeg, png, tiff
from embedding_assets.images.depth import UnsupportedError, eight_bit
from embedding_assets.images.pillow import Image, ImageFile, UnidentifiedImageError

Exif: TypeAlias = Literal["apply", "ignore"]
Alpha: TypeAlias = Literal["white", "drop"]

EXTENSIONS = frozenset(
    "avif bmp gif heic heif jfif jp2 jpe jpeg jpg pbm pgm png ppm tif tiff webp".split()  # noqa: SIM905
)
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "HEIF")
_EXTENSION_OF = {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2", "HEIF": "heic"}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class DecodeError(SampleError):
    """An image or video file cannot be decoded, whichever encoder or transform asks for it."""


def reads_heic() -> bool:
    return importlib.util.find_spec("pillow_heif") is not None


@cache
def _formats() -> tuple[str, ...]:
    if reads_heic():
        importlib.import_module("embedding_assets.images.heif")
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def starts_like_an_image(start: bytes) -> bool:
    """Return whether a file's first 16 bytes match a supported image format."""
    return any(accept and accept(start) for _, accept in map(Image.OPEN.__getitem__, _formats()))


def upright_size(width: int, height: int, orientation: int, exif: Exif) -> tuple[int, int]:
    return (height, width) if exif == "apply" and orientation >= 5 else (width, height)


class Picture:
    """An opened image. The header is read at once, and the pixels are decoded once, on demand."""

    def __init__(self, data: bytes, max_pixels: int) -> None:
        self._data = data
        self.tensor: Array | None = None
        """The content of a .npy file of normalised input: float32 (channels, height, width)."""
        self.orientation = 1
        self._decoded: Image.Image | None = None
        with self._decoding():
            self._open()
        if self.width * self.height > max_pixels:
            raise DecodeError(
                "image_too_large",
                f"{self.width}x{self.height} is over limits.max_image_pixels ({max_pixels})",
            )
        if self.extension != "npy":
            self.orientation = self._orientation()

    @classmethod
    def of_pixels(cls, image: Any) -> "Picture":
        """Wrap an RGB or RGBA Pillow image that is decoded already, such as a video's frame."""
        picture = cls.__new__(cls)
        picture._decoded, picture.extension = Image.Image()._new(image.im), ""
        picture.tensor, picture.orientation = None, 1
        picture.width, picture.height = image.size
        return picture

    def _open(self) -> None:
        if self._data.startswith(b"\x93NUMPY"):
            self.extension = "npy"
            array = np.load(io.BytesIO(self._data), allow_pickle=False)
            if array.dtype.kind == "f" and array.ndim == 3 and array.shape[0] in (1, 3):
                self.tensor = array.astype(np.float32)
                self.height, self.width = array.shape[1:]
                return
            if array.dtype != np.uint8 or (array.ndim == 3 and array.shape[2] not in (3, 4)):
                raise ValueError(
                    f"a {array.dtype} array of shape {array.shape} is neither a float tensor "
                    "(channels, height, width) nor uint8 pixels (height, width, channels)"
                )
            self._decoded = Image.fromarray(array)
            self.width, self.height = self._decoded.size
        else:
            self._image = self._opened()
            kind = self._image.format or ""
            self.extension = _EXTENSION_OF.get(kind, kind.lower())
            self.width, self.height = self._image.size

    def _opened(self) -> ImageFile.ImageFile:
        is_png = self._data.startswith(png.SIGNATURE)
        data = png.without_metadata(self._data) if is_png else self._data
        try:
            return Image.open(io.BytesIO(data), formats=_formats())
        except UnidentifiedImageError:
            if not data.startswith(jpeg.SIGNATURE):
                raise
            self._data = jpeg.without_metadata(data)
            return Image.open(io.BytesIO(self._data), formats=_formats())

    def _orientation(self) -> int:
        if self._image.format == "TIFF":  # Pillow turns these itself.
            return 1
        is_png = self._image.format == "PNG"
        if is_png and "exif" not in self._image.info and b"eXIf" in self._data:
            self.load()  # A PNG may keep its EXIF data after its pixels.
        try:  # A PNG's own method would decode every one in full.
            exif = Image.Image.getexif(self._image) if is_png else self._image.getexif()
            value = exif.get(ExifTags.Base.Orientation)
        except Exception:  # Broken metadata says nothing about the pixels.
            return 1
        return int(value) if value in _UPRIGHT else 1

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except UnidentifiedImageError:
            raise DecodeError("not_an_image", self._what_it_is()) from None
        except UnsupportedError as error:
            remedy = "save it with 8 or 16 unsigned bits a value"
            raise DecodeError("image_unsupported", f"{error}; {remedy}") from None
        except Exception as error:  # Pillow's decoders raise many kinds on bad bytes.
            cut = "truncated" in str(error).lower()
            raise DecodeError("image_truncated" if cut else "image_corrupt", str(error)) from None

    def _what_it_is(self) -> str:
        start = self._data[:64].lstrip().lower()
        if start.startswith(b"<"):
            return "it holds HTML or XML, as a failed download does"
        if start[4:8] == b"ftyp" and start[8:11] in (b"hei", b"mif") and not reads_heic():
            return f"it is HEIC; {install_hint('heic')}"
        return "its bytes match no supported image format"

    def is_plain_jpeg(self) -> bool:
        """Return whether this is an upright RGB or greyscale JPEG that has its end marker."""
        plain = self.extension == "jpg" and self._image.mode in ("RGB", "L")
        return plain and self.orientation == 1 and self._data.endswith(b"\xff\xd9")

    def header(self) -> Arrays:
        return {
            "geometry": np.array([self.width, self.height, self.orientation], np.int32),
            "extension": np.frombuffer(self.extension.encode(), np.uint8),
        }

    def load(self, draft: int | None = None) -> Image.Image:
        """Decode to 8 bits. With `draft`, a JPEG may be shrunk, but to no side under `draft`."""
        if self.tensor is not None:
            raise SampleError("image_is_tensor", "this encoder needs pixels, not a ready tensor")
        with self._decoding():
            if draft is not None and self.extension == "jpg":
                image = self._opened()
                image.draft(None, (draft, draft))
                return self._decode(image)
            if self._decoded is None:
                self._decoded = self._decode(self._image)
            return self._decoded

    def _decode(self, image: ImageFile.ImageFile) -> Image.Image:
        if self.extension == "jpg":
            jpeg.load(image, self._data)
        elif self.extension == "png":
            png.load(image, self._data)
        elif self.extension == "tiff":
            tiff.prepare(image)
        image.load()
        return eight_bit(image)

    def pixels(self, exif: Exif, alpha: Alpha | None, draft: int | None = None) -> Image.Image:
        """Return the image in 8-bit RGB, or in RGBA if it has transparency and `alpha` is None."""
        image = self.load(draft)
        with self._decoding():
            if image.has_transparency_data and alpha != "drop":
                image = image.convert("RGBA")
                if alpha == "white":
                    image = on_white(image)
            elif image.mode != "RGB":
                image = image.convert("RGB")
            if exif == "apply" and self.orientation != 1:
                image = image.transpose(_UPRIGHT[self.orientation])
        return PIL.Image.Image()._new(image.im)  # The class that other libraries know; no copy.


def on_white(image: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
