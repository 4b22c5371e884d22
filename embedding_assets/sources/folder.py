"""Reads a folder of images or videos, with captions in sidecar files or in a metadata table."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

from embedding_assets.core.decoding import Encoded
from embedding_assets.core.digests import digest_of, digest_text
from embedding_assets.core.errors import PipelineError, SampleError
from embedding_assets.core.options import Limits, OneOrMore
from embedding_assets.images.decode import EXTENSIONS, starts_like_an_image
from embedding_assets.sources import img2dataset, layout, listing, tabular
from embedding_assets.sources.archives import refuse_archive
from embedding_assets.sources.base import (
    Found,
    ScanContext,
    Source,
    as_texts,
    printable,
)
from embedding_assets.sources.captions import CAPTION_COLUMNS
from embedding_assets.sources.image_files import ImageFiles, is_rarer_extension, may_be_an_image
from embedding_assets.sources.names import Ignoring, Names
from embedding_assets.sources.sidecars import Sidecars
from embedding_assets.sources.tabular.rows import Dialect, Request, fold, typed
from embedding_assets.store.caption_files import WrittenCaptions, content_of
from embedding_assets.store.locations import Location, Locator
from embedding_assets.video.formats import VIDEO_EXTENSIONS

_CAPTION_FILES = ("txt", "caption")
_READ_BY_A_SCAN = {"", "json", "jsonl", "csv", "parquet"}
"""The extensions of the files that a scan reads, besides caption files. A file with no extension is
read to see if it is an image."""
METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_MASK = re.compile(r"(.+)[-_.](mask|masks|masklabel|matte|seg)", re.IGNORECASE)
_WARNINGS = {
    "orphans": "{} caption file(s) have no image, such as {}.",
    "unread": "{} file(s) that may be images were passed over, such as {}. Convert or rename "
    "them, or name them under `source.ignore`.",
    "videos": "{} video(s) were passed over, such as {}. To read them, set `source.media: video`.",
    "masks": "{} file(s) were passed over as the masks of other images, such as {}. To use them "
    "as samples, set `source.masks: keep`.",
}


def split_name(name: str) -> tuple[str, str]:
    """Return a file name's stem, and its extension in lower case."""
    stem, dot, extension = name.rpartition(".")
    return (stem, extension.lower()) if dot else (name, "")


def is_image_column(name: str) -> bool:
    """Return whether the datasets library reads further images from this metadata column, in
    addition to `file_name`."""
    return name == "file_names" or name.endswith(("_file_name", "_file_names"))


