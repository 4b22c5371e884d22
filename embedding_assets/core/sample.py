"""The `Sample` type that every layer uses, and the types of its images and arrays."""

import re
from collections.abc import Sequence
from itertools import count, takewhile
from typing import Any, Literal, TypeAlias

import msgspec
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Arrays: TypeAlias = dict[str, Array]
"""An item's named arrays. The first is its main array."""


class Stacked(Sequence[Arrays]):
    """A batch of same-shaped items, held as one array per name with the items on the first axis."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, row: Any) -> Any:
        return {name: array[row] for name, array in self.arrays.items()}


Status: TypeAlias = Literal["kept", "filtered", "failed"]
Modality: TypeAlias = Literal["text", "image", "video"]
Span: TypeAlias = tuple[int, int]
"""The start and end of a chunk, in characters, or of a clip, in microseconds."""
MICROSECONDS = 1_000_000
"""The number of microseconds in a second."""

PACKED = "store://"
"""The path prefix of an image that lies in one of the store's packs."""
WEB = re.compile(r"https?://", re.IGNORECASE)


def item_name(field: str, number: int) -> str:
    """Return the name under which a sample holds one image of a field: `image`, `image#1`..."""
    return f"{field}#{number}" if number else field


def field_and_number(name: str) -> tuple[str, int]:
    """Split an `item_name` into its field and its number."""
    field, _, number = name.partition("#")
    return field, int(number or 0)


class ImageRef(msgspec.Struct, frozen=True, gc=False):
    """A reference to an image or a video: its location, and what is known without decoding it."""

    path: str
    """The image's file or the file that holds it, relative to the source's root; or its URL."""
    size: int = 0
    stamp: str = ""
    """A value that changes whenever the file may have changed. Empty when `digest` comes from the
    scan. For a download that is stored shrunk, it is the digest of the bytes that were served."""
    offset: int = -1
    """Where the bytes start in a tar, or their row in a Parquet file; -1 otherwise."""
    member: str = ""
    """The name inside a tar or an HDF5 file, a Parquet column, or a packed image's origin."""
    digest: str = ""
    problem: str = ""
    """The failure reason, if the bytes cannot be read."""

    @property
    def is_packed(self) -> bool:
        return self.path.startswith(PACKED)

    @property
    def original(self) -> str:
        """The digest of the full-size image, if this one is stored shrunk. Otherwise empty."""
        return self.stamp if self.is_packed else ""

    @property
    def address(self) -> str:
        """The image's URL, both before and after its download. Empty for other images."""
        return self.member if self.is_packed else self.path if WEB.match(self.path) else ""


class Sample(msgspec.Struct, gc=False):
    """One row of the source. It has every field of its pipeline, even when it failed."""

    key: str
    texts: dict[str, list[str]]
    """For each text field, the candidate texts that are not blank."""
    images: dict[str, ImageRef]
    """The images and videos, by `item_name`. Every field's first file precedes all further ones."""
    row_json: str = "{}"
    status: Status = "kept"
    """The status after the scan: `failed` for a bad row, `filtered` if `require` dropped it."""
    reason: str = ""

    @property
    def row(self) -> dict[str, Any]:
        """The source row, as strict JSON values."""
        return msgspec.json.decode(self.row_json, type=dict[str, Any])

    def refs(self, field: str) -> list[ImageRef]:
        """Return the images of a field, in their order."""
        names = takewhile(self.images.__contains__, (item_name(field, n) for n in count()))
        return [self.images[name] for name in names]

    @property
    def source_texts(self) -> dict[str, list[str]]:
        """The sample's texts without the fields of chunks, as the scan lists them."""
        return self.texts

    def span(self, field: str, number: int) -> Span:
        """Return the span of one item of a text field. An unchunked text spans its whole length."""
        return 0, len(self.texts[field][number])

    def count(self, field: str) -> int:
        """Return how many items a field has: candidates, chunks, clips or files."""
        return len(self.texts[field] if field in self.texts else self.refs(field))

    @property
    def clips(self) -> dict[str, list[Span]]:
        """For each field of clips, the span of each clip."""
        return {}

    def reject(self, status: Status, reason: str) -> None:
        """Keep the sample from being encoded. The first reason given is kept."""
        if self.status == "kept":
            self.status, self.reason = status, reason

    def content(self) -> tuple[object, ...]:
        """Return all that a data version may depend on: no location, stamp or source position."""
        images = {field: ref.digest or ref.problem for field, ref in self.images.items()}
        return self.key, self.texts, images, self.row_json, self.status, self.reason


class ChunkedSample(Sample, gc=False):
    """A sample of a manifest, in which some fields hold the chunks or the clips of others."""

    spans: dict[str, list[Span]] = {}
    """For each field of chunks or clips, the span of each item."""

    @classmethod
    def of(cls, sample: Sample) -> "ChunkedSample":
        return sample if isinstance(sample, cls) else cls(*msgspec.structs.astuple(sample))

    @property
    def source_texts(self) -> dict[str, list[str]]:
        return {field: texts for field, texts in self.texts.items() if field not in self.spans}

    def span(self, field: str, number: int) -> Span:
        return self.spans[field][number] if field in self.spans else super().span(field, number)

    def count(self, field: str) -> int:
        return len(self.spans[field]) if field in self.spans else super().count(field)

    @property
    def clips(self) -> dict[str, list[Span]]:
        return {field: spans for field, spans in self.spans.items() if field not in self.texts}

    def content(self) -> tuple[object, ...]:
        return *super().content(), self.spans
