"""Recognises the layouts of published datasets: Parquet with images, or annotation files."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, takewhile
from typing import Any, NamedTuple

import pyarrow as pa

from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import HUB, Limits
from embedding_assets.images.decode import starts_like_an_image
from embedding_assets.sources import listing, tabular
from embedding_assets.sources.folder import METADATA, is_image_column
from embedding_assets.sources.layout import split_named_in
from embedding_assets.sources.tabular.annotations import KOHYA_TEXTS
from embedding_assets.sources.tabular.columnar import (
    ColumnarFile,
    can_hold_images,
    images_in,
    is_columnar,
)
from embedding_assets.sources.tabular.rows import Dialect, Request
from embedding_assets.store.locations import Location


class Annotations(NamedTuple):
    """A known format of annotation file, such as COCO's, and where its keys and texts are."""

    name: str
    key: str | None
    templates: tuple[str, ...]
    """Templates for the image's path, the likeliest first."""
    texts: tuple[str, ...]


def annotations_of(columns: Sequence[str]) -> Annotations | None:
    """Recognise an annotation format from a table's column names, or return None."""
    has = set(columns).issuperset
    if has(["id", "file_name", "captions"]) and (has(["folder"]) or has(["width", "height"])):
        templates = ("{folder}/{file_name}",) * has(["folder"]) + ("{file_name}",)
        return Annotations("COCO captions", "id", templates, ("captions",))
    if has(["filename", "sentences", "split"]):
        templates = ("{filepath}/{filename}",) * has(["filepath"]) + ("{filename}",)
        return Annotations("Karpathy's splits", "filename", templates, ("sentences.raw",))
    if has(["image_key", "file_name"]):
        texts = tuple(text for text in KOHYA_TEXTS if has([text]))
        return Annotations("kohya's metadata", "image_key", ("{image_key}", "{file_name}"), texts)
    return None


def folders_near(folder: Location) -> list[Location]:
    """Return the folders that may hold the images of an annotation file in `folder`.

    Annotations lie beside the images' folder, or in a folder of their own beside it.
    """
    found = []
    for top in (folder, folder.parent):
        with suppress(PermissionError):
            names = top.names() if top.is_local else {n.split("/")[0] for n in top.objects()}
            inside = (top / name for name in sorted(names)[:1000] if not listing.is_clutter(name))
            found += [top, *(path for path in inside if "." not in path.name and path.is_dir())]
    return list(dict.fromkeys([folder, folder.parent, *found]))


def image_columns(table: Location) -> list[str]:
    """Return the columns of a Parquet or Arrow file whose cells are images."""
    with table.on_disk() as path, path.open("rb") as file, suppress(pa.ArrowException):
        if is_columnar(file):
            columns = ColumnarFile(file)
            names = [column.name for column in columns.schema if can_hold_images(column.type)]
            for batch in columns.pieces(names, 0) if names and columns.group_sizes() else ():
                return [name for name in names if _holds_images(batch[name].to_pylist())]
    return []


def _holds_images(cells: list[Any]) -> bool:
    """Whether the cells hold images, or only paths. `datasets` stores audio and video alike."""
    images = [image for cell in cells for image in images_in(cell)]
    held = [data for data, _ in images if data]
    return any(starts_like_an_image(data[:16]) for data in held) or (
        not held and any(p for _, p in images)
    )


def _metadata_tables(folder: Location, names: Sequence[str]) -> Location | None:
    """Return the metadata of an image folder whose rows have several images."""
    for name in (name for name in names if posixpath.basename(name) in METADATA):
        request = Request(name, [], Dialect(), Limits(), lambda message: None)
        rows = islice(tabular.read_rows(folder / name, request), 100)
        if any(is_image_column(column) for row in rows for column in row.values):
            return folder / (f"**/{posixpath.basename(name)}" if "/" in name else name)
        break
    return None


def tables_in(folder: Location, names: Sequence[str]) -> Location | None:
    """Return the tables to read if a folder is a published dataset, or else None.

    The folder's other files do not matter.
    """
    coco = [n for n in names if re.fullmatch(r"(annotations/)?captions_(train|val)[0-9]+\.json", n)]
    if coco:
        return _coco_files(folder, coco)
    if metadata := _metadata_tables(folder, names):
        return metadata
    if any(posixpath.basename(name) == "state.json" for name in names) and any(
        name.endswith(".arrow") for name in names
    ):
        return folder  # `save_to_disk` wrote it.
    tables = [name for name in names if name.endswith(".parquet")]
    if not tables or any(name.endswith(".tar") for name in names):
        return None
    if not (image_columns(folder / tables[0]) or folder.text.startswith(HUB)):
        return None
    subsets = sorted({_subset_of(name) for name in tables})
    if len(subsets) > 1:
        raise PipelineError(
            f"{folder} has Parquet files in several folders, which may be subsets with other "
            f"columns: {', '.join(subset or '.' for subset in subsets[:20])}. Name one of them, or "
            "all with the pattern '**/*.parquet'."
        )
    return folder if len(tables) == len(_but_for_the_card(names)) else folder / "**/*.parquet"


def _but_for_the_card(names: Sequence[str]) -> list[str]:
    return [name for name in names if name != "README.md"]


def _subset_of(name: str) -> str:
    """Return a file's folder, up to where a split or a partition begins."""
    parts = takewhile(lambda part: not ("=" in part or split_named_in(part)), name.split("/")[:-1])
    return "/".join(parts)


def _coco_files(folder: Location, names: list[str]) -> Location:
    """Return a path or pattern for the COCO caption files whose images are there, or else all.

    People often download only some of the image folders.
    """
    parts = {name: name.rpartition("captions_")[2].removesuffix(".json") for name in sorted(names)}
    near = {path.name for path in folders_near(folder)} | set((folder / "images").names())
    chosen = [part for part in parts.values() if part in near] or list(parts.values())
    start = names[0].rpartition("captions_")[0]
    which = chosen[0] if len(chosen) == 1 else f"{{{','.join(chosen)}}}"
    return folder / f"{start}captions_{which}.json"
