"""Finds what the `exclude` filters exclude, from their lists and from what the store remembers.

Content is identified by marks, which `store/erasure.py` defines. `keys.json` has the content that
each listed key has had, so that its copies stay excluded after the key has gone. `erased.json` has
the marks that `gc` erased, and for a near copy the image that it was near. `near.json` is a cache
of each shard's near copies.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import DamagedFileError, EmbeddingAssetsError
from embedding_assets.core.sample import ImageRef, Sample
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.stages.base import BuildStats
from embedding_assets.stages.exclusion_lists import Listed, read_listed_image, read_lists
from embedding_assets.stages.exclusion_match import Exclusion, exclusion_warnings
from embedding_assets.stages.reference_vectors import NearCopy, References, ReferenceVectors
from embedding_assets.store import tables
from embedding_assets.store.erasure import Erased, content_marks, is_image, key_mark
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import DatasetReader
from embedding_assets.store.samples import samples_of
from embedding_assets.store.store import earlier_copies

Marks = dict[str, NearCopy | None]
_Searches = dict[str, dict[str, NearCopy]]


class Exclusions:
    """Works out the `Exclusion` of each `exclude` filter, and keeps their records in the store.

    The lists are read once, so that a run sees one state of them.
    """

    def __init__(
        self, pipeline: Pipeline, dataset: DatasetReader, vectors: ReferenceVectors
    ) -> None:
        self._pipeline, self._dataset, self._store = pipeline, dataset, dataset.store
        self.entries, self.vectors = pipeline.spec.exclusions, vectors
        self.keys_file = self._store.exclusions / "keys.json"
        self.erased_file = self._store.exclusions / "erased.json"
        self.near_file = self._store.exclusions / "near.json"
        self.erased = Erased(self.still_erased)
        self._lists: list[Listed] | None = None

    def lists(self) -> list[Listed]:
        if self._lists is None:
            self._lists = [read_lists(entry, self._pipeline, self._store) for entry in self.entries]
        return self._lists

    @property
    def keys(self) -> set[str]:
        return {key for listed in self.lists() for key in listed.keys}

    def remembered(self) -> dict[str, list[str]]:
        """Return the marks of the content that each listed key has had."""
        return dict(_read(self.keys_file))

    def memory_digest(self) -> str:
        """Return a digest of the listed keys' remembered marks, on which decisions also depend."""
        remembered = self.remembered() if self.entries else {}
        known = {key: remembered[key] for key in self.keys & remembered.keys()}
        return digest_of(known) if known else ""

    def _erased_marks(self) -> Marks:
        return msgspec.convert(_read(self.erased_file), Marks)

    def known(self) -> list[Exclusion]:
        """Return each filter's exclusion from its lists and the store's records, with no search.

        The only near copies included are those that `gc` has erased.
        """
        if not self.entries:
            return []
        remembered, erased, exclusions = self.remembered(), self._erased_marks(), []
        for entry, listed in zip(self.entries, self.lists(), strict=True):
            keys = sorted(listed.keys & remembered.keys(), reverse=True)
            by_key = {mark: key for key in keys for mark in remembered[key]}
            exclusion = Exclusion(entry, listed.keys, listed.images | by_key, {})
            if entry.column is not None:
                fingerprint = self.vectors.column(entry.column.column).fingerprint
                for mark, near in erased.items():
                    if near and near.reference in exclusion.names and near.cosine > entry.threshold:
                        # Another model can judge a file anew, but a key's image may be gone.
                        is_settled = near.fingerprint == fingerprint or near.reference in by_key
                        exclusion.near |= {mark: near} if is_settled else {}
            exclusions.append(exclusion)
        return exclusions

    def marks_of(self, exclusions: Iterable[Exclusion]) -> Marks:
        marks: Marks = {}
        remembered = self.remembered()
        for exclusion in exclusions:
            keys = map(key_mark, exclusion.keys & remembered.keys())
            marks = exclusion.near | marks | dict.fromkeys([*keys, *exclusion.names])
        return marks

    def still_erased(self) -> set[str]:
        erased = self._erased_marks() if self.entries else {}
        return erased.keys() & self.marks_of(self.known()).keys() if erased else set()

    def references(self, exclusion: Exclusion) -> References | None:
        column = exclusion.entry.column
        return column and self.vectors.load(column.column, exclusion.names)

    def to_encode(self) -> dict[str, int]:
        """Return, for each filter, how many images of its folder have no vector yet."""
        return {
            entry.label: self.vectors.count_lacking(entry.column.column, listed.images)
            for entry, listed in zip(self.entries, self.lists(), strict=True)
            if entry.column and entry.images
        }

    def find(self, stats: BuildStats) -> list[Exclusion]:
        """Return each filter's exclusion, with the near copies in every shard.

        A shard is searched again only if its vectors or the exclusion have changed.
        """
        self.remember_references(stats)
        before = msgspec.convert(tables.read_json(self.near_file) or {}, _Searches)
        exclusions, now = self.known(), _Searches()
        for exclusion in exclusions:
            references, entry = self.references(exclusion), exclusion.entry
            for warning in exclusion_warnings(exclusion, self.remembered(), references):
                stats.warn(f"{entry.label}: {warning}")
            if entry.column is None or references is None:
                continue
            question = digest_of(sorted(exclusion.names), references.digests, entry.threshold)
            for name in self._store.shards():
                stats.check()
                with self._dataset.open(name) as shard:
                    header = (reader := shard.column(entry.column.column)).header
                    search = digest_of(question, header.version, header.facts.erased)
                    if search not in before:
                        done = (item for item in reader.all_items() if item.state == "done")
                        before[search] = exclusion.near_among(references, reader, done)
                exclusion.near |= now.setdefault(search, before[search])
        self._store.write_json(self.near_file, now)
        return exclusions

    def remember_references(self, stats: BuildStats | None) -> None:
        """Store the marks of the listed keys, and the vectors of the excluded images.

        Without `stats`, no model runs.
        """
        before, refs = self.remembered(), dict[str, ImageRef]()
        remembered = {key: set(marks) for key, marks in before.items()}
        for sample in self._listed_samples(new=self.keys - before.keys()):
            remembered.setdefault(sample.key.strip(), set()).update(content_marks(sample))
            for ref in sample.images.values():
                refs.setdefault(ref.digest, ref)
        now = {key: sorted(marks) for key, marks in sorted(remembered.items())}
        if now != before:
            self._store.write_json(self.keys_file, now)
        files = {digest: path for listed in self.lists() for digest, path in listed.images.items()}

        def read(digest: str) -> bytes | None:
            if digest in files:
                return read_listed_image(self._pipeline, files[digest], digest)
            with suppress(EmbeddingAssetsError, KeyError):  # Its row or its bytes have gone.
                return self._dataset.read_image(refs[digest])
            return None

        for exclusion in self.known():
            if column := exclusion.entry.column:
                self.vectors.update(column.column, filter(is_image, exclusion.names), read, stats)

    def _listed_samples(self, new: set[str]) -> Iterator[Sample]:
        """Yield the samples that have a listed key. For `new` keys, search earlier manifests
        too."""
        manifests = list(map(self._store.manifest, self._store.shards()))
        yield from _samples_in(manifests, self.keys)
        for folder in map(earlier_copies, manifests if new else ()):
            yield from _samples_in([folder / name for name in sorted(folder.names())], new)


def _samples_in(manifests: list[Location], keys: set[str]) -> Iterator[Sample]:
    wanted = pa.array(list(keys), pa.string())
    for path in manifests if keys else ():
        if path.name.endswith(".parquet") and path.exists():
            table = tables.read_table(path, tables.NoFacts)[0]
            listed = pc.is_in(pc.utf8_trim_whitespace(table["key"]), wanted)
            yield from samples_of(table.filter(listed))


def _read(path: Location) -> Any:
    """Read a JSON record. A damaged one raises, as reading it as empty would lift exclusions."""
    if (value := tables.read_json(path)) is None and path.exists():
        raise DamagedFileError(path)
    return value or {}
