"""Inspects a source for `init`: its kind, its fields and its approximate size."""

import glob
import re
import tarfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
from pydantic import ValidationError

from embedding_assets.cli.starter import documents, published, vectors
from embedding_assets.cli.starter.columns import Columns, ImageColumn
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import Limits
from embedding_assets.images.decode import EXTENSIONS, starts_like_an_image
from embedding_assets.sources import hdf5, layout, listing, tabular, webdataset
from embedding_assets.sources.archives import refuse_archive
from embedding_assets.sources.base import as_texts, printable
from embedding_assets.sources.folder import METADATA, is_image_column, split_name
from embedding_assets.sources.table import TABLE_FOLDER
from embedding_assets.sources.tabular.rows import Dialect, Request, Row, fold
from embedding_assets.sources.tabular.shapes import row_evidence
from embedding_assets.store.locations import Location, local
from embedding_assets.video.formats import VIDEO_EXTENSIONS, has_a_video_extension

_ROWS_READ = 2000
_FILES_SEEN = 5000
_IMAGES_FOR_A_VIDEO = 5
"""A folder with this many images for each video, or more, is taken for a folder of images."""
_CONTAINERS = {"webdataset": webdataset.SUFFIXES, "hdf5": hdf5.SUFFIXES, "table": tabular.SUFFIXES}


@dataclass(frozen=True)
class Flags:
    """The flags that the user gave to `init`. `none` as `image` or in `texts` turns that field
    off."""

    key: str | None = None
    image: str | None = None
    texts: tuple[str, ...] = ()
    images: Path | None = None
    header: bool | None = None
    encoding: str | None = None
    model: str | None = None
    kind: str | None = None
    trigger_word: str | None = None


@dataclass
class Inspection:
    """The result of inspecting a source: its options, its kinds of field, and messages."""

    options: dict[str, Any] = field(default_factory=dict)
    """The options for `source:`, other than its kind and path. Paths are absolute."""
    has_images: bool = True
    has_texts: bool = True
    has_videos: bool = False
    downloads: bool = False
    hashes: list[str] = field(default_factory=list)
    """The source columns that may hold the images' hashes."""
    vectors: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The options of a `precomputed` encoder for each set of vectors that came with the source."""
    messages: list[str] = field(default_factory=list)
    """Lines that tell the user what was chosen, so that they can check it."""


def _first_file(
    source: Location, suffixes: tuple[str, ...], ignored: frozenset[Location]
) -> Location:
    return listing.find_files(source, suffixes, ignored, leave_out=tabular.is_no_table)[0]


def _kind_of_file(first: Location) -> str:
    if documents.is_document(first.name):
        return "documents"
    documents.refuse_if_unread(first.name)
    with first.open() as file:
        refuse_archive(file, first.name)
        start = file.read(512)
        file.seek(0)
        is_tar = first.name.lower().endswith(webdataset.SUFFIXES) or tarfile.is_tarfile(file)
    if start.startswith(b"\x89HDF"):
        return "hdf5"
    if not is_tar and split_name(first.name)[1] in EXTENSIONS | VIDEO_EXTENSIONS:
        what = "a video" if has_a_video_extension(first.name) else "an image"
        raise PipelineError(f"{first} is {what}. Give `init` the folder that holds it.")
    return "webdataset" if is_tar and start else "table"


def kind_of(
    source: Location, ignored: frozenset[Location], *, as_published: bool
) -> tuple[str, Location]:
    """Guess a source's kind, and return it with the location to read.

    The location is `source` itself, unless `as_published` is set and `source` is a published
    dataset of which only some files are read.
    """
    if not source.is_dir():
        return _kind_of_file(_first_file(source, (), ignored)), source
    paths = (prefix + name for prefix, names in listing.walk(source, ignored) for name in names)
    names = list(islice(paths, 5000))
    if as_published and (tables := published.tables_in(source, names)):
        return "table", tables
    if as_published and (tables := vectors.clip_retrieval_tables(source, names)):
        return "table", tables
    if as_published and documents.is_a_folder_of_documents(names):
        return "documents", source
    found: Counter[str] = Counter()
    for name in names:
        found["folder"] += split_name(name)[1] in EXTENSIONS or _is_a_video(name)
        for kind, suffixes in _CONTAINERS.items():
            found[kind] += name.lower().endswith(suffixes)
    if found["folder"] > found["webdataset"]:
        return "folder", source
    for kind in _CONTAINERS:
        if found[kind]:
            return kind, source
    documents.refuse_if_unread(*names)
    raise PipelineError(
        f"{source} holds no images, videos, documents, tables, tars or HDF5 files. Check the "
        "path, and unpack any zip files."
    )


def _rows(
    path: Location, options: dict[str, Any], warnings: list[str], images: list[str]
) -> list[Row]:
    dialect = Dialect(**{name: options[name] for name in options.keys() & Dialect.model_fields})
    request = Request(path.name, [], dialect, Limits(), warnings.append, images=images)
    rows = [r for r in islice(tabular.read_rows(path, request), _ROWS_READ) if not r.problem]
    if not rows:
        raise PipelineError(f"{path} has no rows that can be read. It needs a header and rows.")
    texts = [" ".join(as_texts([*row.values, *row.values.values()])) for row in rows]
    if 2 * sum(printable(text) != text for text in texts) > len(texts):
        raise PipelineError(
            f"{path.name} is not UTF-8. Name its encoding with `--encoding`, such as gbk, "
            "shift_jis or cp1251, which sets `source.encoding`."
        )
    return rows


def _first_rows(path: Location, result: Inspection, images: list[str]) -> list[Row]:
    """Return a table's first rows. Sets `header: false` in the options if it has no header."""
    earlier = result.messages.copy()
    rows = _rows(path, result.options, result.messages, images)
    if not rows[0].untyped or "header" in result.options:
        return rows
    names = list(rows[0].values)
    evidence = row_evidence(names, [[row.values.get(n, "") for n in names] for row in rows[:60]])
    if evidence <= 0:
        return rows
    if evidence <= 2:
        raise PipelineError(
            f"Cannot tell whether {path.name} starts with a header or a row: {', '.join(names)}. "
            "Choose with `--header` or `--no-header`."
        )
    result.options["header"], result.messages = False, earlier
    return _rows(path, result.options, result.messages, images)


