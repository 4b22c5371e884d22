"""What to subclass for a kind of your own, named in a pipeline file as `kind: my_module:Class`.

These classes are public; the modules beside this one are not. docs/plugins.md shows each in use.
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
    """Its pydantic fields are its options.

    An option of the type `Path` is relative to the pipeline file, and stands for the content of
    that file or folder: when the content changes, what was made from it is stale.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)


@dataclass(frozen=True, kw_only=True)
class Row:
    """What a source gives for one sample."""

    key: str
    texts: Mapping[str, str | Sequence[str] | None] = field(default_factory=dict)
    """Per text field, a text or its candidates."""
    images: Mapping[str, str | Path | bytes | None] = field(default_factory=dict)
    """Per image field: a file, relative to the source's folder; encoded bytes, of which the store
    keeps a copy; or with `download:`, a web address."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that travel with the sample."""


@dataclass(frozen=True, kw_only=True)
class Sample:
    """A sample that is kept so far, as a filter or an export gets it."""

    key: str
    texts: Mapping[str, list[str]]
    """Per text field, the candidates that survive."""
    metadata: Mapping[str, Any]
    """The source row."""
    scores: Mapping[str, float]
    """From the filters that have run."""
    arrays: Mapping[str, npt.NDArray[Any]]
    """Those that `arrays:` names. Of a text column, that of the first surviving candidate."""
    read_image: Callable[[str], bytes]
    """The original bytes of an image field."""


class Source(_Plugin):
    text_fields: ClassVar[tuple[str, ...]] = ("caption",)
    image_fields: ClassVar[tuple[str, ...]] = ("image",)

    @abstractmethod
    def rows(self, path: Path) -> Iterable[Row]:
        """Every sample at `path:`. This is called at each scan, so it should be quick."""


class _Encoder(_Plugin):
    array_names: ClassVar[tuple[str, ...]] = ("embedding",)
    """To store other arrays than one vector, name them here, the main one first. `encode` then
    returns a mapping from each name to an array with a row for each input, or to a list with an
    array of any shape for each input."""

    def load(self, device: str) -> Any:
        """The model that `encode` gets. It is called only when there is something to compute."""
        return None


class TextEncoder(_Encoder):
    @abstractmethod
    def encode(self, model: Any, texts: list[str]) -> Any:
        """A numpy array or torch tensor of shape (texts, width). A row depends only on its text."""


class ImageEncoder(_Encoder):
    @abstractmethod
    def encode(self, model: Any, images: list[Image.Image]) -> Any:
        """A numpy array or torch tensor of shape (images, width), from upright RGB images."""


class Captioner(_Plugin):
    def load(self, device: str) -> Any:
        """The model or client that `generate` gets. It is called only when a text is needed."""
        return None

    @abstractmethod
    def generate(self, model: Any, images: list[Image.Image], prompts: list[str]) -> Sequence[str]:
        """A text for each upright RGB image. It depends only on that image and its prompt."""


class Filter(_Plugin):
    @abstractmethod
    def score(self, sample: Sample) -> float:
        """A number that depends only on the sample. `threshold:` and `keep:` decide from it."""


class Export(_Plugin):
    suffix: ClassVar[str] = ""
    """Follows the shard's name in the name of its file, as `.jsonl` does."""

    @abstractmethod
    def write(self, samples: Iterable[Sample], file: BinaryIO) -> None:
        """Write the kept samples of one shard, which come once and in the order of their keys."""
