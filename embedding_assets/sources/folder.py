"""A folder of images, with captions beside them or in a metadata table."""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

from embedding_assets.core.digests import digest_of, digest_text
from embedding_assets.core.errors import PipelineError, SampleError
from embedding_assets.core.options import Limits
from embedding_assets.images.decode import EXTENSIONS
from embedding_assets.sources import listing, tabular
from embedding_assets.sources.base import (
    Found,
    ImageFiles,
    ScanContext,
    Source,
    as_texts,
)
from embedding_assets.sources.captions import CAPTION_COLUMNS
from embedding_assets.sources.decoding import Encoded
from embedding_assets.sources.sidecars import Sidecars
from embedding_assets.sources.tabular.rows import Dialect, Request, fold, typed
from embedding_assets.store.locations import Location, Locator

_CAPTION_FILES = ("txt", "caption")
_READ_BY_A_SCAN = {*_CAPTION_FILES, "json", "jsonl", "csv", "parquet"}
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def split_name(name: str) -> tuple[str, str]:
    """A file's stem, and its extension in lower case."""
    stem, dot, extension = name.rpartition(".")
    return (stem, extension.lower()) if dot else (name, "")


class FolderSource(Source, Encoded):
    caption_lines: Literal["all", "first", "each"] = "all"
    """A caption file is one caption, has it on its first line, or has a candidate on each."""
    caption_column: str | None = None
    """Where the metadata has the caption, for an image with no caption file."""
    caption_from_folder: bool = False
    """An image with no caption in `10_red car/` gets `red car`."""

    @property
    def text_columns(self) -> Mapping[str, tuple[str, ...]]:
        return {"caption": ("caption",)}

    @property
    def image_fields(self) -> tuple[str, ...]:
        return ("image",)

    def has_candidates(self, text_field: str) -> bool:
        return self.caption_lines == "each" or super().has_candidates(text_field)

    def root(self, locate: Locator) -> Location:
        return locate(self.path)

    def signature(self, locate: Locator, ignored: Collection[Location]) -> str | None:
        if not (root := self.root(locate)).is_dir():
            return None
        stamps, folders = ImageFiles(root, Limits()), []
        for prefix, names in listing.walk(root, ignored):
            kinds = {prefix + name: split_name(name)[1] for name in names}
            read = {p: stamps.stamp(p) for p, kind in kinds.items() if kind in _READ_BY_A_SCAN}
            images = [path for path, kind in kinds.items() if kind in EXTENSIONS]
            if images or read:
                folders.append(digest_text(ascii((images, read))))
        return digest_of(folders)

    def samples(self, scan: ScanContext) -> Iterator[Found]:
        root = self.root(scan.locate)
        if root.is_file():
            raise PipelineError(f"{root} is a file, not a folder. Check `source.kind`.")
        if not root.is_dir():
            raise listing.missing_source(root)
        for folder in sorted(scan.ignored - {root}, key=str):
            if folder.is_inside(root) and _holds_images(folder):
                scan.warn(
                    f"The images in {folder} are passed over, because the pipeline writes there. "
                    "If they are input, give the store or the export another folder."
                )
        return _Walk(self, scan, root).samples()


def _holds_images(folder: Location) -> bool:
    listed = listing.walk(folder, ()) if folder.is_dir() else ()
    return any(split_name(name)[1] in EXTENSIONS for _, names in listed for name in names)


