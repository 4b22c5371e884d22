"""Base classes for writing your own source, encoder, captioner, filter or export.

Subclass one, and name your class in a pipeline file as `kind: my_module:Class`. Declare its options
as pydantic fields. These classes are public, and the other modules of this package are not.
docs/plugins.md has an example of each class.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import numpy.typing as npt
from PIL import Image
from pydantic import BaseModel, ConfigDict

__all__ = [
    "Captioner",
    "Export",
    "Filter",
    "ImageEncoder",
    "Row",
    "Sample",
    "Source",
    "TextEncoder",
]


class _Plugin(BaseModel):
    """The base of all plugins. A plugin's pydantic fields are its options in the pipeline file.

    An option of the type `Path` is relative to the pipeline file. The content of that file or
    folder is tracked: when it changes, the plugin's results become stale.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)


@dataclass(frozen=True, kw_only=True)
class Row:
    """One sample, as `Source.rows` yields it: a key, texts, images and metadata."""

    key: str
    texts: Mapping[str, str | Sequence[str] | None] = field(default_factory=dict)
    """For each text field, a text or a list of candidate texts."""
    images: Mapping[str, str | Path | bytes | None] = field(default_factory=dict)
    """For each image field, a path relative to the source's folder, encoded bytes, or a web
    address. The store keeps a copy of bytes. A web address needs `download:` in the pipeline
    file."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that become the sample's source columns."""


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One sample that is kept so far, as `Filter.score` and `Export.write` receive it."""

    key: str
    texts: Mapping[str, list[str]]
    """For each text field, the candidate texts that have passed the filters so far."""
    metadata: Mapping[str, Any]
    """The sample's source row, by column name."""
    scores: Mapping[str, float]
    """The scores from the filters that have already run, by filter name."""
    arrays: Mapping[str, npt.NDArray[Any]]
    """The stored arrays that the plugin's `arrays:` option names. For a text field, this is the
    array of the first surviving candidate."""
    read_image: Callable[[str], bytes]
    """A function that takes the name of an image field and returns the image's original bytes."""


class Source(_Plugin):
    """Base class for a source that reads samples from your own format.

    Implement `rows`. Set `text_fields` and `image_fields` to the names of the fields that your rows
    have.
    """

    text_fields: ClassVar[tuple[str, ...]] = ("caption",)
    image_fields: ClassVar[tuple[str, ...]] = ("image",)

    @abstractmethod
    def rows(self, path: Path) -> Iterable[Row]:
        """Yield a `Row` for every sample at `path`. Every scan calls this, so keep it quick."""


class _Encoder(_Plugin):
    """The base of `TextEncoder` and `ImageEncoder`."""

    array_names: ClassVar[tuple[str, ...]] = ("embedding",)
    """The names of the arrays to store, the main one first. The default is one vector.

    If you set other names, `encode` must return a mapping with those names. Each value is an array
    with a row for each input, or a list with an array of any shape for each input.
    """

    def load(self, device: str) -> Any:
        """Load and return the model for `encode`. Called only if there is something to compute."""
        return None


class TextEncoder(_Encoder):
    """Base class for your own text encoder. Implement `encode`, and `load` if it needs a model."""

    @abstractmethod
    def encode(self, model: Any, texts: list[str]) -> Any:
        """Encode a batch of texts into a NumPy array or torch tensor of shape (texts, width).

        `model` is the result of `load`. Each row must depend only on its own text.
        """


class ImageEncoder(_Encoder):
    """Base class for your own image encoder. Implement `encode`, and `load` if it needs a model.

    Under `video_embeddings`, the encoder receives the frames of each video as images.
    """

    @abstractmethod
    def encode(self, model: Any, images: list[Image.Image]) -> Any:
        """Encode a batch of images into a NumPy array or torch tensor of shape (images, width).

        `model` is the result of `load`. The images are upright and in RGB.
        """


class Captioner(_Plugin):
    """Base class for your own captioner, which generates a text for each image.

    Implement `generate`, and `load` if it needs a model or an API client.
    """

    def load(self, device: str) -> Any:
        """Load and return the model or client for `generate`. Called only if a text is needed."""
        return None

    @abstractmethod
    def generate(self, model: Any, images: list[Image.Image], prompts: list[str]) -> Sequence[str]:
        """Return a list with one text for each image. The images are upright and in RGB.

        `model` is the result of `load`. Each text must depend only on its own image and prompt.
        """


class Filter(_Plugin):
    """Base class for your own filter, which gives each sample a score. Implement `score`."""

    @abstractmethod
    def score(self, sample: Sample) -> float:
        """Return the sample's score, which must depend only on that sample.

        The options `threshold:` and `keep:` then decide whether the sample is kept.
        """


class Export(_Plugin):
    """Base class for your own export, which writes one file for each shard. Implement `write`."""

    suffix: ClassVar[str] = ""
    """The ending of each file's name, such as `.jsonl`. It follows the shard's name."""

    @abstractmethod
    def write(self, samples: Iterable[Sample], file: BinaryIO) -> None:
        """Write one shard's kept samples to `file`. `samples` can be iterated once, in key
        order."""
