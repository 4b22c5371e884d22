"""What every source shares: its common options, and the rules by which a row becomes a sample."""

import json
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import msgspec
import pyarrow as pa
from pydantic import PrivateAttr, StringConstraints

from embedding_assets.core.options import Limits, Name, OneOrMore, Options, SourceText
from embedding_assets.core.sample import ImageRef, Sample
from embedding_assets.sources import listing
from embedding_assets.store.erasure import erased_mark
from embedding_assets.store.fields import with_trigger_word
from embedding_assets.store.locations import Location, Locator
from embedding_assets.store.store import Store

T = TypeVar("T")

FLOAT_ID = re.compile(r"\A(-?[0-9]+)\.0+\Z")
"""A whole number as pandas writes it, once a blank has made its column floats."""

_encode = msgspec.json.Encoder(
    enc_hook=lambda value: float(value) if isinstance(value, float) else str(value),
    decimal_format="number",
).encode


class Found(NamedTuple):
    sample: Sample
    origin: str
    """Where it is, for messages: `photos.csv line 12`."""
    part: str = ""
    """The name of the `Part` that holds it."""


@dataclass
class ScanContext:
    locate: Locator
    limits: Limits = field(default_factory=Limits)
    ignored: frozenset[Location] = frozenset()
    """Our own store and exports, which may lie inside the source."""
    store: Store | None = None
    path_columns: tuple[str, ...] = ()
    """Columns that give exports' paths or downloads' hashes. A table must have them, as text."""
    downloads: bool = False
    """Whether the pipeline fetches web addresses."""
    wants_split: bool = False
    """Whether the pipeline takes its splits from the column `split`."""
    features: dict[str, Any] = field(default_factory=dict)
    """The types of the source's columns, if it says them as the datasets library does."""
    warnings: list[str] = field(default_factory=list)

    def warn(self, message: str) -> None:
        if (message := printable(message)) not in self.warnings:
            self.warnings.append(message)


class Part(NamedTuple):
    """A piece of a source that can be read by itself, such as one tar."""

    name: str
    read: Callable[[ScanContext], Iterable[Found]]
    stamp: str = ""
    """Changes whenever its samples may have. With none, every scan reads it."""
    work: int = 0
    """How long it takes to read, in bytes of a tar."""
    is_as_listed: Callable[[pa.Table], bool] | None = None
    """Whether the image files that a table of its samples names are unchanged."""


class ImageReader:
    """Reads the bytes that an `ImageRef` points to. It is called on many threads."""

    def __init__(self, root: Location) -> None:
        self.root = root

    def file_of(self, ref: ImageRef) -> Location:
        return self.root / ref.path

    def read(self, ref: ImageRef) -> bytes:
        with (self.root / ref.path).open(ref.stamp) as file:
            return file.read()

    def digest(self, ref: ImageRef) -> str:
        return ref.digest or (self.root / ref.path).digest(ref.stamp)

    def close(self) -> None:
        """Let go of open files. Reading may go on afterwards."""


class ValueMap(Options):
    """Adds a source column by looking up the values of another, such as label numbers from category
    names."""

    column: str
    """The source column whose values are looked up."""
    map: dict[str, Any]
    """The new value for each of them."""
    default: Any = None
    """The new value for any that `map` lacks."""


