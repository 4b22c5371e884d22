"""Fields: a sample's texts, images and videos.

Code that reads a field need not know whether the manifest or a stored column backs it.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from embedding_assets.core.digests import digest_of, digest_text
from embedding_assets.core.references import ColumnName
from embedding_assets.core.sample import Arrays, ImageRef, Modality, Sample, Span, item_name
from embedding_assets.core.templates import template

ReadImage = Callable[[ImageRef], bytes]
"""Reads an image's original bytes, and checks them against its digest."""


class ItemRequest(NamedTuple):
    """An item that a shard should have."""

    key: str
    number: int
    """The item's index within its sample's field, such as that of a candidate caption."""
    digest: str
    skip: bool = False
    """Whether a gate or an earlier failure keeps the item from being computed."""


@dataclass(frozen=True)
class Field(ABC):
    """A named part of every sample, such as `caption`. It lists and reads a sample's items."""

    name: str
    column: ColumnName | None = None
    """The stored column that backs the field. If unset, the manifest does."""
    _: KW_ONLY
    is_optional: bool = False
    """Whether a sample that lacks the field is kept, with no vector."""

    @property
    @abstractmethod
    def modality(self) -> Modality: ...

    @property
    def is_media(self) -> bool:
        """Whether the field's values are files, which `MEDIA[modality]` decodes."""
        return self.modality != "text"

    @abstractmethod
    def digests(self, sample: Sample) -> list[str]:
        """Return the digest of each of the sample's items, or empty for an unreadable item."""

    def digest(self, sample: Sample, number: int) -> str | None:
        """Return the digest of one item, or None if the sample has no such item."""
        return next(iter(self.digests(sample)[number:]), None)

    @abstractmethod
    def read(self, sample: Sample, number: int, read_image: ReadImage) -> Any: ...

    @property
    def origin(self) -> "Field":
        """The field that the items of `column` are computed from."""
        assert self.column is not None
        return ImageField(self.column.field)

    @property
    def file_field(self) -> str:
        """The name of the field that holds the files. For clips, the field they are cut from."""
        return self.name

    def fill(self, sample: Sample, items: list[Arrays]) -> None:
        """Give the sample the items that `column` holds for it. A missing item has no arrays."""
        raise NotImplementedError(f"A column cannot back the {self.modality} field {self.name!r}.")

    def requests(self, samples: Iterable[Sample]) -> Iterator[ItemRequest]:
        for sample in samples:
            for number, digest in enumerate(self.digests(sample)):
                yield ItemRequest(sample.key, number, digest, sample.status != "kept" or not digest)


class TextField(Field):
    """A field with an item for each candidate text. A sample with no text has one empty item."""

    @property
    def modality(self) -> Modality:
        return "text"

    def digests(self, sample: Sample) -> list[str]:
        return [digest_text(text) for text in sample.texts.get(self.name) or [""]]

    def digest(self, sample: Sample, number: int) -> str | None:
        texts = sample.texts.get(self.name) or [""]
        return digest_text(texts[number]) if number < len(texts) else None

    def read(self, sample: Sample, number: int, read_image: ReadImage) -> str:
        return (sample.texts[self.name] or [""])[number]

    def fill(self, sample: Sample, items: list[Arrays]) -> None:
        """Set the sample's candidates from `items`. Each holds UTF-8 in its array `text`."""
        sample.texts[self.name] = list(filter(None, map(_text_in, items)))


def _text_in(arrays: Arrays) -> str:
    text: str = arrays["text"].tobytes().decode() if arrays else ""
    return text if text.strip() else ""


class ImageField(Field):
    """A field with an item for each of the sample's image files."""

    @property
    def modality(self) -> Modality:
        return "image"

    def digests(self, sample: Sample) -> list[str]:
        return [ref.digest for ref in sample.refs(self.name)] or [""]

    def locate(self, sample: Sample, number: int) -> tuple[ImageRef, Span | None]:
        """Return the file of one item, and the span if the item is a clip."""
        return sample.images[item_name(self.name, number)], None

    def read(self, sample: Sample, number: int, read_image: ReadImage) -> Any:
        return read_image(self.locate(sample, number)[0])


