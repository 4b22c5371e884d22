"""Which samples the `exclude` filters take, and what the store remembers for them.

`keys.json` has the content that each listed key has had, so that its copies stay excluded after it
has gone. `erased.json` has the marks that `gc` erased, and for a near copy what it was near.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import DamagedFileError, EmbeddingAssetsError
from embedding_assets.core.sample import ImageRef, Sample
from embedding_assets.filters.exclude import Exclude
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.stages.base import BuildStats
from embedding_assets.stages.exclusion_lists import Listed, read_lists
from embedding_assets.stages.reference_vectors import NearCopy, References, ReferenceVectors
from embedding_assets.store import tables
from embedding_assets.store.columns import ColumnReader, Item
from embedding_assets.store.decisions import Decision
from embedding_assets.store.erasure import Erased, content_marks, is_image, key_mark
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import DatasetReader
from embedding_assets.store.samples import samples_of
from embedding_assets.store.store import earlier_copies

Marks = dict[str, NearCopy | None]


class Match(NamedTuple):
    label: str
    reason: str
    score: float

    def apply(self, sample: Sample, decision: Decision) -> None:
        """Nothing of other filters stays, so that it is the same once the arrays are erased."""
        decision.status, decision.reason = "filtered", self.reason
        decision.captions = Decision.of(sample).captions
        decision.scores = {f"{self.label}/": [self.score]}


@dataclass
class Exclusion:
    """All that one filter takes."""

    entry: Exclude
    keys: frozenset[str]
    names: dict[str, str]
    """By mark, the key or the file that it is the content of."""
    near: dict[str, NearCopy]

    def match(self, sample: Sample) -> Match | None:
        label, marks = self.entry.label, content_marks(sample)
        if sample.key.strip() in self.keys:
            return Match(label, f"{label}: listed in {self.entry.keys}", 1.0)
        for mark in (mark for mark in marks if mark in self.names):
            return Match(label, f"{label}: copy of {self.names[mark]}", 1.0)
        for near in (self.near[mark] for mark in marks if mark in self.near):
            return Match(label, f"{label}: near copy of {self.names[near.reference]}", near.cosine)
        return None

    def add_near(self, references: References, reader: ColumnReader, items: Iterable[Item]) -> None:
        others = (item for item in items if item.digest not in self.names)
        self.near |= references.near(reader, others, self.entry.threshold)


def first_match(exclusions: Iterable[Exclusion], sample: Sample) -> Match | None:
    return next(filter(None, (exclusion.match(sample) for exclusion in exclusions)), None)


class Exclusions:
    """The lists are read once, so that a run sees one state of them."""

    def __init__(
        self, pipeline: Pipeline, dataset: DatasetReader, vectors: ReferenceVectors
    ) -> None:
        self._pipeline, self._dataset, self._store = pipeline, dataset, dataset.store
        self.entries, self.vectors = pipeline.spec.exclusions, vectors
        self.keys_file = self._store.exclusions / "keys.json"
        self.erased_file = self._store.exclusions / "erased.json"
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
        """By key, the marks of its content."""
        return dict(_read(self.keys_file))

    def _erased_marks(self) -> Marks:
        return msgspec.convert(_read(self.erased_file), Marks)

    def known(self) -> list[Exclusion]:
        """From the lists and the store's memory. Of near copies, they have only the erased ones."""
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

    def find(self, stats: BuildStats) -> list[Exclusion]:
        """With the near copies in every shard."""
        self.learn(stats)
        exclusions, remembered = self.known(), self.remembered()
        for exclusion in exclusions:
            entry = exclusion.entry
            if strays := sorted(exclusion.keys - remembered.keys()):
                stats.warn(
                    f"{entry.label}: {len(strays):,} key(s) in {entry.keys} name no sample, such "
                    f"as {strays[0][:200]!r}. Such a sample is excluded if it comes."
                )
            if entry.column is None or (references := self.references(exclusion)) is None:
                continue
            if lacking := set(filter(is_image, exclusion.names)).difference(references.digests):
                stats.warn(
                    f"{entry.label}: {len(lacking):,} excluded image(s) have no vector in "
                    f"{entry.column}, such as {min(exclusion.names[d] for d in lacking)!r}, as "
                    "they have gone or cannot be decoded. New near copies of them are not found. "
                    "Put a sound file of each in the folder that `images` names."
                )
            for name in self._store.shards():
                stats.check()
                with self._dataset.open(name) as shard:
                    reader = shard.column(entry.column.column)
                    done = (item for item in reader.all_items() if item.state == "done")
                    exclusion.add_near(references, reader, done)
        return exclusions

    def learn(self, stats: BuildStats | None) -> None:
        """Remember the listed keys' content and the references' vectors. Without `stats`, no model
        runs."""
        before, refs = self.remembered(), dict[str, ImageRef]()
        remembered = {key: set(marks) for key, marks in before.items()}
        for sample in self._listed_samples(new=self.keys - before.keys()):
            remembered.setdefault(sample.key.strip(), set()).update(content_marks(sample))
            for ref in sample.images.values():
                refs.setdefault(ref.digest, ref)
        now = {key: sorted(marks) for key, marks in sorted(remembered.items())}
        if now != before or not self.keys_file.exists():
            self._store.write_json(self.keys_file, now)
        files = {digest: path for listed in self.lists() for digest, path in listed.images.items()}

        def read(digest: str) -> bytes | None:
            if digest in files:
                if (
                    digest_bytes(data := self._pipeline.locate(files[digest]).read_bytes())
                    != digest
                ):
                    raise EmbeddingAssetsError(f"{files[digest]} changed in mid-run. Run again.")
                return data
            with suppress(EmbeddingAssetsError, KeyError):  # Its row or its bytes have gone.
                return self._dataset.read_image(refs[digest])
            return None

        for exclusion in self.known():
            if column := exclusion.entry.column:
                self.vectors.update(column.column, filter(is_image, exclusion.names), read, stats)

    def _listed_samples(self, new: set[str]) -> Iterator[Sample]:
        """The present ones; and for the `new` keys, what earlier manifests have under them."""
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
    """A damaged record must not read as an empty one, which would lift exclusions."""
    if (value := tables.read_json(path)) is None and path.exists():
        raise DamagedFileError(path)
    return value or {}
