"""Reads, writes and tags a store's version records, and tells which pipeline file made each."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError, unknown
from embedding_assets.core.options import Options
from embedding_assets.pipeline.loading import store_named_in
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.pipeline.spec import Spec
from embedding_assets.store import tables
from embedding_assets.store.locations import Location
from embedding_assets.store.samples import SourceFacts
from embedding_assets.store.store import Store

_RECORD = re.compile(r"([0-9]{5,})\.json")


class Version(msgspec.Struct, kw_only=True):
    """The record of one completed run: its pipeline file, its counts and the ids of its tables."""

    number: int
    time: str
    file: str
    """The pipeline file, as `Pipeline.place` gives it."""
    text: str
    digest: str
    """The digest of the pipeline file."""
    state: str
    """A digest of the options and every data version. A run that does not change it records
    nothing."""
    options: dict[str, Any]
    """The options that shape results, under paths such as `filters.duplicates.threshold`."""
    models: dict[str, dict[str, str]]
    """Per encoder, its `model` and `commit`."""
    fields: list[tuple[str, str, str | None]]
    """Each field's name, its modality, and the stored column that backs it, if any."""
    columns: list[str]
    fingerprints: dict[str, str]
    """The fingerprint of each stored column, keyed by the column's folder in the store."""
    dataset_filters: list[str]
    order: str
    shards: int
    pages: list[str]
    """The names of the pages, each with the table ids of some shards. Versions share equal
    pages."""
    packings: dict[str, str]
    """Per repacked export, the page that lists a page of keys for each tar."""
    counts: dict[str, int]
    changes: dict[str, int] | None = None
    """Counts of kept samples added, removed and changed. None if the version before was
    unreadable."""
    source: SourceFacts = msgspec.field(default_factory=SourceFacts)
    optional: list[str] = []
    """The fields that a kept sample may lack."""
    clips: dict[str, str] = {}
    """For each field of clips, the field that it is cut from."""
    tags: list[str] = []
    erased: dict[str, str] = {}
    """The kept samples that were excluded later and that `gc` has erased, each with the reason."""

    def erasure_warning(self) -> str:
        """Return a warning if `gc` has erased some of the version's kept samples, or else ""."""
        return bool(self.erased) * (
            f"Version {self.number} lacks {len(self.erased):,} of its {self.counts['kept']:,} kept "
            f"samples, such as {min(self.erased, default='')!r}. They were excluded later, and "
            "`gc` has erased them."
        )


def options_of(spec: Spec) -> dict[str, Any]:
    """Return the pipeline's options as `Version.options` holds them, but without the commits."""
    parts: dict[str, Options] = {"source": spec.source, "limits": spec.limits}
    parts |= {f"{spec.section_of(name)}.{name}": model for name, model in spec.models.items()}
    parts |= {f"chunks.{name}": chunks for name, chunks in spec.chunks.items()}
    parts |= {f"clips.{name}": clips for name, clips in spec.clips.items()}
    parts |= {f"filters.{entry.label}": entry for entry in spec.filters}
    parts |= {f"exports.{name}": export for name, export in spec.exports.items()}
    sections = {"download": spec.download, "splits": spec.splits, "overrides": spec.overrides}
    parts |= {name: section for name, section in sections.items() if section}
    options = {f"{path}.{k}": v for path, part in parts.items() for k, v in part.settings().items()}
    return dict(msgspec.json.decode(msgspec.json.encode(options)))


