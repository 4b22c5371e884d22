"""A table of texts and image paths."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import model_validator

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import LocationText, Name, PathText, invalid
from embedding_assets.core.sample import ImageRef
from embedding_assets.core.templates import BlankValueError, names_a_column, template
from embedding_assets.sources import tabular
from embedding_assets.sources.base import (
    Found,
    ImageFiles,
    ScanContext,
    Source,
    TextColumns,
    as_texts,
)
from embedding_assets.sources.listing import find_files
from embedding_assets.sources.tabular.rows import COMMA_DECIMAL, Dialect, Request, Row, typed
from embedding_assets.sources.tabular.structured import WrittenFloat
from embedding_assets.store.locations import Location, Locator

WEB_ADDRESS = re.compile(r"(^|/)\s*(https?|ftp|s3|gs)://", re.IGNORECASE)
_ROUNDED_BY_A_SPREADSHEET = re.compile(r"[1-9]([.,][0-9]+)?E\+[0-9]{2}")


class TableSource(Source, Dialect):
    key: str | None = None
    """Unset, the key is the first image's path, or else the digest of the texts."""
    images: dict[Name, Annotated[PathText, names_a_column]] = {}
    image_root: LocationText | None = None
    """Where image paths start. Unset, the table's folder."""
    texts: TextColumns = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.images and not self.texts:
            raise invalid(
                "a table needs `texts`, `images` or both, such as `texts: {caption: text}`."
            )
        return self

    @property
    def text_columns(self) -> Mapping[str, tuple[str, ...]]:
        return self.texts

    @property
    def image_fields(self) -> tuple[str, ...]:
        return tuple(self.images)

    def root(self, locate: Locator) -> Location:
        return super().root(locate) if self.image_root is None else locate(self.image_root)

    def signature(self, locate: Locator, ignored: Collection[Location]) -> str | None:
        return self._stamps(locate, tabular.SUFFIXES, ignored)

    def samples(self, scan: ScanContext) -> Iterator[Found]:
        tables_root = super().root(scan.locate)
        location = scan.locate(self.path)
        for path in find_files(location, tabular.SUFFIXES, scan.ignored, scan.warn):
            table = _Table(self, scan, path.relative_to(tables_root))
            yield from map(table.found, tabular.read_rows(path, table.request))


class _Table:
    """Turns one file's rows into samples."""

    def __init__(self, source: TableSource, scan: ScanContext, name: str) -> None:
        self._source, self._scan, self._name = source, scan, name
        self._images = ImageFiles(source.root(scan.locate), scan.limits)
        self._templates = {field: template(text) for field, text in source.images.items()}
        as_text = [
            *([source.key] if source.key else []),
            *(column for columns in source.texts.values() for column in columns),
            *(column for path in self._templates.values() for column in path.columns),
            *(lookup.column for lookup in source.values.values()),
            *scan.path_columns,
        ]
        self._as_text = set(as_text)
        gates = [column for column in source.require or () if column not in source.values]
        wanted = list(dict.fromkeys([*as_text, *gates]))
        self.request = Request(name, wanted, source, scan.limits, scan.warn)

    def found(self, row: Row) -> Found:
        source, problem = self._source, row.problem
        origin = f"{self._name} line {row.line}"
        values = self._typed(row) if row.untyped else self._as_written(row.values)
        texts = {
            field: [text for column in columns for text in as_texts(values.get(column))]
            for field, columns in source.texts.items()
        }
        paths = {} if problem else self._image_paths(values, origin)
        key = self._key(values, texts, paths, origin)
        if not key:
            key, problem = origin, problem or f"blank_key: {origin}"
        # A row that a gate filters costs no look at the disk.
        gated = any(values.get(column, True) is None for column in source.require or ())
        images = {} if gated else {field: self._image(path) for field, path in paths.items()}
        return Found(source.sample(key, texts, images, values, self._scan.limits, problem), origin)

    def _as_written(self, values: dict[str, Any]) -> dict[str, Any]:
        """The id `1e3` must not become `1000.0` when its row is stored."""
        for name in self._as_text:
            if isinstance(values.get(name), WrittenFloat):
                values[name] = str(values[name])
        return values

    def _typed(self, row: Row) -> dict[str, Any]:
        values, decimal = {}, self._source.decimal
        ask = "decimal" not in self._source.model_fields_set
        for name, cell in row.values.items():
            if name in self._as_text:
                values[name] = cell or None
                continue
            values[name] = typed(cell, decimal)
            if "," in cell and ask and COMMA_DECIMAL.fullmatch(cell):
                doubt = (
                    f"has {cell!r} in the column {name!r}, which is kept as text. If the comma is "
                    "a decimal point, set `source.decimal: ','`."
                )
                self.request.warn_once("comma", row.line, doubt)
        return values

    def _image_paths(self, values: Mapping[str, Any], origin: str) -> dict[str, str]:
        paths = {}
        for field, path in self._templates.items():
            try:
                paths[field] = filled = path.fill(values)
            except BlankValueError:
                continue
            if "://" in filled and WEB_ADDRESS.search(filled):
                raise PipelineError(
                    f"{origin}: the image {filled!r} is a web address. Download the images first "
                    "(img2dataset does this), then point the pipeline at its tars or folders."
                )
        return paths

    def _image(self, path: str) -> ImageRef:
        ref = self._images.ref(path)
        if ref.problem and os.sep == "/" and (tidy := path.strip().replace("\\", "/")) != path:
            return self._images.ref(tidy)
        return ref

    def _key(
        self,
        values: Mapping[str, Any],
        texts: Mapping[str, list[str]],
        paths: Mapping[str, str],
        origin: str,
    ) -> str:
        if self._source.key is not None:
            key = "".join(as_texts(values.get(self._source.key))).strip()
            if "E+" in key and _ROUNDED_BY_A_SPREADSHEET.fullmatch(key):
                raise PipelineError(
                    f"{origin}: the key {key!r} is a long number that a spreadsheet has rounded. "
                    "Export the table again with that column formatted as text."
                )
            return key
        if self._templates:
            return paths.get(next(iter(self._templates)), "").strip().replace("\\", "/")
        joined = "\x1e".join("\x1f".join(candidates) for candidates in texts.values())
        return digest_bytes(joined.encode(errors="surrogatepass"))
