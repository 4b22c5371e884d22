"""Fields: a sample's texts and images. Nothing that reads one knows what backs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from embedding_assets.core.digests import digest_of, digest_text
from embedding_assets.core.references import ColumnName
from embedding_assets.core.sample import Arrays, ImageRef, Sample, item_name
from embedding_assets.core.templates import template

ReadImage = Callable[[ImageRef], bytes]
"""An image's original bytes, checked against its digest."""


class ItemRequest(NamedTuple):
    """An item that a shard should have."""

    key: str
    number: int
    """Which of the sample's items this is: one per candidate caption."""
    digest: str
    skip: bool = False
    """A gate or an earlier failure keeps it from being computed."""


@dataclass(frozen=True)
class Field(ABC):
    modality: ClassVar[Literal["text", "image"]]

    name: str
    column: ColumnName | None = None
    """The column that backs it. Unset, the manifest does."""
    _: KW_ONLY
    is_optional: bool = False
    """Whether a sample that lacks it is kept, with no vector."""

    @property
    def is_media(self) -> bool:
        """Whether its values are files to decode, which `MEDIA[modality]` does."""
        return self.modality != "text"

    @abstractmethod
    def digests(self, sample: Sample) -> list[str]:
        """One for each of the sample's items. Empty text for an item that cannot be read."""

    def digest(self, sample: Sample, number: int) -> str | None:
        """Return the digest of one item, or None if the sample has no such item."""
        return next(iter(self.digests(sample)[number:]), None)

    @abstractmethod
    def read(self, sample: Sample, number: int, read_image: ReadImage) -> Any: ...

    @property
    def origin(self) -> "Field":
        """What the items of `column` are made from."""
        assert self.column is not None
        return ImageField(self.column.field)

    def fill(self, sample: Sample, items: list[Arrays]) -> None:
        """Give the sample the values that `column` holds for it."""
        raise NotImplementedError(f"A column cannot back the {self.modality} field {self.name!r}.")

    def requests(self, samples: Iterable[Sample]) -> Iterator[ItemRequest]:
        for sample in samples:
            for number, digest in enumerate(self.digests(sample)):
                yield ItemRequest(sample.key, number, digest, sample.status != "kept" or not digest)


class TextField(Field):
    """An item for each candidate. A sample with no text has one item, the empty text."""

    modality = "text"

    def digests(self, sample: Sample) -> list[str]:
        return [digest_text(text) for text in sample.texts.get(self.name) or [""]]

    def digest(self, sample: Sample, number: int) -> str | None:
        texts = sample.texts.get(self.name) or [""]
        return digest_text(texts[number]) if number < len(texts) else None

    def read(self, sample: Sample, number: int, read_image: ReadImage) -> str:
        return (sample.texts[self.name] or [""])[number]

    def fill(self, sample: Sample, items: list[Arrays]) -> None:
        """Each item holds a candidate as UTF-8, in its array `text`."""
        texts = (arrays["text"].tobytes().decode() for arrays in items)
        sample.texts[self.name] = [text for text in texts if text.strip()]


class ImageField(Field):
    modality = "image"

    def digests(self, sample: Sample) -> list[str]:
        return [ref.digest for ref in sample.refs(self.name)] or [""]

    def read(self, sample: Sample, number: int, read_image: ReadImage) -> bytes:
        return read_image(sample.images[item_name(self.name, number)])


@dataclass(frozen=True)
class PromptedImage(ImageField):
    """An image and what is asked of it. The prompt's own words are left to the fingerprint."""

    prompt: str = ""

    @property
    def quoted(self) -> tuple[str, ...]:
        return template(self.prompt).columns

    def prompt_for(self, sample: Sample) -> str:
        """A name is a source column's, else a text field's, else `key`. A blank gives no text."""
        row = {"key": sample.key, **sample.row} if self.quoted else {}
        values = {n: _words(row.get(n)) or _words(sample.texts.get(n, [])[:1]) for n in self.quoted}
        return template(self.prompt).fill(values, blank="")

    def digests(self, sample: Sample) -> list[str]:
        image = super().digests(sample)[0]
        return [digest_of(image, self.prompt_for(sample)) if image and self.quoted else image]


def _words(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(filter(None, map(_words, value)))
    return "" if value is None else str(value)


@dataclass(frozen=True)
class GeneratedField(TextField):
    prompt: str = ""
    fallback_for: str | None = None

    @property
    def origin(self) -> PromptedImage:
        return PromptedImage(super().origin.name, None, self.prompt)

    def own_texts(self, sample: Sample) -> list[str]:
        return sample.texts.get(self.fallback_for or "", [])

    def fill(self, sample: Sample, items: list[Arrays]) -> None:
        super().fill(sample, items)
        sample.texts[self.name] = self.own_texts(sample).copy() or sample.texts[self.name]


def fallbacks(fields: Iterable[Field]) -> dict[str, list[str]]:
    """By a text field of the source, the generated fields that are a fallback for it."""
    found: dict[str, list[str]] = {}
    for field in fields:
        if isinstance(field, GeneratedField) and field.fallback_for:
            found.setdefault(field.fallback_for, []).append(field.name)
    return found