class History:
    """The versions in a store, as one pipeline file sees them.

    Another pipeline file may have the same name and store, and so versions of its own.
    """

    def __init__(self, pipeline: Pipeline, store: Store | None = None) -> None:
        self.pipeline, self.store = pipeline, store or pipeline.store()
        self.store.check()
        self._files: dict[str, Path | None] = {}

    def path(self, number: int) -> Location:
        return self.store.versions / f"{number:05d}.json"

    def numbers(self) -> list[int]:
        """Return the numbers of the stored versions, newest first."""
        found = filter(None, map(_RECORD.fullmatch, self.store.versions.names()))
        return sorted((int(match[1]) for match in found), reverse=True)

    def read(self, number: int) -> Version | None:
        """Return a version, or None if its record is missing or damaged."""
        return msgspec.convert(tables.read_json(self.path(number)), Version | None)

    def write(self, version: Version) -> None:
        self.store.write_json(self.path(version.number), version)

    def __iter__(self) -> Iterator[Version]:
        """Iterate over all versions, newest first, whichever pipeline file made them."""
        return filter(None, map(self.read, self.numbers()))

    def other_file(self, place: str) -> Path | None:
        """Return the pipeline file that a version recorded as `place`, or None if it is ours.

        Our file counts as ours even if it has been moved or renamed since.
        """
        if place not in self._files:
            self._files[place] = self._other_file(place)
        return self._files[place]

    def _other_file(self, place: str) -> Path | None:
        root, ours = self.store.root, self.pipeline.file
        file = Path(os.path.normpath(os.path.join(root, place)) if root.is_local else place)
        for candidate in (file, ours.with_name(file.name)):
            if os.path.isfile(candidate) and candidate.samefile(ours):
                return None
            if self.is_used_by(candidate):
                return candidate
        # It has gone. It is ours under an earlier name, unless ours had run before it.
        names = [Path(version.file).name for version in self]
        earlier = names[names.index(file.name) :] if file.name in names else names
        return file if ours.name != file.name and ours.name in earlier else None

    def is_used_by(self, file: Path) -> bool:
        """Whether `file` exists, and does not name a different store."""
        if not os.path.isfile(file):
            return False
        theirs, root = store_named_in(file), self.store.root
        if theirs is not None and theirs.is_local and root.is_local:
            return os.path.realpath(theirs) == os.path.realpath(root)
        return theirs in (None, root)

    def own(self) -> Iterator[Version]:
        """Iterate over the versions that our pipeline file made, newest first."""
        return (version for version in self if not self.other_file(version.file))

    def before(self, version: Version) -> Version | None:
        """Return the previous version that the same pipeline file made, if any."""
        older = filter(None, (self.read(n) for n in self.numbers() if n < version.number))
        owner = self.other_file(version.file)
        return next((other for other in older if self.other_file(other.file) == owner), None)

    def find(self, name: int | str | None = None) -> Version:
        """Return the version with a number or a tag. With no name, return this file's latest."""
        text = str(name)
        if name is None:
            found = next(self.own(), None)
        elif text.isdecimal():
            found = self.read(int(text))
        else:
            found = next((version for version in self if text in version.tags), None)
        if found is not None:
            return found
        if name is None or not self.numbers():
            raise EmbeddingAssetsError(
                f"{self.pipeline.file} has no version in {self.store.root}. Run the pipeline: a "
                "run that completes records one. If you moved the store, correct `store:`."
            )
        valid = [name for version in self for name in (*version.tags, str(version.number))]
        ended = text.isdecimal() and 0 < int(text) < self.numbers()[0]
        hint = " `gc` ends the versions that have no tag." if ended else ""
        raise PipelineError(unknown("version", text, valid[:20]) + hint)

    def tag(self, tag: str, name: str | None) -> Version:
        if not re.fullmatch(r"\w[\w.-]*", tag) or tag.isdecimal():
            raise PipelineError(
                f"{tag!r} cannot be a tag. Use letters, digits, `_`, `.` and `-`, and not digits "
                "alone, which name a version by its number."
            )
        self.find(name)  # Before a store is made.
        self.store.open()
        with self.store.lock("versions"):
            version = self.find(name)
            if (holder := next((other for other in self if tag in other.tags), None)) is None:
                version.tags.append(tag)
                self.write(version)
            elif holder.number != version.number:
                raise PipelineError(
                    f"Version {holder.number} has the tag {tag!r}. Choose another name, or remove "
                    "that tag first with `tag --delete`."
                )
        return version

    def untag(self, tag: str) -> Version:
        if tag not in (tags := [name for version in self for name in version.tags]):
            raise PipelineError(unknown("tag", tag, tags))
        self.store.open()
        with self.store.lock("versions"):
            (version := self.find(tag)).tags.remove(tag)
            self.write(version)
        return version
