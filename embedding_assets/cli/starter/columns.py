"""Guesses the key, image and caption columns of a table from its first rows."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from embedding_assets.cli.starter.published import Annotations
from embedding_assets.core.errors import PipelineError, unknown
from embedding_assets.core.options import Limits
from embedding_assets.core.sample import WEB
from embedding_assets.core.templates import template
from embedding_assets.images.decode import EXTENSIONS
from embedding_assets.sources.base import as_texts
from embedding_assets.sources.captions import CAPTION_COLUMNS, leaves, parsed, printed_list, turns
from embedding_assets.sources.image_files import ImageFiles
from embedding_assets.sources.table import BASE64_IMAGE, filled_in
from embedding_assets.sources.tabular.rows import fold
from embedding_assets.store.locations import Location
from embedding_assets.video.formats import VIDEO_EXTENSIONS, has_a_video_extension

_KEY_NAME = re.compile(r"id|key|uid|uuid|(.+_|image|photo|video)(id|key)")
_TEXT_NAME = re.compile(r"(.+_)?(caption|text|prompt|title|description|sentence|alt)s?(_.+|\d+)?")
_LINK_NAME = re.compile(r"url|(.+_)?(image|img|photo|video)_?(url|link)?")
_USUAL_FOLDERS = ("", "images", "img", "imgs", "photos", "data", "videos", "clips")


@dataclass(frozen=True)
class ImageColumn:
    """Where a table's images are: in its cells, in files under `root`, or on the web."""

    template: str
    root: Location
    column: str
    is_on_the_web: bool = False
    is_in_the_table: bool = False