@dataclass(frozen=True)
class VideoField(ImageField):
    """A field with an item for each video, or for each clip of another field's video."""

    cut_from: str | None = None

    @property
    def modality(self) -> Modality:
        return "video"

    @property
    def file_field(self) -> str:
        return self.cut_from or self.name

    def digests(self, sample: Sample) -> list[str]:
        if self.cut_from is None:
            return super().digests(sample)
        video = sample.images[self.cut_from].digest
        return [digest_of(video, span) for span in sample.clips.get(self.name, ())] or [""]

    def locate(self, sample: Sample, number: int) -> tuple[ImageRef, Span | None]:
        if self.cut_from is None:
            return super().locate(sample, number)
        return sample.images[self.cut_from], sample.span(self.name, number)

    def read(self, sample: Sample, number: int, read_image: ReadImage) -> tuple[bytes, Span | None]:
        ref, span = self.locate(sample, number)
        return read_image(ref), span


@dataclass(frozen=True, kw_only=True)
class PromptedImage(ImageField):
    """A captioner's input: an image or a video, together with the prompt.

    An item's digest includes the prompt only if the prompt quotes the sample's values. The prompt's
    fixed words are covered by the column's fingerprint.
    """

    shown: ImageField
    prompt: str

    @property
    def modality(self) -> Modality:
        return self.shown.modality

    @property
    def file_field(self) -> str:
        return self.shown.file_field

    @property
    def is_of_clips(self) -> bool:
        return self.file_field != self.name

    def locate(self, sample: Sample, number: int) -> tuple[ImageRef, Span | None]:
        return self.shown.locate(sample, number)

    @property
    def quoted(self) -> tuple[str, ...]:
        return template(self.prompt).columns

    def prompt_for(self, sample: Sample) -> str:
        """Fill in the prompt template for one sample.

        A name is looked up as a source column, then as a text field. `key` is the sample's key,
        unless a source column has that name. A blank value gives no text.
        """
        row = {"key": sample.key, **sample.row} if self.quoted else {}
        values = {n: _words(row.get(n)) or _words(sample.texts.get(n, [])[:1]) for n in self.quoted}
        return template(self.prompt).fill(values, blank="")

    def digests(self, sample: Sample) -> list[str]:
        """Return a digest for each clip, or else for only the first of the sample's files."""
        shown = self.shown.digests(sample)[: None if self.is_of_clips else 1]
        return [digest_of(d, self.prompt_for(sample)) if d and self.quoted else d for d in shown]


def with_trigger_word(word: str, text: str) -> str:
    """Put the word before the text, unless the text has it already."""
    return text if re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text) else f"{word}, {text}"


def _words(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(filter(None, map(_words, value)))
    return "" if value is None else str(value)


@dataclass(frozen=True)
class GeneratedField(TextField):
    """A field of the texts that a captioner writes. For clips, text `n` describes clip `n`."""

    prompt: str = ""
    fallback_for: str | None = None
    describes: ImageField | None = None
    trigger_word: str | None = None

    @property
    def origin(self) -> PromptedImage:
        shown = self.describes or ImageField(super().origin.name)
        return PromptedImage(shown.name, shown=shown, prompt=self.prompt)

    def own_texts(self, sample: Sample) -> list[str]:
        return sample.texts.get(self.fallback_for or "", [])

    def fill(self, sample: Sample, items: list[Arrays]) -> None:
        super().fill(sample, items)
        if sample.texts[self.name] and self.origin.is_of_clips:  # A blank text keeps its place.
            sample.texts[self.name] = list(map(_text_in, items))
        if word := self.trigger_word:
            texts = sample.texts[self.name]
            sample.texts[self.name] = [text and with_trigger_word(word, text) for text in texts]
        sample.texts[self.name] = self.own_texts(sample).copy() or sample.texts[self.name]


def fallbacks(fields: Iterable[Field]) -> dict[str, list[str]]:
    """Map each text field of the source to the generated fields that are a fallback for it."""
    found: dict[str, list[str]] = {}
    for field in fields:
        if isinstance(field, GeneratedField) and field.fallback_for:
            found.setdefault(field.fallback_for, []).append(field.name)
    return found


def clip_captions(fields: Iterable[Field]) -> dict[str, list[str]]:
    """Map each field of clips to the generated fields that have a text for each clip."""
    found: dict[str, list[str]] = {}
    for field in fields:
        if isinstance(field, GeneratedField) and field.origin.is_of_clips:
            found.setdefault(field.origin.name, []).append(field.name)
    return found


def linked_fields(fields: Collection[Field]) -> dict[str, list[str]]:
    """Map each field to the other fields whose items a filter drops together with its own."""
    return fallbacks(fields) | clip_captions(fields)
