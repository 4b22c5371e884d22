"""Finding the key, image and caption columns of a table from its first rows."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embedding_assets.core.errors import PipelineError, unknown
from embedding_assets.images.decode import EXTENSIONS
from embedding_assets.sources.base import as_texts
from embedding_assets.sources.captions import CAPTION_COLUMNS, leaves, parsed
from embedding_assets.sources.table import WEB_ADDRESS
from embedding_assets.sources.tabular.rows import fold

_KEY_NAME = re.compile(r"id|key|uid|uuid|(.+_|image|photo|video)(id|key)")
_TEXT_NAME = re.compile(r"(.+_)?(caption|text|prompt|title|description|sentence|alt)s?(_.+|\d+)?")
_LINK_NAME = re.compile(r"url|(image|img|photo)_?(url|link)?")
_USUAL_FOLDERS = ("", "images", "img", "imgs", "photos", "data")


@dataclass(frozen=True)
class ImageColumn:
    template: str
    root: Path
    column: str


class Columns:
    def __init__(self, table: str, rows: Sequence[dict[str, Any]]) -> None:
        self._table = table
        self._columns = dict.fromkeys(name for row in rows for name in row)
        flat = [_flattened(row) for row in rows]
        names = dict.fromkeys(name for row in flat for name in row)
        self._cells = {n: [" ".join(as_texts(row.get(n))).strip() for row in flat] for n in names}

    def named(self, name: str) -> str:
        """The column that a flag names."""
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
        """A column named like an id whose values are all there and all differ."""
        found = [
            column
            for column, cells in self._cells.items()
            if column in self._columns
            and _KEY_NAME.fullmatch(fold(column))
            and all(cells)
            and not self.repeats(column)
        ]
        return min(found, key=lambda column: fold(column) not in ("id", "key"), default=None)

    def image(self, chosen: str | None, folder: Path, images: Path | None) -> ImageColumn | None:
        """The column whose values lead to image files. None for a table of texts alone."""
        roots = [images] if images else [folder / name for name in _USUAL_FOLDERS]
        if chosen and "{" in chosen:
            return ImageColumn(chosen, roots[0], "")
        columns = [self.named(chosen)] if chosen else [c for c in self._cells if c in self._columns]
        found = [entry for column in columns for entry in self._leads_to_files(column, roots)]
        # A column of file names says more than an id that happens to be their stem.
        found = [entry for entry in found if entry.template.endswith("}")] or found
        if len(found) > 1:
            raise self._ask("image", "--image", [entry.column for entry in found])
        if found:
            return found[0]
        for column in columns:
            self._refuse_images_elsewhere(column, roots[0], insist=bool(chosen))
        if images:
            raise PipelineError(
                f"No column of {self._table} names a file in {images}. Give `--image` a column, or "
                "a template such as '{id}_front.jpg'."
            )
        return None

    def _leads_to_files(self, column: str, roots: Sequence[Path]) -> Iterator[ImageColumn]:
        cells = [cell.replace("\\", "/") for cell in self._filled(column)[:40]]
        for root in (root for root in roots if cells and root.is_dir()):
            for ending in ("", ".jpg", ".jpeg", ".png", ".webp"):
                paths = [cell + ending for cell in cells if _is_image_name(cell + ending)]
                if 4 * sum(os.path.isfile(root / path) for path in paths) >= len(cells):
                    yield ImageColumn(f"{{{column}}}{ending}", root, column)
                    return

    def _refuse_images_elsewhere(self, column: str, root: Path, *, insist: bool) -> None:
        cells = self._filled(column)
        linked = cells and _LINK_NAME.fullmatch(fold(column)) and WEB_ADDRESS.search(cells[0])
        if cells and (insist or linked or 2 * sum(map(_is_image_name, cells)) > len(cells)):
            if WEB_ADDRESS.search(cells[0]):
                raise PipelineError(
                    f"The column {column!r} of {self._table} holds web addresses. Download the "
                    "images first (img2dataset does this), then run `init` on its output; or pass "
                    "`--image none` to use the texts alone."
                )
            raise PipelineError(
                f"The column {column!r} of {self._table} names images, such as {cells[0]!r}, that "
                f"are not in {root}. Give their folder with `--images DIR`, or pass `--image none` "
                "to use the texts alone."
            )

    def texts(self, taken: Sequence[str | None], *, required: bool) -> list[str]:
        """The caption's column: by its name, or else the only one that reads like sentences."""
        free = [column for column in self._cells if column not in taken and self._filled(column)]
        for usual in CAPTION_COLUMNS:
            if found := [column for column in free if fold(column) == usual]:
                return found[:1]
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


def _flattened(row: dict[str, Any]) -> dict[str, list[object]]:
    """A column of objects becomes a column for each key: `caption.raw`."""
    flat: dict[str, list[object]] = {}
    for name, value in row.items():
        for path, leaf in list(leaves(parsed(value), name)) or [(name, "")]:
            if path == name or path not in flat:  # Joined, a list of tokens would pass for prose.
                flat.setdefault(path, []).append(leaf)
    return flat


def _is_image_name(text: str) -> bool:
    return "." in text and text.partition("?")[0].rpartition(".")[2].lower() in EXTENSIONS


def _is_prose(cells: Sequence[str]) -> bool:
    wordy = (len(re.findall(r"[^\W\d]{2,}\s", cell + " ")) >= 2 for cell in cells)
    return 2 * sum(wordy) >= len(cells)
