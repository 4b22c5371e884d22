"""Reads WebDataset tars. Members that share a name up to its first dot are one sample."""

import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic import field_validator

from embedding_assets.core.decoding import Encoded
from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import SampleError
from embedding_assets.core.options import Limits, Name, OneOrMore
from embedding_assets.core.sample import ImageRef, Sample
from embedding_assets.images.decode import EXTENSIONS
from embedding_assets.sources import img2dataset, listing
from embedding_assets.sources.base import (
    Found,
    ImageReader,
    Part,
    ScanContext,
    TextColumns,
    as_texts,
    printable,
)
from embedding_assets.sources.file_set import Contents, FileSetSource
from embedding_assets.sources.image_files import is_rarer_extension, may_be_an_image, size_problem
from embedding_assets.sources.names import folded
from embedding_assets.sources.sidecars import Sidecars
from embedding_assets.sources.tar_reader import BROKEN, QuickMember, TarReader
from embedding_assets.store.locations import Location, Locator

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


class WebDatasetSource(FileSetSource, Encoded):
    """Reads WebDataset tars.

    Members that share a path up to the first dot of their name are one sample.
    """

    suffixes = SUFFIXES
    images_are_files = False
    parts_are_shards = True

    images: dict[Name, OneOrMore[str]] | None = None
    """For each image field, the extension of its member, or several to try. By default the field
    `image` takes any image."""
    videos: dict[Name, OneOrMore[str]] = {}
    """For each video field, the extension of its member, such as `mp4`, or several to try."""
    texts: TextColumns | None = None
    """For each text field, members' extensions or keys of the JSON member. By default the field
    `caption` is the `txt` member, or else the JSON's `caption`."""

    @property
    def text_columns(self) -> Mapping[str, tuple[str, ...]]:
        return {"caption": ("txt",)} if self.texts is None else self.texts

    @property
    def image_members(self) -> Mapping[str, tuple[str, ...]]:
        usual = ("jpg", *sorted(EXTENSIONS))
        return {"image": usual} if self.takes_any_image else (self.images or {}) | self.videos

    @property
    def takes_any_image(self) -> bool:
        return self.images is None and not self.videos

    @property
    def video_fields(self) -> tuple[str, ...]:
        return tuple(self.videos)

    @field_validator("videos")
    @classmethod
    def _take_extensions(cls, videos: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        """Reduce a table-style template, such as `{id}.mp4`, to its extension."""
        return {
            f: tuple(e.rpartition("}")[2].lstrip(".") for e in own) for f, own in videos.items()
        }

    @property
    def media_fields(self) -> tuple[str, ...]:
        return tuple(self.image_members)

    def reader(self, locate: Locator) -> ImageReader:
        return TarReader(self.root(locate))

    def companion_file(self, name: str) -> str | None:
        table = f"{name.removesuffix('.tar')}.parquet"
        return table if name.endswith(".tar") and not self.ignores(table) else None

    def parts(self, scan: ScanContext) -> list[Part]:
        def place(name: str, number: int, sample: Sample) -> Found:
            return Found(sample, f"{name} sample {number}", name)

        return self.containers(scan, partial(_read_tar, self), place)

    def with_final_keys(self, found: Iterable[Found], scan: ScanContext) -> Iterator[Found]:
        first_tar: dict[str, str] = {}
        renamed, example = 0, ""
        for sample, origin, name in found:
            if first_tar.setdefault(sample.key, name) != name:
                sample.key = printable(f"{name}/{sample.key}")
                renamed, example = renamed + 1, example or sample.key
            yield Found(sample, origin, name)
        if renamed:
            scan.warn(
                f"{renamed} key(s) are also in an earlier tar, and were given their tar's path "
                f"as a prefix, such as {example}."
            )


@dataclass
class _Group:
    """The members of one sample, by extension."""

    key: str
    archive: int
    """The number of the tar that holds the sample, in a file of several concatenated tars."""
    extensions: set[str] = field(default_factory=set)
    images: dict[str, ImageRef] = field(default_factory=dict)
    small: dict[str, bytes | None] = field(default_factory=dict)
    problem: str = ""

    def kinds(self) -> set[str]:
        return {"image" if name in self.images else name for name in self.extensions}


class _Grouping:
    """Groups a tar's members into samples in one pass. It hashes images and keeps only the
    texts."""

    def __init__(self, source: WebDatasetSource, name: str, limits: Limits) -> None:
        self._source, self._name, self._limits = source, name, limits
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
        self._archive = 1
        self._members: dict[tuple[int, str], tarfile.TarInfo] = {}
        self._links: list[tuple[tarfile.TarInfo, _Group, str]] = []
        self._last_read: tuple[tarfile.TarInfo | None, bytes] = None, b""
        self.unread: list[str] = []

    def read(self, path: Location) -> bool:
        """Read the tar into `groups`, and return whether the tar is complete."""
        current, whole = None, False
        with (
            suppress(*BROKEN),
            path.on_disk() as file,
            tarfile.open(file, tarinfo=QuickMember) as tar,
        ):
            with suppress(*BROKEN):
                for member in self._all_members(tar):
                    current = self._group_of(member)
                    if current and member.isfile():
                        self._take(tar, member, *current)
                    elif current:
                        self._links.append((member, *current))
                    # Passing over a member does not notice that it was cut. Never seek back: a
                    # compressed tar would be unpacked again from its start.
                    if tar.fileobj.tell() < (end := member.offset_data + member.size):
                        tar.fileobj.seek(end - 1)
                        if not tar.fileobj.read(1):
                            raise EOFError
                    self._members[self._archive, posixpath.normpath(member.name)] = member
                    current = None
                whole = True
            self._follow_links(tar)
        if current is not None:
            current[0].problem = f"tar_cut_short: {self._name}"
        self._join_spellings()
        if not whole:
            self._fail_the_cut()
        return whole

    def _all_members(self, tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
        """Yield all members, also past the zeros that end a tar, as `cat` may have appended
        another."""
        zeros = bytes(tarfile.BLOCKSIZE)
        while True:
            yield from iter(tar.next, None)
            tar.fileobj.seek(tar.offset)
            if (block := tar.fileobj.read(len(zeros))) != zeros:
                raise EOFError
            while block == zeros:
                tar.offset += len(zeros)
                block = tar.fileobj.read(len(zeros))
            if not any(block):
                return
            self._archive, self._open = self._archive + 1, {}

    def _group_of(self, member: tarfile.TarInfo) -> tuple[_Group, str] | None:
        path = posixpath.normpath(member.name).removeprefix(".\\")
        *folders, name = path.replace("\\", "/").split("/")
        _, dot, extension = name.partition(".")
        clutter = any(listing.is_clutter(part) for part in (*folders, name) if part != "..")
        is_file = member.isfile() or member.islnk() or member.issym()
        if clutter or not is_file or self._source.ignores(path):
            return None
        if not dot:
            self.unread += [path] if may_be_an_image(name) else []
            return None
        key, extension = path[: -len(extension) - 1], extension.lower()
        group = self._open.get(key)
        if group is None or extension in group.extensions:
            group = self._open[key] = _Group(key, self._archive)
            self.groups.append(group)
        elif group is not self._last:
            self._in_order = False
        self._last = group
        group.extensions.add(extension)
        return group, extension

    def _target(self, link: tarfile.TarInfo, archive: int) -> tarfile.TarInfo | None:
        for _ in range(40):  # Past this many it is a loop, as for the operating system.
            folder = posixpath.dirname(link.name) if link.issym() else ""
            path = posixpath.normpath(posixpath.join(folder, link.linkname))
            found = self._members.get((archive, path))
            if found is None or found.isfile():
                return found
            link = found
        return None

    def _follow_links(self, tar: tarfile.TarFile) -> None:
        """Read the targets of the tar's links. This runs last, because a link may point ahead.
        Targets are read in the tar's order, so that a compressed tar is unpacked only once for
        them."""
        found = []
        for link, group, extension in self._links:
            if target := self._target(link, group.archive):
                found.append((target, group, extension))
            elif self._is_image(extension) or extension in self._small:
                code = "image_missing" if self._is_image(extension) else "text_unreadable"
                group.problem = f"{code}: {link.name} links to {link.linkname}, not in the tar"
        for target, group, extension in sorted(found, key=lambda entry: entry[0].offset):
            try:
                self._take(tar, target, group, extension)
            except BROKEN:
                group.problem = f"tar_cut_short: {self._name}"

    def _join_spellings(self) -> None:
        """Merge each group with no image into the one image group whose key is spelt almost
        alike."""
        if all(group.images for group in self.groups):
            return
        spellings = defaultdict(list)
        for group in self.groups:
            spellings[folded(group.key)].append(group)
        for groups in spellings.values():
            owners = [group for group in groups if group.images]
            extensions = [extension for group in groups for extension in group.extensions]
            if len(owners) == 1 and len(extensions) == len(set(extensions)):
                for other in (group for group in groups if not group.images):
                    owners[0].small |= other.small
                    owners[0].problem = owners[0].problem or other.problem
                    owners[0].extensions |= other.extensions
                    other.extensions = set()
        self.groups = [group for group in self.groups if group.extensions]

    def _is_image(self, extension: str) -> bool:
        any_image = self._source.takes_any_image and extension not in self._small
        return extension in self._images or (any_image and is_rarer_extension(extension))

    def _take(
        self, tar: tarfile.TarFile, member: tarfile.TarInfo, group: _Group, extension: str
    ) -> None:
        def read() -> bytes:
            if self._last_read[0] is not member:  # Many links may share one target.
                self._last_read = member, _content(tar, member)
            return self._last_read[1]

        if self._is_image(extension):
            problem = size_problem(member.size, self._limits)
            digest = "" if problem else digest_bytes(read())
            position = member.offset_data, printable(member.name)
            group.images[extension] = ImageRef(
                self._name, member.size, "", *position, digest, problem
            )
        elif extension in self._small:
            group.small[extension] = read() if member.size <= self.sidecars.largest else None

    def _fail_the_cut(self) -> None:
        """Fail the samples whose other members lay past the cut."""
        fullest: set[str] = max((group.kinds() for group in self.groups), key=len, default=set())
        for group in self.groups[-1:] if self._in_order else self.groups:
            # A lone sample has no other to show what a whole one holds.
            lone = len(self.groups) == 1 and not (group.images and group.small)
            if lone or group.kinds() < fullest:
                group.problem = f"tar_cut_short: {self._name}"


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    if member.issparse():
        return file.read() if (file := tar.extractfile(member)) else b""
    tar.fileobj.seek(member.offset_data)
    if len(data := tar.fileobj.read(member.size)) < member.size:
        raise EOFError
    return data


def _names_an_image(extension: str) -> bool:
    last = extension.rpartition(".")[2]
    return last in EXTENSIONS or last == "jxl" or is_rarer_extension(last)


def _read_tar(source: WebDatasetSource, path: Location, name: str, limits: Limits) -> Contents:
    tar = _Grouping(source, name, limits)
    whole, renamed = tar.read(path), []
    first: dict[str, int] = {}
    for group in tar.groups:
        if first.setdefault(group.key, group.archive) != group.archive:
            group.key = f"{name}#{group.archive}/{group.key}"
            renamed.append(group.key)
        if source.takes_any_image and group.images:
            image = next((e for e in source.image_members["image"] if e in group.images), None)
            image = image or min(group.images)
            group.images["jpg"] = group.images.pop(image)
            others = (e for e in sorted(group.extensions - {image}) if _names_an_image(e))
            tar.unread += [f"{group.key}.{extension}" for extension in others]
    samples = [_sample(source, group, tar.sidecars, limits) for group in tar.groups]
    warnings = [f"{name}: {warning}" for warning in tar.sidecars.warnings()]
    table = source.companion_file(name)
    if table and (file := path.parent / posixpath.basename(table)).exists():
        for row in img2dataset.failed_rows(file, warnings.append):
            if (key := str(row["key"])) not in first:
                texts = {
                    field: as_texts(row.get("caption")) for field in [*source.text_columns][:1]
                }
                samples.append(
                    source.sample(key, texts, {}, row, limits, img2dataset.failure_of(row))
                )
    if tar.unread and source.media_fields:
        warnings.append(
            f"{name}: {len(tar.unread)} member(s) that may be images were passed over, such as "
            f"{tar.unread[0]}. Name their extension under `source.images`, or them under "
            "`source.ignore`."
        )
    if renamed:
        warnings.append(
            f"{name} is several tars joined. {len(renamed)} key(s) are also in an earlier one, "
            f"and were given a prefix, such as {renamed[0]}."
        )
    if not whole:
        warnings.append(
            f"{name} is cut short or is not a tar; {sum(not g.problem for g in tar.groups)} whole "
            "sample(s) were read from it. Download it again to get the rest."
        )
    return samples, warnings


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
