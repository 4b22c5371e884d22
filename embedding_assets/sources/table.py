"""Reads tables whose rows hold texts, and images or the paths or URLs of images."""

import base64
import binascii
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count, islice, product, takewhile
from types import NoneType
from typing import Annotated, Any, Self

from pydantic import AfterValidator, model_validator

from embedding_assets.core.digests import digest_bytes, digest_of
from embedding_assets.core.errors import PipelineError, SampleError
from embedding_assets.core.options import HUB, Name, OneOrMore, SourceText, checked_path, invalid
from embedding_assets.core.sample import WEB, ImageRef, field_and_number, item_name
from embedding_assets.core.templates import BlankValueError, Template, names_a_column, template
from embedding_assets.sources import img2dataset, layout, tabular
from embedding_assets.sources.base import (
    FLOAT_ID,
    Found,
    ImageReader,
    Part,
    ScanContext,
    TextColumns,
    as_texts,
    blocks,
    plain_samples,
)
from embedding_assets.sources.captions import Captions, printed_list
from embedding_assets.sources.file_set import FileSetSource
from embedding_assets.sources.held_images import HeldImages
from embedding_assets.sources.image_files import ImageFiles
from embedding_assets.sources.made_up_keys import TO_MAKE, MadeUpKeys
from embedding_assets.sources.parquet_reader import TableReader
from embedding_assets.sources.tabular.rows import LOCAL_NUMBER, Dialect, Request, Row, typed
from embedding_assets.sources.tabular.structured import WrittenFloat
from embedding_assets.store.locations import Location, Locator

WEB_ADDRESS = re.compile(r"([^:/?=]*/)*\s*(https?|ftp|s3|gs)://", re.IGNORECASE)
_ROUNDED = re.compile(r"(?i)[1-9]([.,][0-9]+)?E\+[0-9]{2}|9[0-9]{15}\.0")
_ODD_ID = re.compile(r"\.0|[eE]\+|\0")
_LEAVES_THE_ROOT = re.compile(r"\s*([/\\]|\w+:)|(.*[/\\])?\s*\.\.[/\\]", re.DOTALL)

BASE64_IMAGE = re.compile(
    r"(?s)\s*(?:data:image/[\w.+-]+;base64,|(?=/9j/|iVBORw0K|R0lGOD|UklGR))([\w+/=\s-]{32,})"
)
"""Matches a base64 image: a `data:` URL, or text that starts like a JPEG, PNG, GIF or WebP."""
TABLE_FOLDER = "table_folder"
"""The name that stands for the folder of the row's own table, in an image's path template."""
_WORK_FOR_A_BYTE = 16
_MOST_IMAGES = 256
"""The most images that one cell may list."""
_Template = Annotated[
    str,
    AfterValidator(lambda text: text if WEB.match(text) else checked_path(text)),
    names_a_column,
]


