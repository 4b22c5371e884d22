"""WebDataset tars. Members that share a name up to its first dot are one sample."""

import lzma
import posixpath
import tarfile
import tempfile
import threading
import zlib
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from gzip import BadGzipFile
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Any, cast

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import SampleError
from embedding_assets.core.options import Limits, Name, OneOrMore
from embedding_assets.core.sample import ImageRef, Sample
from embedding_assets.images.decode import EXTENSIONS
from embedding_assets.sources import listing
from embedding_assets.sources.base import (
    Found,
    ImageReader,
    Part,
    ScanContext,
    Source,
    TextColumns,
    printable,
    size_problem,
)
from embedding_assets.sources.decoding import Encoded
from embedding_assets.sources.sidecars import Sidecars
from embedding_assets.store.locations import Location, Locator

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_BROKEN = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, BadGzipFile)


class WebDatasetSource(Source, Encoded):
    images_are_files = False

    images: dict[Name, OneOrMore[str]] | None = None
    """Per field, the member's extension, or several to try. Unset, `image`: any image."""
    texts: TextColumns | None = None
    """Per field, members' extensions or keys of the JSON member. Unset, `caption`: the `txt`
    member, or else the JSON's `caption`."""

    @property
    def text_columns(self) -> Mapping[str, tuple[str, ...]]:
        return {"caption": ("txt",)} if self.texts is None else self.texts

    @property
    def image_members(self) -> Mapping[str, tuple[str, ...]]:
        usual = ("jpg", *sorted(EXTENSIONS))
        return {"image": usual} if self.images is None else self.images

    @property
    def image_fields(self) -> tuple[str, ...]:
        return tuple(self.image_members)

    def reader(self, locate: Locator) -> ImageReader:
        return _TarReader(self.root(locate))

    def signature(self, locate: Locator, ignored: Collection[Location]) -> str | None:
        return self._stamps(locate, SUFFIXES, ignored)

    def samples(self, scan: ScanContext) -> Iterator[Found]:
        root = self.root(scan.locate)
        first_tar: dict[str, str] = {}
        renamed, example = 0, ""
        location = scan.locate(self.path)
        for path in listing.find_files(location, SUFFIXES, scan.ignored, scan.warn):
            name = path.relative_to(root)
            part = scan.part(self, path, name, partial(_read_tar, self, path, name, scan.limits))
            for warning in part.warnings:
                scan.warn(warning)
            for number, sample in enumerate(part.samples, start=1):
                if first_tar.setdefault(sample.key, name) != name:
                    sample.key = f"{name}/{sample.key}"
                    renamed, example = renamed + 1, example or sample.key
                yield Found(sample, f"{name} sample {number}", name)
        if renamed:
            scan.warn(
                f"{renamed} key(s) are also in an earlier tar, and were given their tar's path "
                f"as a prefix, such as {example}."
            )


@dataclass
class _Group:
    """The members of one sample, by extension."""

    key: str
    extensions: set[str] = field(default_factory=set)
    images: dict[str, ImageRef] = field(default_factory=dict)
    small: dict[str, bytes | None] = field(default_factory=dict)
    problem: str = ""

    def kinds(self) -> set[str]:
        return {"image" if name in self.images else name for name in self.extensions}


