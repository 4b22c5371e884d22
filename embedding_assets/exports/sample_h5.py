"""The `sample_h5` export: an HDF5 file for each sample, which other tools may also write to.

The export owns only some parts of a file. A part is a dataset, or one slot of the dataset of texts,
with a name such as `text/0`.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Annotated, BinaryIO

import h5py
import numpy as np
from pydantic import Field, PositiveInt

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import SampleError
from embedding_assets.core.options import Name
from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.core.sample import Sample
from embedding_assets.exports.base import (
    Existing,
    Output,
    Scope,
)
from embedding_assets.exports.per_sample import PerSampleExport
from embedding_assets.store.fields import fallbacks
from embedding_assets.store.files import hdf5_writer
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import KeptSample
from embedding_assets.store.segment_reader import UNREADABLE
from embedding_assets.store.segments import checksum


class SampleH5(PerSampleExport):
    """Writes an HDF5 file for each sample.

    Datasets and texts that other tools keep in the file survive.
    """

    summary = "An HDF5 file for each kept sample, with its texts and arrays."
    file_format = "hdf5"

    arrays: dict[Annotated[str, Field(pattern=r"^[^/]+$")], ArrayRef] = {}
    """For each name, an encoder output. Item `i` is written as `<name>_<i>`, with a batch axis."""
    datasets: dict[Annotated[str, Field(pattern=r"^[^/]+$")], ArrayRef] = {}
    """For each name, an encoder output. Its first item is written under exactly that name, with no
    batch axis."""
    texts_dataset: Name = "text"
    """The name of the dataset that holds the sample's texts."""
    text_slots: PositiveInt = 20
    """The number of texts that this dataset has room for."""

    def references(self) -> list[Reference]:
        plain = (Reference(("datasets", name), ref) for name, ref in self.datasets.items())
        return [*super().references(), *plain]

    def claim(self, sample: Sample) -> str:
        path = super().claim(sample)
        if any("\0" in text for texts in sample.texts.values() for text in texts):
            raise SampleError("bad_text", "HDF5 strings cannot hold the NUL in this text")
        return path

    def outputs(self, scope: Scope) -> Iterator[Output]:
        for kept in scope.kept():
            texts = [text for field in _text_fields(kept) for text in kept.captions(field)]
            names = [
                f"{name}_{i}"
                for name, ref in self.arrays.items()
                for i in range(len(kept.numbers(ref)))
            ]
            refs = *self.arrays.values(), *self.datasets.values()
            content = self.content(texts, [kept.checksums(ref) for ref in refs])
            parts = [
                *names,
                *self.datasets,
                *(f"{self.texts_dataset}/{slot}" for slot in range(len(texts))),
            ]
            yield Output(
                self.claim(kept.sample), content, partial(self._write, kept, texts), parts=parts
            )

    def _write(
        self, kept: KeptSample, texts: list[str], file: BinaryIO, existing: Existing | None
    ) -> None:
        with self._others_part(file, existing) as hdf5:
            for name in self.datasets.keys() & {*hdf5}:  # With `existing: replace`.
                del hdf5[name]
            for name, ref in self.arrays.items():
                for index, number in enumerate(kept.numbers(ref)):
                    array = kept.shard.array(kept.key, ref, number)
                    hdf5[f"{name}_{index}"] = self._cast(array, kept.key)[None]
            for name, ref in self.datasets.items():
                hdf5[name] = self._cast(kept.array(ref), kept.key)
            others = slots_of(hdf5.pop(self.texts_dataset, None)) or []
            _write_slots(hdf5, self.texts_dataset, [*texts, *others[len(texts) :]], self.text_slots)

    def digest(self, path: Location, parts: Sequence[str]) -> str:
        try:
            with opened(path) as hdf5:
                return digest_of([(name, digest_part(hdf5, name)) for name in parts])
        except UNREADABLE as error:
            _raise_if_transient(error)
            return "unreadable"

    def _contents(self, existing: Existing) -> set[str] | None:
        """Return the names of the file's parts, with attributes as `@name`; None if unreadable."""
        shared = {self.texts_dataset, *(part.split("/")[0] for part in self._ours(existing))}
        try:
            with opened(existing.path) as hdf5:
                found = {*hdf5, *(f"@{name}" for name in hdf5.attrs)}
                for name in shared & found:
                    if (slots := slots_of(hdf5[name])) is not None:
                        found ^= {name, *(f"{name}/{n}" for n, text in enumerate(slots) if text)}
                return found
        except UNREADABLE as error:
            _raise_if_transient(error)
            return None

    def _ours(self, existing: Existing) -> set[str]:
        return set(existing.entry.parts if existing.entry else ())

    def _others(self, existing: Existing) -> set[str] | None:
        """Return the file's parts that we did not write, or None if the file is unreadable."""
        ours, found = self._ours(existing), self._contents(existing)
        return None if found is None else {p for p in found if not ours & {p, p.split("/")[0]}}

    def clashes(self, existing: Existing, output: Output) -> bool:
        if (others := self._others(existing)) is None:
            return existing.entry is None
        return not others.isdisjoint([*output.parts, self.texts_dataset])

    def leftover(self, existing: Existing) -> Callable[[BinaryIO], None] | None:
        def write(file: BinaryIO) -> None:
            with self._others_part(file, existing):
                pass

        return write if self._others(existing) else None

    @contextmanager
    def _others_part(self, file: BinaryIO, existing: Existing | None) -> Iterator[h5py.File]:
        """Open a copy of the existing file without our parts. The original is only read."""
        if existing is None or not (others := self._others(existing)):
            with hdf5_writer(file) as hdf5:
                yield hdf5
            return
        with existing.path.open() as original:
            shutil.copyfileobj(original, file)
        with hdf5_writer(file, "r+") as hdf5:
            for name in {part.split("/")[0] for part in self._ours(existing)} & {*hdf5}:
                slots = slots_of(hdf5.pop(name)) or []
                theirs = [text if f"{name}/{n}" in others else b"" for n, text in enumerate(slots)]
                if any(theirs):
                    _write_slots(hdf5, name, theirs, 0)
            yield hdf5