def estimate_samples(source: Location, kind: str, ignored: frozenset[Location]) -> int:
    """Estimate the number of samples, or return 0 if that is not possible.

    The estimate is within a factor of a few, which is enough to choose a shard size.
    """
    if kind == "folder":
        names = (name for _, names in listing.walk(source, ignored) for name in names)
        return sum(split_name(name)[1] in EXTENSIONS | VIDEO_EXTENSIONS for name in names)
    if kind != "table":
        return 0
    files = listing.find_files(source, tabular.SUFFIXES, ignored, leave_out=tabular.is_no_table)
    sizes = [path.stat().size for path in files]
    # Of files that must be downloaded, the first has been.
    sample = sizes.index(max(sizes)) if source.is_local else 0
    return tabular.count_rows(files[sample]) * sum(sizes) // max(sizes[sample], 1)


def inspect_source(
    source: Location, kind: str, flags: Flags, ignored: frozenset[Location]
) -> Inspection:
    options = {"header": flags.header, "encoding": flags.encoding}
    result = Inspection({name: value for name, value in options.items() if value is not None})
    try:
        Dialect(**result.options)
    except ValidationError as error:
        raise PipelineError(f"--encoding: {error.errors()[0]['msg']}") from None
    if kind == "table":
        return _table(source, flags, ignored, result)
    if flags.header is not None:
        raise PipelineError(f"--header and --no-header are for tables, and this is a {kind}.")
    if kind == "documents":
        result.has_images, result.messages = False, documents.inventory(source, ignored)
        return result
    if kind == "hdf5":
        found = _hdf5(_first_file(source, hdf5.SUFFIXES, ignored))
        found.options |= result.options
        return found
    if flags.key or flags.image or flags.images:
        raise PipelineError(f"--key, --image and --images are for tables, and this is a {kind}.")
    result.has_texts = "none" not in flags.texts
    result.options |= _videos_in(source, kind, ignored)
    if result.options.keys() & {"media", "videos"}:
        result.has_videos = True
        result.messages.append(
            "video: each video, or each still image as one frame"
            if kind == "folder"
            else f"video: the {', '.join(result.options['videos']['video'])} members"
        )
    if flags.texts and result.has_texts:
        chosen = {"caption": list(flags.texts)}
        result.options |= (
            {"caption_column": flags.texts[0]} if kind == "folder" else {"texts": chosen}
        )
    return result


def _is_a_video(name: str) -> bool:
    """Whether a file name is a video's. A .ts file is more often TypeScript, so it is not."""
    return has_a_video_extension(name) and not name.endswith(".ts")