class _Grouping:
    """One pass over a tar, which hashes the images and keeps only the texts."""

    def __init__(self, source: WebDatasetSource, name: str, limits: Limits) -> None:
        self._name, self._limits = name, limits
        self._images = {e.lower() for names in source.image_members.values() for e in names}
        self._small = {
            "json",
            *(e.lower() for names in source.text_columns.values() for e in names),
        }
        self.sidecars = Sidecars(limits, source.encoding)
        self.groups: list[_Group] = []
        self._open: dict[str, _Group] = {}
        self._last: _Group | None = None
        self._in_order = True

    def read(self, path: Location) -> bool:
        """Returns whether the tar is whole."""
        current = None
        try:
            with path.on_disk() as file, tarfile.open(file) as tar:
                for member in tar:
                    current = self._group_of(member)
                    if current is not None:
                        self._take(tar, member, *current)
                    # Passing over a member does not notice that it was cut. Never seek back: a
                    # compressed tar would be unpacked again from its start.
                    if tar.fileobj.tell() < (end := member.offset_data + member.size):
                        tar.fileobj.seek(end - 1)
                        if not tar.fileobj.read(1):
                            raise EOFError
                    current = None
                tar.fileobj.seek(tar.offset)
                if tar.fileobj.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE):
                    return True
        except _BROKEN:
            pass
        self._fail_the_cut(current[0] if current else None)
        return False

    def _group_of(self, member: tarfile.TarInfo) -> tuple[_Group, str] | None:
        path = posixpath.normpath(member.name)
        folder, name = posixpath.split(path)
        stem, dot, extension = name.partition(".")
        clutter = any(listing.is_clutter(part) for part in path.split("/") if part != "..")
        if clutter or not dot or not (member.isfile() or member.islnk()):
            return None
        key, extension = posixpath.join(folder, stem), extension.lower()
        group = self._open.get(key)
        if group is None or extension in group.extensions:
            group = self._open[key] = _Group(key)
            self.groups.append(group)
        elif group is not self._last:
            self._in_order = False
        self._last = group
        group.extensions.add(extension)
        return group, extension

    def _take(
        self, tar: tarfile.TarFile, member: tarfile.TarInfo, group: _Group, extension: str
    ) -> None:
        if member.islnk():  # tar stores a second name for the same file as a link to the first.
            try:
                member = tar.getmember(member.linkname)
            except KeyError:
                return

        def read() -> bytes:
            file = tar.extractfile(member)
            return file.read() if file else b""

        if extension in self._images:
            problem = size_problem(member.size, self._limits)
            digest = "" if problem else digest_bytes(read())
            position = member.offset_data, printable(member.name)
            group.images[extension] = ImageRef(
                self._name, member.size, "", *position, digest, problem
            )
        elif extension in self._small:
            group.small[extension] = read() if member.size <= self.sidecars.largest else None

    def _fail_the_cut(self, current: _Group | None) -> None:
        """Fail the sample that the cut went through, and those whose other members lay past it."""
        fullest: set[str] = max((group.kinds() for group in self.groups), key=len, default=set())
        for group in self.groups[-1:] if self._in_order else self.groups:
            # A lone sample has no other to show what a whole one holds.
            lone = len(self.groups) == 1 and not (group.images and group.small)
            if lone or group.kinds() < fullest:
                group.problem = f"tar_cut_short: {self._name}"
        if current is not None:
            current.problem = f"tar_cut_short: {self._name}"


def _read_tar(source: WebDatasetSource, path: Location, name: str, limits: Limits) -> Part:
    tar = _Grouping(source, name, limits)
    whole = tar.read(path)
    samples = [_sample(source, group, tar.sidecars, limits) for group in tar.groups]
    warnings = [f"{name}: {warning}" for warning in tar.sidecars.warnings()]
    if not whole:
        warnings.append(
            f"{name} is cut short or is not a tar; {sum(not g.problem for g in tar.groups)} whole "
            "sample(s) were read from it. Download it again to get the rest."
        )
    return Part(samples, warnings)


def _sample(source: WebDatasetSource, group: _Group, sidecars: Sidecars, limits: Limits) -> Sample:
    row: dict[str, Any] = {}
    texts, problem = {}, group.problem

    def candidates(name: str) -> list[str]:
        if name.lower() in group.small:
            return [sidecars.text(f"{group.key}.{name}", group.small[name.lower()]).strip()]
        column = "caption" if source.texts is None else name
        return sidecars.captions.candidates(row, column, f"{group.key}.json")

    try:
        if "json" in group.small:
            row = sidecars.row(f"{group.key}.json", group.small["json"])
        for text_field, names in source.text_columns.items():
            texts[text_field] = [text for name in names for text in candidates(name)]
    except SampleError as error:
        problem = problem or str(error)
    members = ", ".join(sorted(group.extensions))
    absent = ImageRef("", problem=f"image_missing: the sample's members are {members}")
    images = {
        image_field: next(
            (group.images[e] for e in map(str.lower, names) if e in group.images), absent
        )
        for image_field, names in source.image_members.items()
    }
    return source.sample(group.key, texts, images, row, limits, problem)


class _TarReader(ImageReader):
    """Reads a member by its offset. A compressed tar is first unpacked to an unnamed file."""

    _MOST_OPEN = 8

    def __init__(self, root: Location) -> None:
        super().__init__(root)
        self._files: OrderedDict[str, IO[bytes]] = OrderedDict()
        self._lock = threading.Lock()

    def _open(self, path: Path) -> IO[bytes]:
        try:
            tarfile.open(path, "r:").close()
        except tarfile.ReadError:
            unpacked = tempfile.TemporaryFile()  # noqa: SIM115
            try:
                with tarfile.open(path) as tar:
                    tar.fileobj.seek(0)
                    # `read` would drop the buffered bytes when it meets a cut.
                    while block := cast(BufferedIOBase, tar.fileobj).read1(1 << 20):
                        unpacked.write(block)
            except _BROKEN:
                pass  # The samples before the cut are whole, and their digests are checked.
            return unpacked
        return path.open("rb")

    def read(self, ref: ImageRef) -> bytes:
        with self._lock:
            if ref.path not in self._files:
                with (self.root / ref.path).on_disk() as path:
                    self._files[ref.path] = self._open(path)
                if len(self._files) > self._MOST_OPEN:
                    self._files.popitem(last=False)[1].close()
            self._files.move_to_end(ref.path)
            file = self._files[ref.path]
            file.seek(ref.offset)
            return file.read(ref.size)

    def close(self) -> None:
        with self._lock:
            while self._files:
                self._files.popitem()[1].close()