def _text_fields(kept: KeptSample) -> list[str]:
    """Return the text fields to write, without those that would repeat a sample's own texts.

    Those texts are written once, from their first fallback, which is the field that is encoded.
    """
    texts, repeats = kept.sample.texts, set[str]()
    for own, others in fallbacks(kept.shard.fields.values()).items():
        repeats.update([own, *others[1:]] if texts[own] else ())
    return [field for field in texts if field not in repeats]


@contextmanager
def opened(path: Location) -> Iterator[h5py.File]:
    with path.on_disk() as file, h5py.File(file, "r", locking="best-effort") as hdf5:
        yield hdf5


def slots_of(dataset: object) -> list[bytes] | None:
    """Return the strings of a one-dimensional string dataset, or None for anything else."""
    if isinstance(dataset, h5py.Dataset) and dataset.ndim == 1:
        return list(dataset[()]) if h5py.check_string_dtype(dataset.dtype) else None
    return None


def _write_slots(hdf5: h5py.File, name: str, texts: Sequence[str | bytes], least: int) -> None:
    slots = [text.encode() if isinstance(text, str) else bytes(text) for text in texts]
    hdf5.create_dataset(name, data=slots + [b""] * (least - len(slots)), dtype=h5py.string_dtype())


def digest_part(hdf5: h5py.File, part: str) -> object:
    name, _, slot = part.partition("/")
    if slot:
        return bytes(hdf5[name][int(slot)])
    values = np.asarray(hdf5[name][()])
    return (
        [bytes(text) for text in values.ravel()]
        if values.dtype == object
        else checksum({"": values})
    )


def _raise_if_transient(error: Exception) -> None:
    """Re-raise a system error. A file that another tool has open is locked, not damaged."""
    if isinstance(error, OSError) and error.errno:
        raise error