class FolderSource(Source, Encoded, Ignoring):
    """Reads a folder of images or videos.

    Each file is a sample with the fields `image` and `caption`.
    """

    media: Literal["image", "video"] = "image"
    """With `video`, the samples have the field `video` in place of `image`. A still image in the
    folder is then a video of one frame."""
    caption_lines: Literal["all", "first", "each"] = "all"
    """Whether `all` of a caption file is one caption, only its `first` line is, or `each` line is a
    caption of its own."""
    caption_column: str | None = None
    """The source column that holds the caption of an image with no caption file. By default it is
    the first of `caption`, `text`, `prompt`, `captions` and `description`."""
    caption_from_folder: bool = False
    """Give an image with no caption the name of its folder, so that one in `10_red car/` gets `red
    car`."""
    caption_extensions: OneOrMore[str] | None = None
    """The only extensions of caption files, such as `[.txt]`. The caption of `1.jpg` is then
    exactly `1.txt`, and no metadata is read."""
    masks: Literal["skip", "keep"] = "skip"
    """Whether a file such as `a-masklabel.png` or `a_mask.png` beside `a.jpg` is skipped, or kept
    as a sample."""

    @property
    def text_columns(self) -> Mapping[str, tuple[str, ...]]:
        return {"caption": ("caption",)}

    @property
    def media_fields(self) -> tuple[str, ...]:
        return (self.media,)

    @property
    def video_fields(self) -> tuple[str, ...]:
        return ("video",) if self.media == "video" else ()

    @property
    def extensions(self) -> frozenset[str]:
        """The extensions of the files that are samples."""
        return EXTENSIONS | VIDEO_EXTENSIONS if self.media == "video" else EXTENSIONS

    @property
    def caption_kinds(self) -> list[str]:
        return [kind.removeprefix(".") for kind in self.caption_extensions or _CAPTION_FILES]

    def has_candidates(self, text_field: str) -> bool:
        return self.caption_lines == "each" or super().has_candidates(text_field)

    def root(self, locate: Locator) -> Location:
        return locate(self.path)

    def signature(
        self, locate: Locator, ignored: Collection[Location], written: WrittenCaptions | None = None
    ) -> str | None:
        """Return a digest of the image names and of the stamps of the files that a scan reads.

        Caption files that an export has `written`, and that are untouched since, are left out.
        """
        if not (root := self.root(locate)).is_dir():
            return None
        stamps, folders = ImageFiles(root, Limits()), []
        by_content = {*_READ_BY_A_SCAN, *(k.rpartition(".")[2].lower() for k in self.caption_kinds)}
        for prefix, names in listing.walk(root, ignored):
            kinds = {prefix + name: split_name(name)[1] for name in names}
            read = {p: stamps.stamp(p) for p, kind in kinds.items() if kind in by_content}
            if written:
                read = {p: stamp for p, stamp in read.items() if not written.is_untouched(p, stamp)}
            images = [prefix + name for name in names if may_be_an_image(name)]
            if images or read:
                folders.append(digest_text(ascii((images, read))))
        return digest_of(folders)

    def samples(self, scan: ScanContext) -> Iterator[Found]:
        root = self.root(scan.locate)
        if root.is_file():
            with root.open() as file:
                refuse_archive(file, root.name)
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


class _SidecarFinder:
    """Matches the images of one folder to their caption and JSON sidecar files."""

    def __init__(
        self,
        source: FolderSource,
        prefix: str,
        parts: dict[str, tuple[str, str]],
        images: list[str],
    ) -> None:
        self._kinds, self._strict = source.caption_kinds, bool(source.caption_extensions)
        self._prefix, self._parts, self._images = prefix, parts, images
        self._exact = {pair: name for name, pair in parts.items()}
        self._respelt: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        bases = Names([*images, *(split_name(name)[0] for name in images)])
        for name, (stem, kind) in parts.items():
            if kind in (*self._kinds, "json") and (base := bases.find(stem)) and base != stem:
                self._respelt[base, kind].append(name)

    def _found(self, pairs: list[tuple[str, str]]) -> list[str]:
        """Return the files for these (stem, extension) pairs, exact names first. A name that has
        two other spellings matches neither of them."""
        exact = [self._exact[pair] for pair in pairs if pair in self._exact]
        return exact + [n[0] for pair in pairs if len(n := self._respelt.get(pair, [])) == 1]

    def _captions(self, image: str) -> list[str]:
        stem = split_name(image)[0]
        if self._strict:
            return [name for kind in self._kinds if (name := f"{stem}.{kind}") in self._parts]
        return self._found([(base, kind) for base in (image, stem) for kind in self._kinds])

    def caption(self, image: str) -> str | None:
        return next((self._prefix + name for name in self._captions(image)), None)

    def json(self, image: str) -> str | None:
        found = [] if self._strict else self._found([(split_name(image)[0], "json")])
        return next((self._prefix + name for name in found), None)

    def orphans(self) -> list[str]:
        used = {name for image in self._images for name in self._captions(image)}
        captions = (name for name, (_, kind) in self._parts.items() if kind in self._kinds)
        return [self._prefix + name for name in captions if name not in used]


