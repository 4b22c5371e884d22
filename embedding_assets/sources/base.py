"""The base class of sources, with their common options and the rules that make a row a sample."""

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
"""Matches an integer written as `12.0`, as pandas does once a blank has made its column floats."""

_encode = msgspec.json.Encoder(
    enc_hook=lambda value: float(value) if isinstance(value, float) else str(value),
    decimal_format="number",
).encode


class Found(NamedTuple):
    """A sample that a scan found, and where in the source it was."""

    sample: Sample
    origin: str
    """The sample's location for messages, such as `photos.csv line 12`."""
    part: str = ""
    """The name of the `Part` that holds the sample."""


@dataclass
class ScanContext:
    """The pipeline settings that a source needs during a scan, and the warnings that it
    collects."""

    locate: Locator
    limits: Limits = field(default_factory=Limits)
    ignored: frozenset[Location] = frozenset()
    """The pipeline's own store and exports. A scan skips them, as they may lie inside the
    source."""
    store: Store | None = None
    path_columns: tuple[str, ...] = ()
    """Source columns that give export paths or download hashes. A table must have these columns,
    and they are read as text."""
    downloads: bool = False
    """Whether the pipeline fetches web addresses."""
    wants_split: bool = False
    """Whether the pipeline takes its splits from the column `split`."""
    features: dict[str, Any] = field(default_factory=dict)
    """The types of the source columns as Hugging Face `features`, if the source declares them."""
    warnings: list[str] = field(default_factory=list)

    def warn(self, message: str) -> None:
        if (message := printable(message)) not in self.warnings:
            self.warnings.append(message)


class Part(NamedTuple):
    """A piece of a source that can be read by itself, such as one tar."""

    name: str
    read: Callable[[ScanContext], Iterable[Found]]
    stamp: str = ""
    """A value that changes whenever the part's samples may have. If empty, every scan reads the
    part."""
    work: int = 0
    """The cost of reading the part, as the bytes of a tar that would take as long to read."""
    is_as_listed: Callable[[pa.Table], bool] | None = None
    """Given a table of the part's samples, returns whether their image files are unchanged."""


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
        """Close any open files. The reader can still be used afterwards."""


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
        """Stop `trigger_word` from filling in missing texts in these fields, which a captioner
        fills."""
        self._left_blank = frozenset(fields)

    def settings(self, *without: str) -> dict[str, Any]:
        blank = sorted(self._left_blank) if self.trigger_word else []
        return super().settings(*without) | ({"left_blank": blank} if blank else {})

    @property
    @abstractmethod
    def text_columns(self) -> Mapping[str, tuple[str, ...]]:
        """For each text field, the source columns or members that give its candidate texts."""

    @property
    @abstractmethod
    def media_fields(self) -> tuple[str, ...]:
        """The names of the image and video fields."""

    @property
    def video_fields(self) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def samples(self, scan: ScanContext) -> Iterator[Found]:
        """Yield every sample in source order, without decoding any image."""

    def parts(self, scan: ScanContext) -> list[Part]:
        """Return the pieces of the source that can be read separately. By default there is one."""
        return [Part("", self.samples)]

    def with_final_keys(self, found: Iterable[Found], scan: ScanContext) -> Iterator[Found]:
        """Yield the samples with their final keys, where a key depends on other parts. `found` may
        hold only the samples whose keys repeat."""
        return iter(found)

    def signature(self, locate: Locator, ignored: Collection[Location]) -> str | None:
        """Return a digest that changes if any file that a scan reads changes, or None if the source
        cannot give one."""
        return None

    def has_candidates(self, text_field: str) -> bool:
        """Return whether a sample may have several candidate texts in this field."""
        return self.on_duplicate == "merge" or len(self.text_columns[text_field]) > 1

    def root(self, locate: Locator) -> Location:
        """Return the folder that image paths are relative to."""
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
        """Build a sample from a row, applying `values`, `trigger_word`, `require` and the limits.

        The result can always be stored, whatever was read. A bad row is marked failed or filtered.
        """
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
    """Group values into lists of 1024, because some work is far cheaper in bulk than row by row."""
    remaining = iter(values)
    return iter(lambda: list(islice(remaining, _BLOCK)), [])


def plain_samples(
    keys: list[str],
    texts: list[dict[str, list[str]]],
    images: list[dict[str, ImageRef]],
    rows: list[dict[str, Any]],
) -> list[Sample] | None:
    """Build samples in bulk, from rows that `Source.sample` would leave unchanged. Return None if
    an image path or a row is not valid Unicode."""
    try:
        _encode(images)
        return list(map(Sample, keys, texts, images, map(bytes.decode, map(_encode, rows))))
    except UnicodeEncodeError:
        return None


def with_columns(sample: Sample, columns: Mapping[str, Any]) -> Sample:
    """Add source columns to a sample's row. The row's own values take precedence."""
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
    """Escape the lone surrogates in `text`, which UTF-8 cannot encode."""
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
    """Return a storable sample and its failure reason, for a row that is not valid Unicode."""
    sample = Sample(
        printable(key),
        {name: [printable(text) for text in found] for name, found in texts.items()},
        dict.fromkeys(images, _ABSENT),
        _encode(_printable_values(row)).decode(),
    )
    return sample, printable(problem) or _BAD_TEXT


def as_texts(value: object) -> list[str]:
    """Convert a cell to candidate texts. A list gives one for each element, and a number keeps its
    written form."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, list):
        return [text for element in value for text in as_texts(element)]
    if value is None or value != value:
        return []
    if isinstance(value, bytes):
        return [value.decode(errors="surrogateescape")]
    return [json.dumps(value, default=str) if isinstance(value, bool | dict) else str(value)]