def _videos_in(source: Location, kind: str, ignored: frozenset[Location]) -> dict[str, Any]:
    """Return the options that read a folder or tars as videos, if many of the files are videos."""
    names: list[str] = []
    if kind == "folder":
        names += islice((n for _, own in listing.walk(source, ignored) for n in own), _FILES_SEEN)
    else:
        with (
            suppress(tarfile.TarError, EOFError, OSError),
            _first_file(source, webdataset.SUFFIXES, ignored).open() as file,
            tarfile.open(fileobj=file) as tar,
        ):
            names.extend(member.name for member in islice(tar, 30))
    videos = [split_name(name)[1] for name in names if _is_a_video(name)]
    if _IMAGES_FOR_A_VIDEO * len(videos) <= sum(split_name(n)[1] in EXTENSIONS for n in names):
        return {}
    return {"media": "video"} if kind == "folder" else {"videos": {"video": sorted(set(videos))}}


def _image_lines(image: ImageColumn | None, field: str) -> list[str]:
    if image is None:
        return ["image: none (--image)"]
    if image.is_in_the_table:
        return [f"{field}: the column {image.column!r} (--image)"]
    if image.is_on_the_web:
        return [f"{field}: downloaded from {image.template} (--image; `none` downloads nothing)"]
    return [f"{field}: {image.root / image.template} (--image)"]


def _ids_repeat(source: Location, ignored: frozenset[Location]) -> bool:
    """Whether two of a source's annotation files give one id to images, as splits may."""
    files, seen = listing.find_files(source, tabular.SUFFIXES, ignored), set[str]()
    for path in files if len(files) > 1 else ():
        request = Request(path.name, [], Dialect(), Limits(), lambda message: None)
        ids = {str(row.values.get("id")) for row in tabular.read_rows(path, request)}
        if ids & seen:
            return True
        seen |= ids
    return False


def _further_images(
    source: Location, first: Location, columns: list[str], held: list[str]
) -> dict[str, str]:
    """Return a template for each image field of a table that has several."""
    start, found = "", held
    if first.name in METADATA and any(map(is_image_column, columns)):
        start = f"{{{TABLE_FOLDER}}}/" * listing.is_pattern(source.name + source.parent.name)
        found = [column for column in columns if column == "file_name" or is_image_column(column)]
    names = (
        re.sub(r"[^\w-]|_?file_names?$", "", column, flags=re.ASCII) or "image" for column in found
    )
    return {name: f"{start}{{{column}}}" for name, column in zip(names, found, strict=True)}


def _first_table(source: Location, ignored: frozenset[Location], result: Inspection) -> Location:
    """Return the first table to inspect.

    If there are tables of several splits, tables of no split are ignored, as in `datasets`.
    """
    found = listing.find_files(source, tabular.SUFFIXES, ignored, leave_out=tabular.is_no_table)
    if not source.is_dir():
        return found[0]
    names = [path.relative_to(source) for path in found]
    splits = layout.splits_of(source, names)
    if len(set(splits.values())) < 2 or not (others := [n for n in names if n not in splits]):
        return found[0]
    result.options["ignore"] = [f"/{glob.escape(name)}" for name in others]
    result.messages.append(f"left out, as they are in no split: {', '.join(others[:20])}")
    return source / next(iter(splits))