class _Walk:
    """One pass over a source folder and its subfolders, which yields their samples."""

    def __init__(self, source: FolderSource, scan: ScanContext, root: Location) -> None:
        self._source, self._scan, self._root = source, scan, root
        self._images = ImageFiles(root, scan.limits, scan.warn)
        self._sidecars = Sidecars(scan.limits, source.encoding)
        self._written = WrittenCaptions(scan.store)
        self._described: dict[str, list[tuple[str, dict[str, Any]]]] = {}
        """Metadata rows, each with its origin, for images that the walk has yet to reach."""
        self._skipped_files: defaultdict[str, list[str]] = defaultdict(list)
        """The files to report under each kind of warning in `_WARNINGS`."""
        self._splits: dict[str, dict[str, Any]] = {}
        self._has_classes = False

    def samples(self) -> Iterator[Found]:
        folders = list(listing.walk(self._root, self._scan.ignored))
        self._read_layout([prefix + name for prefix, names in folders for name in names])
        for prefix, names in folders:
            for name in names:
                wanted = name.lower() in METADATA and not self._source.caption_extensions
                if wanted and not self._source.ignores(prefix + name):
                    before = len(self._described)
                    self._read_metadata(prefix, name)
                    self._respell(list(self._described)[before:])
            yield from self._folder(prefix, names)
            yield from self._not_downloaded(prefix, names)
        for path in [path for path in self._described if not self._source.ignores(path)]:
            yield from self._image(path, None, None)
        for warning in self._sidecars.warnings():
            self._scan.warn(warning)
        for kind, warning in _WARNINGS.items():
            if paths := self._skipped_files[kind]:
                self._scan.warn(warning.format(len(paths), paths[0]))

    def _read_layout(self, paths: list[str]) -> None:
        """Find the splits and the class labels that the images' folders stand for."""
        paths = [path for path in paths if not self._source.ignores(path)]
        images = [path for path in paths if split_name(path)[1] in self._source.extensions]
        splits = layout.splits_of(self._root, images, are_images=True)
        self._splits = layout.split_columns(splits, is_asked_for=self._scan.wants_split)
        has_metadata = any(posixpath.basename(path).lower() in METADATA for path in paths)
        if classes := [] if has_metadata else list(map(printable, layout.class_names(images))):
            self._scan.features["label"] = {"_type": "ClassLabel", "names": classes}
        self._has_classes = bool(classes)

    def _folder(self, prefix: str, names: list[str]) -> Iterator[Found]:
        parts = {name: split_name(name) for name in names}
        ignored = {name for name in names if self._source.ignores(prefix + name)}
        kept = {name: pair for name, pair in parts.items() if name not in ignored}
        stems = {stem for stem, extension in kept.values() if extension in self._source.extensions}
        images = [name for name in kept if self._is_image(prefix, name, stems)]
        owners = [*images, *(name for name in ignored if may_be_an_image(name))]
        if self._written:
            by_stem = {parts[name][0]: prefix + name for name in images}
            kept = {
                name: (stem, kind)
                for name, (stem, kind) in kept.items()
                if kind not in self._source.caption_kinds
                or not self._is_exported(prefix + name, by_stem.get(stem))
            }
        beside = _SidecarFinder(self._source, prefix, kept, owners)
        for name in images:
            is_asked_for = self._source.masks == "keep" or prefix + name in self._described
            if (mask := _MASK.fullmatch(parts[name][0])) and mask[1] in stems and not is_asked_for:
                self._skipped_files["masks"].append(prefix + name)
            else:
                yield from self._image(prefix + name, beside.caption(name), beside.json(name))
        self._skipped_files["orphans"] += beside.orphans()

    def _is_exported(self, path: str, image: str | None) -> bool:
        """Return whether one of our exports wrote this caption file, and nobody has edited it."""
        if self._written.is_untouched(path, self._images.stamp(path)):
            return True
        content = content_of(self._root / path)
        digest = (self._root / image).digest if image else str
        return content is not None and self._written.has(path, content, digest)

    def _not_downloaded(self, prefix: str, names: list[str]) -> Iterator[Found]:
        """Yield a failed sample for each row that img2dataset could not download. img2dataset lists
        the rows of its folder `00000` in `00000.parquet`."""
        source = self._source
        for name in filter(re.compile(r"[0-9]+\.parquet").fullmatch, names):
            folder = prefix + name.removesuffix(".parquet")
            if (self._root / folder).is_dir() and not source.ignores(prefix + name):
                for row in img2dataset.failed_rows(self._root / (prefix + name), self._scan.warn):
                    key, texts = f"{folder}/{row['key']}", {"caption": as_texts(row.get("caption"))}
                    problem = img2dataset.failure_of(row)
                    sample = source.sample(key, texts, {}, row, self._scan.limits, problem)
                    yield Found(sample, f"{prefix}{name} key {row['key']}")

    def _is_image(self, prefix: str, name: str, stems: set[str]) -> bool:
        """Return whether a file is a sample, and note a skipped file that may be an image.

        A file with an odd extension beside an image of the same stem is skipped as a likely backup.
        """
        stem, extension = split_name(name)
        if extension in self._source.extensions or prefix + name in self._described:
            return True
        if not may_be_an_image(name) or extension in self._source.caption_kinds:
            return False
        if stem not in stems and (
            is_rarer_extension(extension) if extension else self._holds_an_image(prefix + name)
        ):
            return True
        self._skipped_files["videos" if extension in VIDEO_EXTENSIONS else "unread"].append(
            prefix + name
        )
        return False

    def _holds_an_image(self, path: str) -> bool:
        if self._images.exact(path).problem:
            return False
        try:
            with (self._root / path).open() as file:
                return starts_like_an_image(file.read(16))
        except PermissionError:
            return False

    def _read_metadata(self, prefix: str, name: str) -> None:
        scan, wanted = self._scan, ["file_name"]
        wanted += [self._source.caption_column] if self._source.caption_column else []
        as_text = {fold(column) for column in (*wanted, *CAPTION_COLUMNS)}
        dialect = Dialect(encoding=self._source.encoding)
        request = Request(prefix + name, wanted, dialect, scan.limits, scan.warn, wanted[1:])
        for line, values, problem, untyped, _ in tabular.read_rows(
            self._root / (prefix + name), request
        ):
            origin = f"{prefix}{name} line {line}"
            file_name = "".join(as_texts(values.get("file_name"))).strip().replace("\\", "/")
            for column in filter(is_image_column, values):
                scan.warn(
                    f"{prefix}{name} has the column {column!r}. If that names further images of "
                    "each sample, run `init` on the folder, which then reads it as a table."
                )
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

    def _respell(self, paths: list[str]) -> None:
        """Re-key metadata rows by their file's actual spelling, unless another row claims that
        file."""
        found = {path: self._images.find(path) for path in paths}
        claims = Counter(found.values())
        for path, file in found.items():
            if file and claims[file] == 1 and file not in self._described:
                self._described[file] = self._described.pop(path)

    def _image(self, path: str, caption_file: str | None, json_file: str | None) -> Iterator[Found]:
        limits = self._scan.limits
        image = self._images.exact(path)
        for origin, row in self._described.pop(path, None) or [(path, {})]:
            captions, problem = [], ""
            try:
                if json_file is not None:
                    row = self._sidecars.row(json_file, self._read(json_file)) | row
                captions = self._captions(path, caption_file, row)
            except SampleError as error:
                problem = str(error)
            texts, images = {"caption": captions}, {str(self._source.media): image}
            label = {"label": path.split("/")[-2]} if self._has_classes and "/" in path else {}
            row = row | {**self._splits.get(path, {}), **label, **row}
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
        """Return a sidecar file's bytes, or None if the file is over the size limit."""
        try:
            data = (self._root / path).read_bytes(last=self._sidecars.largest + 1)
            return None if len(data) > self._sidecars.largest else data
        except OSError as error:
            if (
                not isinstance(error, FileNotFoundError)
                and error.errno not in listing.PERMANENT_ERRNOS
            ):
                raise
            raise SampleError("text_unreadable", f"{path}: {error.strerror}") from None
