"""Resolves conflicts between rows: repeated keys, and export paths that two samples claim."""

import posixpath
from array import array
from collections.abc import Iterator
from itertools import accumulate

from embedding_assets.core.errors import PipelineError, SampleError
from embedding_assets.core.sample import Sample
from embedding_assets.exports.per_sample import PerSampleExport
from embedding_assets.pipeline.spec import Spec
from embedding_assets.scan.spool import Spool
from embedding_assets.sources.base import Found
from embedding_assets.store.erasure import erased_mark


class Conflicts:
    """Resolves the rows that may conflict, which `take` must be given in source order.

    The samples that remain are in `spool`.
    """

    def __init__(self, spec: Spec, spool: Spool) -> None:
        self._policy, self._spool = spec.source.on_duplicate, spool
        self._exports = {name: e for name, e in spec.exports.items() if e.claims_paths}
        self.positions = array("q")
        """For each sample in the spool, its row's position in the source."""
        self._slots: dict[str, int] = {}
        """For each key, its place in the spool."""
        self._repeats = 0
        self._claims: dict[str, dict[str, str]] = {name: {} for name in self._exports}
        self._folders: dict[str, set[str]] = {name: set() for name in self._exports}
        """For each export, the folders that the claimed paths lead through."""

    def take(self, position: int, found: Found) -> None:
        if found.sample.key in self._slots:
            found = self._without_a_failed_rival(found)
        if found.sample.key in self._slots and self._policy == "merge":
            self._part_from_another_image(found.sample)
        if (first := self._slots.get(found.sample.key)) is not None:
            self._take_repeat(found, first)
            return
        self._slots[found.sample.key] = len(self.positions)
        self.positions.append(position)
        self._claim_paths(found.sample)
        self._spool.append(found.sample, found.origin)

    def warnings(self) -> Iterator[str]:
        if self._repeats and self._policy == "first":
            yield f"{self._repeats} row(s) repeat an earlier key and were left out."
        for name, export in self._exports.items():
            yield from export.review(self._claims[name])

    def _without_a_failed_rival(self, found: Found) -> Found:
        """If one of two rows with the same key has failed, give that row its origin as a key."""
        first = self._slots[found.sample.key]
        if found.sample.status != "failed":
            rival = Found(self._spool.sample(first), self._spool.origin(first))
            if rival.sample.status != "failed":
                return found
            self._claim_paths(found.sample)
            self._spool.replace(first, found.sample, found.origin)
            found = rival
        found.sample.key = found.origin
        return found

    def _part_from_another_image(self, sample: Sample) -> None:
        """Give the row a key of its own if its image differs. Only rows of the same image merge."""
        first = self._spool.sample(slot := self._slots[sample.key])
        for name, ref in sample.images.items():
            ours, other = ref.digest or ref.path, first.images.get(name)
            theirs = other and (other.digest or other.path)
            if ours and theirs and ours != theirs:
                sample.key = f"{sample.key}/{ours}"
                return
            if ours and not theirs and not erased_mark(first):
                first.images[name] = ref
                self._spool.replace(slot, first, self._spool.origin(slot))

    def _take_repeat(self, found: Found, first: int) -> None:
        if self._policy == "refuse":
            raise PipelineError(
                f"The key {found.sample.key!r} is a duplicate, at {self._spool.origin(first)} "
                f"and at {found.origin}. Choose a `source.key` that is unique, or set "
                "`source.on_duplicate: first` to keep the first, or `merge` to make the texts "
                "candidates of one sample."
            )
        self._repeats += 1
        if self._policy == "merge":
            sample = self._spool.sample(first)
            for field, texts in found.sample.texts.items():
                known = set(sample.texts[field])
                sample.texts[field] += [text for text in texts if text not in known]
            self._claim_paths(sample)
            self._spool.replace(first, sample, self._spool.origin(first))

    def _claim_paths(self, sample: Sample) -> None:
        for name, export in self._exports.items() if sample.status == "kept" else ():
            try:
                if claim := export.claim(sample):
                    self._claim_folders(name, claim)
            except SampleError as error:
                sample.reject("failed", str(error))
                return
            if claim and (other := self._claims[name].setdefault(claim, sample.key)) != sample.key:
                raise PipelineError(
                    f"The samples {other!r} and {sample.key!r} would share the files named "
                    f"{claim!r} in the export {name!r}. Rename or remove one of them, or change "
                    "the export's path."
                )

    def _claim_folders(self, export: str, path: str) -> None:
        """Fail a sample whose file would be another's folder, or the other way round."""
        if not isinstance(self._exports[export], PerSampleExport):
            return
        folders = list(accumulate(path.split("/")[:-1], posixpath.join))
        if path in self._folders[export] or any(f in self._claims[export] for f in folders):
            raise SampleError("bad_path", f"{path!r} would make one name both a file and a folder")
        self._folders[export].update(folders)
