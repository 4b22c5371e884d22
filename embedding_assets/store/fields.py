"""Fields: a sample's texts, images and videos. Nothing that reads one knows what backs it."""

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
    name: str
    column: ColumnName | None = None
    """The column that backs it. Unset, the manifest does."""
    _: KW_ONLY
    is_optional: bool = False
    """Whether a sample that lacks it is kept, with no vector."""

    @property
    @abstractmethod
    def modality(self) -> Modality: ...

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

    @property
    def file_field(self) -> str:
        """The field that holds its files. For clips, that is the field that they are cut from."""
        return self.name

    def fill(self, sample: Sample, items: list[Arrays]) -> None:
        """Give the sample the items that `column` holds for it. One that it lacks is empty."""
        raise NotImplementedError(f"A column cannot back the {self.modality} field {self.name!r}.")

    def requests(self, samples: Iterable[Sample]) -> Iterator[ItemRequest]:
        for sample in samples:
            for number, digest in enumerate(self.digests(sample)):
                yield ItemRequest(sample.key, number, digest, sample.status != "kept" or not digest)


class TextField(Field):
    """An item for each candidate. A sample with no text has one item, the empty text."""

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
        """Each item holds a candidate as UTF-8, in its array `text`."""
        sample.texts[self.name] = list(filter(None, map(_text_in, items)))


def _text_in(arrays: Arrays) -> str:
    text: str = arrays["text"].tobytes().decode() if arrays else ""
    return text if text.strip() else ""


class ImageField(Field):
    """An item for each of the sample's files."""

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
    """An item for each of the sample's videos, or for each clip of another field's video."""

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
    """What a captioner is shown and asked. The prompt's own words are left to the fingerprint."""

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
        """A name is a source column's, else a text field's, else `key`. A blank gives no text."""
        row = {"key": sample.key, **sample.row} if self.quoted else {}
        values = {n: _words(row.get(n)) or _words(sample.texts.get(n, [])[:1]) for n in self.quoted}
        return template(self.prompt).fill(values, blank="")

    def digests(self, sample: Sample) -> list[str]:
        """Each clip gets a text. Of several files, only the first does."""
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
    """The texts that a captioner writes. For clips, text `n` describes clip `n`."""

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
    """By a text field of the source, the generated fields that are a fallback for it."""
    found: dict[str, list[str]] = {}
    for field in fields:
        if isinstance(field, GeneratedField) and field.fallback_for:
            found.setdefault(field.fallback_for, []).append(field.name)
    return found


def clip_captions(fields: Iterable[Field]) -> dict[str, list[str]]:
    """By a field of clips, the generated fields that have a text for each clip."""
    found: dict[str, list[str]] = {}
    for field in fields:
        if isinstance(field, GeneratedField) and field.origin.is_of_clips:
            found.setdefault(field.origin.name, []).append(field.name)
    return found


def linked_fields(fields: Collection[Field]) -> dict[str, list[str]]:
    """By field, the others whose items a filter drops together with its own."""
    return fallbacks(fields) | clip_captions(fields)