class Source(Options):
    """The base of every source: its common options, and the rules by which a row becomes a
    sample."""

    code_version: ClassVar[int] = 4
    """Raised by hand when a change to the code changes what a scan finds."""
    images_are_files: ClassVar[bool] = True
    """Otherwise they lie inside the files that a scan reads."""
    parts_are_shards: ClassVar[bool] = False
    """Whether the samples of one part share a shard, unless `shard_size` is set."""
    names_addresses: ClassVar[bool] = False
    """Whether an image may be a web address."""

    kind: str
    """Which kind of source this is."""
    path: SourceText
    """Where the data is. Give a file, a folder, a glob, or a brace pattern such as
    `{00000..00099}.tar`. A `folder` source takes only a folder. The path may be an `s3://`,
    `gs://`, `az://` or `hf://` address."""
    require: OneOrMore[str] | None = None
    """Source columns that must not be blank. Any other row is filtered before it is encoded."""
    optional: OneOrMore[str] | None = None
    """The fields that a sample may lack. It is then kept, and has no vector for that field."""
    values: dict[str, ValueMap] = {}
    """Source columns to add by a look-up, as in `{label: {column: category, map: {cat: 0, dog:
    1}}}`."""
    on_duplicate: Literal["refuse", "first", "merge"] = "refuse"
    """What to do about a repeated key. `refuse` stops the run and names both rows, and `first`
    keeps the first row. `merge` adds the later rows' texts to the first, and makes a row with
    another image a sample of its own, with the key `<key>/<image>`."""
    trigger_word: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = (
        None
    )
    """A word to put before each caption that lacks it, as in `ohwx, a dog`. Generated captions get
    it too. A sample with no caption gets the word alone. Your own files are not changed."""

    _left_blank: frozenset[str] = PrivateAttr(frozenset())

    def leave_blank(self, fields: Iterable[str]) -> None:
        """Keep `trigger_word` from standing in for a missing text, where a captioner writes one."""
        self._left_blank = frozenset(fields)

    def settings(self, *without: str) -> dict[str, Any]:
        blank = sorted(self._left_blank) if self.trigger_word else []
        return super().settings(*without) | ({"left_blank": blank} if blank else {})

    @property
    @abstractmethod
    def text_columns(self) -> Mapping[str, tuple[str, ...]]:
        """For each text field, where its candidates come from."""

    @property
    @abstractmethod
    def media_fields(self) -> tuple[str, ...]:
        """The fields of images and of videos."""

    @property
    def video_fields(self) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def samples(self, scan: ScanContext) -> Iterator[Found]:
        """Every sample, in source order, without decoding an image."""

    def parts(self, scan: ScanContext) -> list[Part]:
        return [Part("", self.samples)]

    def with_final_keys(self, found: Iterable[Found], scan: ScanContext) -> Iterator[Found]:
        """Settle the keys that depend on other parts. It may be given only those that repeat."""
        return iter(found)

    def signature(self, locate: Locator, ignored: Collection[Location]) -> str | None:
        """A digest that changes if any file does that a scan reads; None if there is no such."""
        return None

    def has_candidates(self, text_field: str) -> bool:
        return self.on_duplicate == "merge" or len(self.text_columns[text_field]) > 1

    def root(self, locate: Locator) -> Location:
        """The folder that image locations are relative to."""
        return listing.root_of(locate(self.path))

    def reader(self, locate: Locator) -> ImageReader:
        return ImageReader(self.root(locate))

    def sample(
        self,
        key: str,
        texts: Mapping[str, Iterable[str]],
        images: Mapping[str, ImageRef],
        row: dict[str, Any],
        limits: Limits,
        problem: str = "",
    ) -> Sample:
        """A sample that can be stored whatever was read, failed or filtered if it has to be."""
        for name, lookup in self.values.items():
            value = row.get(lookup.column)
            label = "" if value is None else str(value)
            label = label if label in lookup.map else FLOAT_ID.sub(r"\1", label)
            row[name] = lookup.map.get(label, lookup.default)
        kept = {
            name: [text for text in texts.get(name, ()) if text and not text.isspace()]
            for name in self.text_columns
        }
        if word := self.trigger_word:
            for name, own in kept.items():
                alone = [] if name in self._left_blank else [word]
                kept[name] = [with_trigger_word(word, text) for text in own] or alone
        optional = self.optional or ()
        refs = {name: ImageRef("") if name in optional else _ABSENT for name in self.media_fields}
        refs |= images
        for name, candidates in kept.items():
            if any(_over(text, limits.max_text_bytes) for text in candidates):
                problem = problem or text_too_long(name, limits)
                candidates.clear()
                row = {}
        try:
            sample = Sample(key, kept, refs, _encode(row).decode())
            _encode((key, kept, refs, problem))
        except UnicodeEncodeError:
            sample, problem = _salvage(key, kept, refs, row, problem)
        if "\0" in key:
            sample.key, problem = key.replace("\0", "\\0"), problem or "bad_key: it holds a NUL"
        if problem:
            sample.reject("failed", problem)
        for column in self.require or ():
            if _is_blank(row.get(column)):
                sample.reject("filtered", f"require: {column} is blank")
        return sample


TextColumns = dict[Name, OneOrMore[str]]
_BLOCK = 1024
_BAD_TEXT = "bad_text: a value or file name is not valid Unicode; check `source.encoding`"
_ABSENT = ImageRef("", problem="image_missing: the sample has no image")


def blocks(values: Iterable[T]) -> Iterator[list[T]]:
    """Some work costs far less for a thousand rows at once than for each."""
    remaining = iter(values)
    return iter(lambda: list(islice(remaining, _BLOCK)), [])


def plain_samples(
    keys: list[str],
    texts: list[dict[str, list[str]]],
    images: list[dict[str, ImageRef]],
    rows: list[dict[str, Any]],
) -> list[Sample] | None:
    """Of rows in which `Source.sample` would change nothing. None if one is not valid Unicode."""
    try:
        _encode(images)
        return list(map(Sample, keys, texts, images, map(bytes.decode, map(_encode, rows))))
    except UnicodeEncodeError:
        return None


def with_columns(sample: Sample, columns: Mapping[str, Any]) -> Sample:
    """Give a sample's row the columns that it does not have itself."""
    if columns and not erased_mark(sample):
        sample.row_json = _encode(sample.row | {**columns, **sample.row}).decode()
    return sample


def _over(text: str, limit: int) -> bool:
    return len(text) * 4 > limit and len(text.encode(errors="replace")) > limit


def _is_blank(value: object) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def text_too_long(what: str, limits: Limits) -> str:
    return f"text_too_long: {what} is over limits.max_text_bytes ({limits.max_text_bytes})"


def file_too_large(what: str, limits: Limits) -> str:
    return f"file_too_large: {what} is over limits.max_file_bytes ({limits.max_file_bytes})"


def printable(text: str) -> str:
    """`text` with lone surrogates, which UTF-8 cannot hold, spelt out."""
    return text.encode(errors="backslashreplace").decode()


def _printable_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {printable(name): _printable_values(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_printable_values(inner) for inner in value]
    return printable(value) if isinstance(value, str) else value


def _salvage(
    key: str, texts: dict[str, list[str]], images: dict[str, ImageRef], row: Any, problem: str
) -> tuple[Sample, str]:
    """A failed sample for a row that is not valid Unicode."""
    sample = Sample(
        printable(key),
        {name: [printable(text) for text in found] for name, found in texts.items()},
        dict.fromkeys(images, _ABSENT),
        _encode(_printable_values(row)).decode(),
    )
    return sample, printable(problem) or _BAD_TEXT


def as_texts(value: object) -> list[str]:
    """A cell as candidates: a list gives one each, and a number is text as it was written."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, list):
        return [text for element in value for text in as_texts(element)]
    if value is None or value != value:
        return []
    if isinstance(value, bytes):
        return [value.decode(errors="surrogateescape")]
    return [json.dumps(value, default=str) if isinstance(value, bool | dict) else str(value)]
