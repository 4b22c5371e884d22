"""An HDF5 file for each sample, in which other tools may keep datasets of their own."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Annotated, BinaryIO, Literal

import h5py
import numpy as np
from pydantic import Field, PositiveInt

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import PipelineError, SampleError
from embedding_assets.core.options import LocationText, Name
from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.core.sample import Array, Sample
from embedding_assets.core.templates import BlankValueError, names_a_column, template
from embedding_assets.exports.base import (
    Existing,
    Export,
    Output,
    Scope,
    array_references,
)
from embedding_assets.store.files import hdf5_writer
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import KeptSample
from embedding_assets.store.segments import checksum

_UNREADABLE = (OSError, KeyError, ValueError, RuntimeError, TypeError)


class SampleH5(Export):
    summary = "An HDF5 file for each kept sample, with its texts and arrays."
    file_format = "hdf5"

    path: Annotated[LocationText, names_a_column]
    """A template of source columns; `{key}` is the sample's key."""
    arrays: dict[Annotated[str, Field(pattern=r"^[^/]+$")], ArrayRef] = {}
    """Item `i` of a column is written, with a batch axis, as `<entry>_<i>`."""
    dtype: Literal["float32", "float16"] | None = None
    """Unset, as stored."""
    texts_dataset: Name = "text"
    text_slots: PositiveInt = 20

    @property
    def folder(self) -> str:
        fixed = self.path[: self.path.index("{")]
        return fixed.rpartition("/")[0] or ("/" if fixed.startswith("/") else ".")

    @property
    def path_columns(self) -> tuple[str, ...]:
        return tuple(column for column in template(self.path).columns if column != "key")

    def references(self) -> list[Reference]:
        return array_references(self.arrays)

    def claim(self, sample: Sample) -> str:
        """The file's path from the export's folder, which it cannot leave."""
        start = self.path.rfind("/", 0, self.path.index("{")) + 1
        try:
            path = template(self.path[start:]).fill(sample.row | {"key": sample.key})
        except BlankValueError as blank:
            raise SampleError("bad_path", f"the column {blank} is blank") from None
        for part in path.split("/"):
            if part in ("", ".", "..") or "\0" in part or "\\" in part or len(part.encode()) > 255:
                raise SampleError("bad_path", f"{path!r} is not a path inside the export's folder")
        if any("\0" in text for texts in sample.texts.values() for text in texts):
            raise SampleError("bad_text", "HDF5 strings cannot hold the NUL in this text")
        return path

    def outputs(self, scope: Scope) -> Iterator[Output]:
        for kept in scope.reader.kept():
            texts = [text for field in kept.sample.texts for text in kept.captions(field)]
            names = [
                f"{name}_{i}"
                for name, ref in self.arrays.items()
                for i in range(len(kept.numbers(ref)))
            ]
            content = self.content(texts, [kept.checksums(ref) for ref in self.arrays.values()])
            parts = [*names, self.texts_dataset]
            yield Output(
                self.claim(kept.sample), content, partial(self._write, kept, texts), parts=parts
            )

    def _write(
        self, kept: KeptSample, texts: list[str], file: BinaryIO, existing: Existing | None
    ) -> None:
        with _others_datasets(file, existing) as hdf5:
            for name, ref in self.arrays.items():
                for index, number in enumerate(kept.numbers(ref)):
                    array = kept.shard.array(kept.key, ref, number)
                    hdf5[f"{name}_{index}"] = self._cast(array, kept.key)[None]
            slots = texts + [""] * (self.text_slots - len(texts))
            hdf5.create_dataset(self.texts_dataset, data=slots, dtype=h5py.string_dtype())

    def _cast(self, array: Array, key: str) -> Array:
        if self.dtype is None or array.dtype.kind != "f":
            return array
        if np.abs(array).max(initial=0) > np.finfo(self.dtype).max:
            raise PipelineError(
                f"A value of the sample {key!r} overflows float16. Set `dtype: float32` on the "
                "sample_h5 export."
            )
        return array.astype(self.dtype)

    def digest(self, path: Location, parts: Sequence[str]) -> str:
        try:
            with path.on_disk() as file, h5py.File(file, "r") as hdf5:
                return digest_of([(name, _digest_dataset(hdf5[name])) for name in parts])
        except _UNREADABLE as error:
            _raise_if_transient(error)
            return "unreadable"

    def clashes(self, existing: Existing, output: Output) -> bool:
        names = _names(existing.path)
        if names is None:
            return existing.entry is None
        ours = existing.entry.parts if existing.entry else []
        return any(name in names and name not in ours for name in output.parts)

    def leftover(self, existing: Existing) -> Callable[[BinaryIO], None] | None:
        if not _has_others(existing):
            return None

        def write(file: BinaryIO) -> None:
            with _others_datasets(file, existing):
                pass

        return write


def _digest_dataset(dataset: h5py.Dataset) -> object:
    values = np.asarray(dataset[()])
    return (
        [bytes(text) for text in values.ravel()]
        if values.dtype == object
        else checksum({"": values})
    )


def _raise_if_transient(error: Exception) -> None:
    """A file that another tool has open is locked, not damaged."""
    if isinstance(error, OSError) and error.errno:
        raise error


def _names(path: Location) -> set[str] | None:
    """What the file's root holds, with its attributes as `@name`; None if it cannot be read."""
    try:
        with path.on_disk() as file, h5py.File(file, "r") as hdf5:
            return {*hdf5, *(f"@{name}" for name in hdf5.attrs)}
    except _UNREADABLE as error:
        _raise_if_transient(error)
        return None


def _has_others(existing: Existing) -> bool:
    return bool(
        (_names(existing.path) or set()) - set(existing.entry.parts if existing.entry else ())
    )


@contextmanager
def _others_datasets(file: BinaryIO, existing: Existing | None) -> Iterator[h5py.File]:
    """A copy of the existing file without our datasets. The original is never opened to write."""
    if existing is None or not _has_others(existing):
        with hdf5_writer(file) as hdf5:
            yield hdf5
        return
    with existing.path.open() as original:
        shutil.copyfileobj(original, file)
    with hdf5_writer(file, "r+") as hdf5:
        for name in existing.entry.parts if existing.entry else ():
            if name in hdf5:
                del hdf5[name]
        yield hdf5