def _table(
    source: Location, flags: Flags, ignored: frozenset[Location], result: Inspection
) -> Inspection:
    first = _first_table(source, ignored, result)
    held = [] if flags.image == "none" else published.image_columns(first)
    rows = _first_rows(first, result, held)
    result.vectors = vectors.find_precomputed_vectors(first, [row.values for row in rows])
    in_cells = {options.get("column") for options in result.vectors.values()}
    cells = [{n: v for n, v in row.values.items() if n not in in_cells} for row in rows]
    if any("files" in options for options in result.vectors.values()):
        text = "caption" if "caption" in cells[0] else vectors.CLIP_KEY
        result.options |= {"key": vectors.CLIP_KEY, "texts": {"caption": text}}
        result.has_images, result.messages = False, ["form: clip-retrieval's output"]
        return result
    columns = Columns(first.name, cells)
    held += [] if flags.image == "none" else columns.in_base64()
    folder, images = listing.root_of(source), local(flags.images) if flags.images else None
    form = published.annotations_of([name for row in rows for name in row.values])
    form = form if ".json" in first.name else None
    key = columns.named(flags.key) if flags.key else form.key if form else columns.key()
    if form and key == "id" and not flags.key and _ids_repeat(source, ignored):
        key = None
    others = {} if flags.image else _further_images(source, first, list(rows[0].values), held)
    if first.name in METADATA and others:
        image: ImageColumn | None = ImageColumn(next(iter(others.values())), folder, "")
        result.options["on_duplicate"] = "merge"
    elif form and not flags.image:
        roots = [images, images.parent] if images else published.folders_near(folder)
        image = columns.annotated(form, roots)
    else:
        image = None if flags.image == "none" else columns.image(flags.image, folder, images, held)
    texts = [columns.named(name) for name in flags.texts if name != "none"]
    if not flags.texts:
        taken = [
            key,
            image.column if image else None,
            *held,
            *filter(is_image_column, rows[0].values),
        ]
        is_needed = image is None and not (result.vectors and key)
        texts = list(form.texts) if form else columns.texts(taken, required=is_needed)
    if key and result.vectors and not texts and image is None:
        texts = [key]  # Vectors belong to a field, so the table needs one.
    result.has_images, result.has_texts = image is not None, bool(texts)
    result.downloads = image is not None and image.is_on_the_web
    result.hashes = [name for name in rows[0].values if fold(name) in ("md5", "sha1", "sha256")]
    result.messages += [f"form: {form.name}"] if form else []
    if key:
        result.options["key"] = key
    is_held = image is not None and image.is_in_the_table
    default_key = "the digest of the text"
    if image:
        where = "address" if result.downloads else "path"
        default_key = "the digest of each image" if is_held else f"each image's {where}"
    result.messages.append(f"key: {f'the column {key!r}' if key else default_key} (--key)")
    result.has_videos = image is not None and columns.leads_to_videos(image)
    if image and result.has_videos:
        result.options["videos"] = {"video": image.template}
        result.options |= {"image_root": image.root} if image.root != folder else {}
    elif image:
        named = {field: text for field, text in others.items() if text != image.template}
        name = next((field for field in others if field not in named), "image")
        result.options["images"] = {name if named else "image": image.template, **named}
        result.messages += [f"another image field: {text}" for text in named.values()]
        if image.root != folder:
            result.options["image_root"] = image.root
    result.messages += _image_lines(image, "video" if result.has_videos else "image")
    if texts:
        result.options["texts"] = {"caption": texts if len(texts) > 1 else texts[0]}
    result.messages.append(
        f"caption: {', '.join(f'the column {t!r}' for t in texts) or 'none'} (--text)"
    )
    if rows[0].untyped:
        names = f"{', '.join(rows[0].values)} (--no-header if that is a row)"
        headed = result.options.get("header", True)
        result.messages.append(f"header: {names if headed else 'none (--header)'}")
    keyed_by = key or (image.column if image else next(iter(texts), ""))
    # A long list of addresses has some twice, though its first rows may not.
    may_repeat = not key and not is_held and (image is None or result.downloads)
    if may_repeat or (keyed_by and (key or not is_held) and columns.repeats(keyed_by)):
        result.options["on_duplicate"] = "merge"
        result.messages.append("rows with the same key become one sample (on_duplicate: merge)")
    return result


def _hdf5(path: Location) -> Inspection:
    images, texts = {}, {}
    with hdf5.open_source_file(path) as file:
        group: Any = next((entry for entry in file.values() if isinstance(entry, h5py.Group)), {})
        for name, dataset in group.items():
            if isinstance(dataset, h5py.Dataset):
                label = "".join(c if c.isascii() and c.isalnum() else "_" for c in name)
                if dataset.ndim == 3 or _is_encoded_image(dataset):
                    images[label] = name
                elif h5py.check_string_dtype(dataset.dtype):
                    is_taken = label in ("key", "shard", "status", "reason")
                    texts[label + "_text" * is_taken] = name
    if not images and not texts:
        raise PipelineError(f"{path} has no group with texts or images. It needs one per sample.")
    messages = [f"images: {', '.join(images) or 'none'}", f"texts: {', '.join(texts) or 'none'}"]
    options = {name: found for name, found in (("images", images), ("texts", texts)) if found}
    return Inspection(options, bool(images), bool(texts), messages=messages)


def _is_encoded_image(dataset: h5py.Dataset) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return dataset.ndim < 2 and starts_like_an_image(hdf5.image_bytes(dataset))
    return False