class TableSource(FileSetSource, Dialect):
    """Reads CSV, TSV, JSON Lines, JSON, Parquet or Arrow tables. Each row is a sample."""

    code_version = 5
    names_addresses = True
    suffixes = tabular.SUFFIXES

    key: str | OneOrMore[str] | None = None
    """The source column that holds each sample's key, or several whose values are joined with `/`.
    By default the key is the first image's path. If the table holds the image itself, or has only
    texts, it is a digest of that content."""
    images: dict[Name, _Template] = {}
    """For each image field, a template of its path or address, such as `img/{id}.jpg`.
    `{hash[0:3]}` slices a value, `{table_folder}` is the folder of the row's table, and `{{` is a
    brace. For images inside the table, name their source column alone, as in `{image}`."""
    videos: dict[Name, _Template] = {}
    """For each video field, the path or the address of its file, such as `clips/{id}.mp4`."""
    image_root: SourceText | None = None
    """The folder from which the paths of images and videos start. By default it is the table's
    folder."""
    texts: TextColumns = {}
    """For each text field, a source column, a template such as `{title}. {description}`, or a list
    of these. Each gives one candidate caption, and so does each element of a list in a cell."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for field in self.images.keys() & self.videos.keys():
            raise invalid("an image field has this name. Choose another.", "videos", field)
        if not self.media and not self.texts:
            raise invalid(
                "a table needs `texts`, `images` or `videos`, such as `texts: {caption: text}`."
            )
        for field, columns in self.texts.items():
            try:
                _ = [template(column) for column in columns if _is_template(column)]
            except ValueError as error:
                raise invalid(str(error), "texts", field) from None
        return self

    @property
    def key_columns(self) -> tuple[str, ...]:
        return (self.key,) if isinstance(self.key, str) and self.key else tuple(self.key or ())

    @property
    def text_columns(self) -> Mapping[str, tuple[str, ...]]:
        return self.texts

    @property
    def media_fields(self) -> tuple[str, ...]:
        return tuple(self.media)

    @property
    def video_fields(self) -> tuple[str, ...]:
        return tuple(self.videos)

    @property
    def media(self) -> dict[str, str]:
        """The template of each field of images or videos."""
        return self.images | self.videos

    def root(self, locate: Locator) -> Location:
        return super().root(locate) if self.image_root is None else locate(self.image_root)

    def reader(self, locate: Locator) -> ImageReader:
        return TableReader(self.root(locate), super().root(locate))

    def ignores(self, path: str) -> bool:
        return tabular.is_no_table(path) or super().ignores(path)

    def with_final_keys(self, found: Iterable[Found], scan: ScanContext) -> Iterator[Found]:
        return iter(found) if self.key else map(MadeUpKeys(scan.store).give, found)

    def parts(self, scan: ScanContext) -> list[Part]:
        images = ImageFiles(self.root(scan.locate), scan.limits, scan.warn)
        files, held = self.files(scan), HeldImages(scan)
        splits, partitions = self.splits(scan, files), layout.partitions_of(list(files))
        is_asked_for = scan.wants_split or self.path.startswith(HUB)
        split_columns = layout.split_columns(splits, is_asked_for=is_asked_for)
        scan.features |= tabular.features_in(next(iter(files.values()))[0])
        parts = []
        for name, (path, status) in files.items():
            added = split_columns.get(name, {}) | partitions[name]
            if any(TABLE_FOLDER in template(text).columns for text in self.media.values()):
                added[TABLE_FOLDER] = posixpath.dirname(name) or "."
            read = partial(self._read, name, path, images, held, added, splits.get(name))
            # A lone table of texts is as quick to read as its copy in the store would be.
            is_kept = len(files) > 1 or (self.media and name.endswith((".parquet", ".arrow")))
            stamp = digest_of(status.stamp, added, splits.get(name)) if is_kept else ""
            check = images.are_as_listed if self.media else None
            parts.append(Part(name, read, stamp, _WORK_FOR_A_BYTE * status.size, check))
        return parts

    def _read(
        self,
        name: str,
        path: Location,
        images: ImageFiles,
        held: HeldImages,
        added: dict[str, Any],
        split: str | None,
        scan: ScanContext,
    ) -> Iterator[Found]:
        table = _Table(self, scan, name, images, held)
        table.request = replace(table.request, added=added, split=split)
        for rows in blocks(tabular.read_rows(path, table.request)):
            yield from table.plain(rows) or map(table.found, rows)
        held.commit()
        for message in table.captions.unknown_names():
            raise PipelineError(f"{table.request.name}: {message}")
        for warning in table.captions.warnings():
            scan.warn(warning)


def _is_template(text: str) -> bool:
    return "{" in text and "}" in text


def _columns_of(text: str) -> tuple[str, ...]:
    """Return the columns that one entry under `texts` reads."""
    return template(text).columns if _is_template(text) else (text,)


def _listed(cell: Any) -> list[Any]:
    listed = cell if isinstance(cell, list) else printed_list(cell)
    return [cell] if listed is None else listed


def filled_in(path: Template, values: Mapping[str, Any]) -> list[str]:
    """Fill in a path template from a row. A list gives a path per element, and a blank gives
    none."""
    cells = (_listed(values.get(column)) for column in path.columns)
    paths = []
    for choice in islice(product(*cells), _MOST_IMAGES + 1):
        with suppress(BlankValueError):
            paths.append(path.fill(dict(zip(path.columns, choice, strict=True))))
    return paths


class _Table:
    """Turns one file's rows into samples."""

    def __init__(
        self,
        source: TableSource,
        scan: ScanContext,
        name: str,
        images: ImageFiles,
        held: HeldImages,
    ) -> None:
        self._source, self._scan, self._name = source, scan, name
        self._images, self._held = images, held
        self._templates = {field: template(text) for field, text in source.media.items()}
        key, entries = source.key_columns, [e for own in source.texts.values() for e in own]
        texts = [column for entry in entries for column in _columns_of(entry)]
        self._has_templates = any(map(_is_template, entries))
        paths = [column for path in self._templates.values() for column in path.columns]
        lookups = [lookup.column for lookup in source.values.values()]
        as_text = [*key, *texts, *paths, *lookups, *scan.path_columns]
        self._ids = [*key, *paths, *scan.path_columns]
        self._as_text = set(as_text)
        gates = [column for column in source.require or () if column not in source.values]
        wanted = list(dict.fromkeys([*as_text, *gates]))
        self._cells = {f: t.columns[0] for f, t in self._templates.items() if t.is_one_column}
        """The fields whose template is a column alone, which may hold the image itself."""
        in_cells = [c for c in self._cells.values() if as_text.count(c) == paths.count(c)]
        self.request = Request(name, wanted, source, scan.limits, scan.warn, texts, in_cells)
        self.captions = Captions()

    def plain(self, rows: list[Row]) -> list[Found] | None:
        """Convert a block of simple rows in bulk, in a third of the time that `found` takes.

        Return None if any row lacks a key or needs the special handling in `found`.
        """
        source, limits = self._source, self._scan.limits
        if len(source.key_columns) != 1 or source.values or source.require or self._has_templates:
            return None
        if source.trigger_word or any(row.problem for row in rows):
            return None
        if rows[0].images or "error_message" in rows[0].values:
            return None
        values = [self._typed(row) for row in rows] if rows[0].untyped else [r.values for r in rows]
        cells: dict[str, list[Any]] = {
            name: [row.get(name) for row in values] for name in self._as_text
        }
        for name, column in cells.items():
            is_text = name in self.request.texts
            may_be_blank = is_text and name not in self._ids and "." not in name
            kinds = {str, NoneType} if may_be_blank else {str} if is_text else {str, int}
            if not set(map(type, column)) <= kinds:
                return None
            cells[name] = column = column if is_text else list(map(str, column))
            if name in self._ids and _ODD_ID.search("/".join(column)):
                return None
            if is_text and not self.captions.are_plain(name, column, limits.max_text_bytes // 4):
                return None
        if any(any(map(BASE64_IMAGE.fullmatch, cells[column])) for column in self._cells.values()):
            return None
        keys = cells[source.key_columns[0]]
        if not all(keys) or keys != list(map(str.strip, keys)):
            return None
        origins = [f"{self._name} line {row.line}" for row in rows]
        texts: list[dict[str, list[str]]] = [{} for _ in rows]
        for field, columns in source.texts.items():
            for own, found in zip(
                texts, zip(*(cells[c] for c in columns), strict=True), strict=True
            ):
                own[field] = [text for text in found if text and not text.isspace()]
        images: list[dict[str, ImageRef]] = [{} for _ in rows]
        for refs, row, origin in zip(images, values, origins, strict=True) if source.media else ():
            refs |= {f: self._ref(f, p) for f, p in self._image_paths(row, origin).items()}
            if refs.keys() != source.media.keys():
                return None
        samples = plain_samples(keys, texts, images, values)
        return list(map(Found, samples, origins)) if samples else None

    def found(self, row: Row) -> Found:
        """Convert any one row to a sample, which is marked failed if the row is bad."""
        source, problem = self._source, row.problem or img2dataset.failure_of(row.values)
        origin = f"{self._name} line {row.line}"
        values = self._typed(row) if row.untyped else self._as_written(row.values)
        # A row that a gate filters costs no look at the disk.
        held = self._held_images(row, values)
        for column in (self._cells[field] for field in held if field in self._cells):
            if column in (source.require or ()):  # Bytes with no path are not blank.
                values[column] = values[column] or self._name
        gated = any(values.get(column, True) is None for column in source.require or ())
        for name in self._ids:
            if ".0" in str(values.get(name)):
                values |= self._whole_ids(row, values, origin)
                break
        paths = {} if row.problem else self._image_paths(values, origin, held)
        texts: dict[str, list[str]] = {}
        if any(field_and_number(name)[1] >= _MOST_IMAGES for name in (*held, *paths)):
            problem, held, paths = f"bad_row: a cell lists over {_MOST_IMAGES} images", {}, {}
        try:
            for field, columns in source.texts.items():
                texts[field] = [t for c in columns for t in self._texts(values, c, origin)]
        except SampleError as error:
            problem = problem or str(error)
        key = self._key(row.images or held, values, texts, paths, origin)
        if not key:
            key, problem = origin, problem or f"blank_key: {origin}"
        images = held | {f: self._ref(f, path) for f, path in paths.items() if not gated}
        return Found(source.sample(key, texts, images, values, self._scan.limits, problem), origin)

    def _texts(self, values: Mapping[str, Any], entry: str, origin: str) -> list[str]:
        """Return a row's candidate texts for one entry under `texts`. A template gives one text, or
        none if all of its source columns are blank."""
        if not _is_template(entry):
            return self.captions.candidates(values, entry, origin)
        found = {c: self.captions.candidates(values, c, origin) for c in _columns_of(entry)}
        words = {column: ", ".join(texts).strip() for column, texts in found.items()}
        return [template(entry).fill(words, blank="").strip()] if any(words.values()) else []

    def _held_images(self, row: Row, values: dict[str, Any]) -> dict[str, ImageRef]:
        """Return the images that the row itself holds, and clear their base64 cells in `values`."""
        held: dict[str, ImageRef] = {}
        for field, column in self._cells.items():
            refs = (row.images.get(item_name(column, number)) for number in count())
            found = list(filter(None, takewhile(bool, refs)))
            codes = (BASE64_IMAGE.fullmatch(str(cell)) for cell in _listed(values.get(column)))
            if not found and (texts := [code[1] for code in codes if code]):
                with suppress(binascii.Error):
                    data = [base64.urlsafe_b64decode(text + "==") for text in texts]
                    found, values[column] = list(map(self._held.ref, data)), None
            held |= {item_name(field, number): ref for number, ref in enumerate(found)}
        return held

    def _ref(self, field: str, path: str) -> ImageRef:
        if self._scan.downloads:
            if WEB.match(path.strip()):
                return ImageRef(path.strip())
            # A list of addresses is a stranger's, and must not name any file on this machine.
            written = self._source.media[field_and_number(field)[0]]
            if written.startswith("{") and _LEAVES_THE_ROOT.match(path):
                problem = f"download_bad_url: it is {path[:100]!r}, not an http or https address"
                return ImageRef("", problem=problem)
        return self._images.ref(path)

    def _whole_ids(self, row: Row, values: Mapping[str, Any], origin: str) -> dict[str, Any]:
        """Return the ids to rewrite from `1.0` to `1`.

        The names of the existing image files decide. Failing that, an id is rewritten only if the
        table stored it as a float.
        """
        whole = {
            name: match[1] if isinstance(values[name], str) else int(match[1])
            for name in self._ids
            if (match := FLOAT_ID.match(str(values.get(name)))) and not _ROUNDED.fullmatch(match[0])
        }
        if not whole or row.problem:
            return {}
        as_written, as_whole = (self._image_paths({**values, **ids}, origin) for ids in ({}, whole))
        if as_written != as_whole:
            for paths, ids in ((as_written, {}), (as_whole, whole)):
                if any(self._images.ref(path).stamp for path in paths.values()):
                    return ids
        for name in [name for name in whole if isinstance(values[name], str)]:
            doubt = (
                f"has {values[name]!r} in the column {name!r}, which is used as written. If it "
                f"means {whole.pop(name)}, save that column as integers (`Int64` in pandas)."
            )
            self.request.warn_once("float id", row.line, doubt)
        return whole

    def _as_written(self, values: dict[str, Any]) -> dict[str, Any]:
        """Keep the spelling of numbers that are used as text, so that the id `1e3` is not stored as
        `1000.0`."""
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
            if ask and isinstance(values[name], str) and LOCAL_NUMBER.fullmatch(cell):
                doubt = (
                    f"has {cell!r} in the column {name!r}, which is kept as text. If a comma is "
                    "a decimal point, set `source.decimal: ','`. Save numbers with no marks "
                    "between thousands."
                )
                self.request.warn_once("comma", row.line, doubt)
        return values

    def _image_paths(
        self, values: Mapping[str, Any], origin: str, but: Collection[str] = ()
    ) -> dict[str, str]:
        paths = {}
        for field, path in self._templates.items():
            if field in but:
                continue
            for number, filled in enumerate(filled_in(path, values)):
                paths[item_name(field, number)] = filled
        for name, filled in paths.items():
            if "://" in filled and (found := WEB_ADDRESS.match(filled)):
                field = field_and_number(name)[0]
                if found[1] and not self._source.media[field].startswith("{"):
                    remedy = "Name its column alone in the template, as in '{url}'."
                elif not self._scan.downloads:
                    remedy = "To fetch http and https addresses, add `download: {}` to the file."
                else:
                    continue
                raise PipelineError(f"{origin}: the image {filled!r} is a web address. {remedy}")
        return paths

    def _key(
        self,
        held: Collection[str],
        values: Mapping[str, Any],
        texts: Mapping[str, list[str]],
        paths: Mapping[str, str],
        origin: str,
    ) -> str:
        if names := self._source.key_columns:
            parts = ["".join(as_texts(values.get(name))).strip() for name in names]
            for part in filter(_ROUNDED.fullmatch, parts):
                raise PipelineError(
                    f"{origin}: the key {part!r} is a long number that a spreadsheet has rounded, "
                    "or pandas. Export the table again with that column formatted as text."
                )
            if len(parts) > 1:  # Escaped, so that no two rows are joined into the same key.
                parts = [part.replace("%", "%25").replace("/", "%2F") for part in parts]
            return "/".join(parts) if all(parts) else ""
        if first := next(iter(self._templates), None):
            if first in held or self._cells.get(first) in held:
                return TO_MAKE
            return paths.get(first, "").strip().replace("\\", "/")
        if len(texts) < len(self._source.texts):
            return ""
        # A printed list counts as its one cell, so that the keys of existing stores stay.
        texts = dict(texts)
        for field, columns in self._source.texts.items():
            cells = [values.get(column) for column in columns]
            if any(printed_list(cell) is not None for cell in cells):
                texts[field] = as_texts(cells)
        joined = "\x1e".join("\x1f".join(candidates) for candidates in texts.values())
        return digest_bytes(joined.encode(errors="surrogatepass"))