class _Walk:
    """One pass over the folder."""

    def __init__(self, source: FolderSource, scan: ScanContext, root: Location) -> None:
        self._source, self._scan, self._root = source, scan, root
        self._images = ImageFiles(root, scan.limits)
        self._sidecars = Sidecars(scan.limits, source.encoding)
        self._described: dict[str, list[tuple[str, dict[str, Any]]]] = {}
        """Metadata rows, each with its origin, for images that the walk has yet to reach."""
        self._orphans: list[str] = []

    def samples(self) -> Iterator[Found]:
        for prefix, names in listing.walk(self._root, self._scan.ignored):
            for name in names:
                if name in _METADATA:
                    self._read_metadata(prefix, name)
            yield from self._folder(prefix, names)
        for path in list(self._described):
            yield from self._image(path, None, None)
        for warning in self._sidecars.warnings():
            self._scan.warn(warning)
        if self._orphans:
            self._scan.warn(
                f"{len(self._orphans)} caption file(s) have no image, such as {self._orphans[0]}."
            )

    def _folder(self, prefix: str, names: list[str]) -> Iterator[Found]:
        parts = {name: split_name(name) for name in names}
        by_parts = {pair: prefix + name for name, pair in parts.items()}
        used = set()
        for name, (stem, extension) in parts.items():
            if extension in EXTENSIONS or prefix + name in self._described:
                beside = [(base, kind) for base in (name, stem) for kind in _CAPTION_FILES]
                used.update(beside)
                caption = next((by_parts[pair] for pair in beside if pair in by_parts), None)
                yield from self._image(prefix + name, caption, by_parts.get((stem, "json")))
        self._orphans += [
            path
            for pair, path in by_parts.items()
            if pair[1] in _CAPTION_FILES and pair not in used
        ]

    def _read_metadata(self, prefix: str, name: str) -> None:
        scan, wanted = self._scan, ["file_name"]
        wanted += [self._source.caption_column] if self._source.caption_column else []
        as_text = {fold(column) for column in (*wanted, *CAPTION_COLUMNS)}
        dialect = Dialect(encoding=self._source.encoding)
        request = Request(prefix + name, wanted, dialect, scan.limits, scan.warn, wanted[1:])
        for line, values, problem, untyped in tabular.read_rows(
            self._root / (prefix + name), request
        ):
            origin = f"{prefix}{name} line {line}"
            file_name = "".join(as_texts(values.get("file_name"))).strip().replace("\\", "/")
            if problem or not file_name:
                scan.warn(f"{origin} was not used: {problem or 'its file_name is blank'}.")
                continue
            if untyped:
                values = {
                    column: (cell or None) if fold(column) in as_text else typed(cell, ".")
                    for column, cell in values.items()
                }
            path = posixpath.normpath(prefix + file_name)
            self._described.setdefault(path, []).append((origin, values))

    def _image(self, path: str, caption_file: str | None, json_file: str | None) -> Iterator[Found]:
        limits = self._scan.limits
        image = self._images.ref(path)
        for origin, row in self._described.pop(path, None) or [(path, {})]:
            captions, problem = [], ""
            try:
                if json_file is not None:
                    row = self._sidecars.row(json_file, self._read(json_file)) | row
                captions = self._captions(path, caption_file, row)
            except SampleError as error:
                problem = str(error)
            texts, images = {"caption": captions}, {"image": image}
            yield Found(self._source.sample(path, texts, images, row, limits, problem), origin)

    def _captions(self, path: str, caption_file: str | None, row: dict[str, Any]) -> list[str]:
        source = self._source
        if caption_file is not None:
            text = self._sidecars.text(caption_file, self._read(caption_file))
            if source.caption_lines == "all":
                return [text.strip()]
            lines = [line.strip() for line in text.split("\n")]
            return lines[:1] if source.caption_lines == "first" else lines
        folded = {fold(column): value for column, value in row.items()}
        for column in [source.caption_column] if source.caption_column else CAPTION_COLUMNS:
            if captions := self._sidecars.captions.candidates(folded, fold(column), path):
                return captions
        if source.caption_from_folder:
            folder = (self._root / path).parent.name
            if named := re.fullmatch(r"[0-9]+_(.+)", folder):
                return [named[1]]
        return []

    def _read(self, path: str) -> bytes | None:
        """A small file's bytes; None if it is past the limit."""
        try:
            data = (self._root / path).read_bytes(last=self._sidecars.largest + 1)
            return None if len(data) > self._sidecars.largest else data
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and error.errno not in listing.LASTING:
                raise
            raise SampleError("text_unreadable", f"{path}: {error.strerror}") from None
