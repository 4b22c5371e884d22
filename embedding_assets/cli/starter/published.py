"""Recognising a dataset as it is published: Parquet with images, or a file of annotations."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import HUB
from embedding_assets.images.decode import starts_like_an_image
from embedding_assets.sources import listing
from embedding_assets.sources.tabular import huggingface
from embedding_assets.sources.tabular.annotations import KOHYA_TEXTS
from embedding_assets.sources.tabular.parquet import can_hold_an_image, image_parts
from embedding_assets.store.locations import Location


class Annotations(NamedTuple):
    name: str
    key: str | None
    templates: tuple[str, ...]
    """Where the image may be, likeliest first."""
    texts: tuple[str, ...]


def annotations_of(columns: Sequence[str]) -> Annotations | None:
    """From the columns that its rows have."""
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
    """Annotations lie beside the images' folder, or in a folder of their own beside it."""
    found = []
    for top in (folder, folder.parent):
        with suppress(PermissionError):
            names = top.names() if top.is_local else {n.split("/")[0] for n in top.objects()}
            inside = (top / name for name in sorted(names)[:1000] if not listing.is_clutter(name))
            found += [top, *(path for path in inside if "." not in path.name and path.is_dir())]
    return list(dict.fromkeys([folder, folder.parent, *found]))


def image_columns(table: Location) -> list[str]:
    """Those of a Parquet file whose cells are images."""
    with table.open() as file, suppress(pa.ArrowException):
        parquet = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
        names = [column.name for column in parquet.schema_arrow if can_hold_an_image(column.type)]
        for batch in parquet.iter_batches(64, columns=names) if names else ():
            return [name for name in names if _holds_images(batch[name])]
    return []


def _holds_images(column: pa.Array) -> bool:
    """Or only their paths. The datasets library keeps sound and video in the same way."""
    cells = [cell for cell in image_parts(column)["bytes"].to_pylist() if cell]
    return any(starts_like_an_image(c[:16]) for c in cells) or (
        not cells and column.type.num_fields > 0
    )


def tables_in(folder: Location, names: Sequence[str]) -> Location | None:
    """What to read of a folder that is a published dataset, whatever else it holds."""
    coco = [n for n in names if re.fullmatch(r"(annotations/)?captions_(train|val)[0-9]+\.json", n)]
    if coco:
        return _coco_files(folder, coco)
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
    folder = posixpath.dirname(name)
    return posixpath.dirname(folder) if huggingface.split_of(posixpath.basename(folder)) else folder


def _coco_files(folder: Location, names: list[str]) -> Location:
    """Those whose images are there, as people often download only some."""
    parts = {name: name.rpartition("captions_")[2].removesuffix(".json") for name in sorted(names)}
    near = {path.name for path in folders_near(folder)} | set((folder / "images").names())
    chosen = [part for part in parts.values() if part in near] or list(parts.values())
    start = names[0].rpartition("captions_")[0]
    which = chosen[0] if len(chosen) == 1 else f"{{{','.join(chosen)}}}"
    return folder / f"{start}captions_{which}.json"