class Columns:
    """Guesses the role of each source column from a table's first rows."""

    def __init__(self, table: str, rows: Sequence[dict[str, Any]]) -> None:
        self._table, self._rows = table, rows
        self._roots: dict[Location, ImageFiles] = {}
        self._columns = dict.fromkeys(name for row in rows for name in row)
        flat = [_flattened(row) for row in rows]
        names = dict.fromkeys(name for row in flat for name in row)
        self._cells = {n: [_joined(as_texts(row.get(n))) for row in flat] for n in names}
        self._chats = [n for row in rows[:1] for n, value in row.items() if turns(parsed(value))]

    def in_base64(self) -> list[str]:
        """Return the columns whose cells are images in base64."""
        return [c for c in self._cells if any(map(BASE64_IMAGE.fullmatch, self._cells[c][:5]))]

    def named(self, name: str) -> str:
        """Return the source column that a flag names, allowing for differences such as case."""
        for column in sorted(self._cells, key=lambda column: column != name):
            if fold(column) == fold(name):
                return column
        raise PipelineError(f"{self._table}: {unknown('column', name, self._cells)}")

    def _filled(self, column: str) -> list[str]:
        return [cell for cell in self._cells[column] if cell]

    def _ask(self, what: str, flag: str, candidates: Sequence[str]) -> PipelineError:
        return PipelineError(
            f"Cannot tell which column of {self._table} holds the {what}. Choose with `{flag} "
            f"COLUMN` among: {', '.join(candidates)}."
        )

    def repeats(self, column: str) -> bool:
        return len(set(self._filled(column))) < len(self._filled(column))

    def key(self) -> str | None:
        """Return a source column named like an id whose values are all present and unique."""
        found = [
            column
            for column, cells in self._cells.items()
            if column in self._columns
            and _KEY_NAME.fullmatch(fold(column))
            and all(cells)
            and not self.repeats(column)
        ]
        return min(found, key=lambda column: fold(column) not in ("id", "key"), default=None)

    def image(
        self, chosen: str | None, folder: Location, images: Location | None, held: Sequence[str]
    ) -> ImageColumn | None:
        """Find the source column of images, of their paths, or of their web addresses.

        Returns None for a table with only texts. `held` lists the columns whose cells are images.
        """
        roots = [images] if images else [folder / name for name in _USUAL_FOLDERS]
        if chosen and "{" in chosen:
            return ImageColumn(chosen, roots[0], "", self._gives_addresses(chosen))
        if inside := [name for name in held if not chosen or fold(name) == fold(chosen)]:
            column = next((name for name in inside if fold(name) == "image"), inside[0])
            paths = self._filled(column) if column in self._cells else []
            return ImageColumn(f"{{{column}}}", roots[0], column, _are_addresses(paths), True)
        columns = [self.named(chosen)] if chosen else [c for c in self._cells if c in self._columns]
        found = [entry for column in columns for entry in self._leads_to_files(column, roots)]
        # A column of file names says more than an id that happens to be their stem.
        found = [entry for entry in found if entry.template.endswith("}")] or found
        if found:
            self._one_of([entry.column for entry in found])
            return found[0]
        if not images and (linked := self._links(columns, insist=bool(chosen))):
            return ImageColumn(f"{{{self._one_of(linked)}}}", folder, linked[0], True)
        for column in columns:
            self._refuse_images_elsewhere(column, roots[0], insist=bool(chosen))
        if images:
            raise PipelineError(
                f"No column of {self._table} names a file in {images}. Give `--image` a column, or "
                "a template such as '{id}_front.jpg'."
            )
        return None

    def leads_to_videos(self, found: ImageColumn) -> bool:
        names = self._filled_in(found.template)
        return any(map(has_a_video_extension, names)) or (
            "video" in fold(found.column) and found.is_on_the_web and not _are_image_names(names)
        )

    def _one_of(self, columns: Sequence[str]) -> str:
        if len(columns) > 1:
            raise self._ask("image", "--image", columns)
        return columns[0]

    def _filled_in(self, text: str) -> list[str]:
        """Fill in a path template for each of the first rows that has the template's columns."""
        filled = []
        for row in self._rows[:40]:
            with suppress(ValueError):
                filled += [path.strip() for path in filled_in(template(text), row)]
        return filled

    def _gives_addresses(self, text: str) -> bool:
        return _are_addresses(self._filled_in(text))

    def _links(self, columns: Sequence[str], *, insist: bool) -> list[str]:
        """Return the columns of image addresses, rather than those of pages or licences."""
        found = [column for column in columns if _are_addresses(self._filled(column))]
        named = [c for c in found if insist or _LINK_NAME.fullmatch(fold(c))]
        of_images = [c for c in found if _are_image_names(self._filled(c))]
        return [c for c in of_images if c in named] or of_images or named

    def _files(self, root: Location) -> ImageFiles:
        return self._roots.setdefault(root, ImageFiles(root, Limits()))

    def _leads_to_files(self, column: str, roots: Sequence[Location]) -> Iterator[ImageColumn]:
        cells = [cell.replace("\\", "/") for cell in self._filled(column)[:40]]
        for root in (root for root in roots if cells and root.is_dir()):
            for ending in (
                "",
                ".jpg",
                ".jpeg",
                ".png",
                ".webp",
                ".mp4",
                ".webm",
                ".mkv",
                ".mov",
                ".avi",
            ):
                paths = [cell + ending for cell in cells if _is_image_name(cell + ending)]
                if 4 * sum(bool(self._files(root).exact(p).stamp) for p in paths) >= len(cells):
                    yield ImageColumn(f"{{{column}}}{ending}", root, column)
                    return

    def annotated(self, form: Annotations, roots: Sequence[Location]) -> ImageColumn:
        """Find an annotation file's images under one of `roots`, or raise PipelineError."""
        for text in form.templates:
            paths = self._filled_in(text)
            for root in roots:
                if 4 * sum(bool(self._files(root).ref(p).stamp) for p in paths) >= len(paths) > 0:
                    return ImageColumn(text, root, "")
        linked = self._links(list(self._columns), insist=False)
        raise PipelineError(
            f"{self._table} holds {form.name}, but its images, such as "
            f"{''.join(self._filled_in(form.templates[-1])[:1])!r}, are not in or near {roots[0]}. "
            "Give their folder with `--images DIR`"
            + (f", or download them with `--image {linked[0]}`." if linked else ".")
        )

    def _refuse_images_elsewhere(self, column: str, root: Location, *, insist: bool) -> None:
        if (cells := self._filled(column)) and (insist or _are_image_names(cells)):
            raise PipelineError(
                f"The column {column!r} of {self._table} names images, such as {cells[0]!r}, that "
                f"are not in {root}. Give their folder with `--images DIR`, or pass `--image none` "
                "to use the texts alone."
            )

    def texts(self, taken: Sequence[str | None], *, required: bool) -> list[str]:
        """Find the caption's source column: by its name, or else the only one that holds prose."""
        labels = [f"{c}_name" for c in self._cells if "".join(self._cells[c]).lstrip("-").isdigit()]
        spoken_for = {*taken, *labels}
        free = [c for c in self._cells if c not in spoken_for and self._filled(c)]
        for usual in CAPTION_COLUMNS:
            if found := [column for column in free if fold(column) == usual]:
                return found[:1]
        if answers := self._chats or [c for c in free if c.endswith(".assistant")]:
            return answers[:1]
        found = [c for c in free if c in self._columns and _TEXT_NAME.fullmatch(fold(c))]
        inside = [
            c
            for c in free
            if c not in self._columns and _TEXT_NAME.fullmatch(fold(c).partition(".")[0])
        ]
        found = found or [c for c in inside or free if _is_prose(self._filled(c))] or inside
        if len(found) > 1 or (required and not found):
            raise self._ask("text", "--text", found or list(self._cells))
        return found


def _joined(texts: list[str]) -> str:
    """Join a cell's texts into one. For a list of images, return only the first."""
    is_image = texts and (_is_image_name(texts[0]) or WEB.match(texts[0]))
    return " ".join(texts[:1] if is_image else texts).strip()


def _flattened(row: dict[str, Any]) -> dict[str, list[object]]:
    """Flatten nested objects into a column for each key, such as `caption.raw`."""
    flat: dict[str, list[object]] = {}
    for name, value in row.items():
        value = printed_list(value) or turns(parsed(value)) or parsed(value)
        for path, leaf in list(leaves(value, name)) or [(name, "")]:
            if path == name or path not in flat:  # Joined, a list of tokens would pass for prose.
                flat.setdefault(path, []).append(leaf)
    return flat


def _is_image_name(text: str) -> bool:
    """Whether a path or an address has the extension of an image or a video."""
    extension = text.partition("?")[0].rpartition(".")[2].lower()
    return "." in text and (extension in EXTENSIONS or extension in VIDEO_EXTENSIONS)


def _are_image_names(cells: Sequence[str]) -> bool:
    return 2 * sum(map(_is_image_name, cells)) > len(cells)


def _are_addresses(cells: Sequence[str]) -> bool:
    return 2 * sum(bool(WEB.match(cell)) for cell in cells) > len(cells)


def _is_prose(cells: Sequence[str]) -> bool:
    wordy = (len(re.findall(r"[^\W\d]{2,}\s", cell + " ")) >= 2 for cell in cells)
    return 2 * sum(wordy) >= len(cells)
