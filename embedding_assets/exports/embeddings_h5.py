"""The `embeddings_h5` export: one HDF5 file, with groups "0" to "N-1" in source order."""

import posixpath
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO, Literal, Self

import numpy as np
from pydantic import model_validator

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import LocationText, Name, invalid
from embedding_assets.core.references import ArrayRef
from embedding_assets.core.sample import Arrays
from embedding_assets.exports.base import (
    Existing,
    Output,
    Scope,
)
from embedding_assets.exports.ordering import OrderedExport
from embedding_assets.store.files import hdf5_writer
from embedding_assets.store.reader import KeptSample


class EmbeddingsH5(OrderedExport):
    """Writes one HDF5 file, with the groups `0` to `N-1` for the kept samples in source order."""

    summary = "One HDF5 file with a numbered group for each kept sample, in source order."
    file_format = "hdf5"

    path: LocationText
    """The file to write."""
    arrays: dict[Name, ArrayRef] = {}
    """For each dataset of a group, the encoder output to write into it."""
    columns: dict[Name, Literal["int64", "int32", "float32", "float64"]] = {}
    """Source columns to write as datasets, such as labels, each with its NumPy dtype."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.columns.keys() & self.arrays.keys():
            raise invalid("`arrays` has this name too. Rename that entry.", "columns", name)
        self.refuse_numbered([*self.arrays, *self.columns], r"_[0-9]+$")
        return self

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.path) or "."

    @property
    def identity(self) -> tuple[object, ...]:
        return self.kind, self.path

    @property
    def spans_shards(self) -> bool:
        return True

    def outputs(self, scope: Scope) -> Iterator[Output]:
        digests = {kept.key: self._digest(kept) for kept in scope.all_kept()}
        keys = self.in_order(key for key in scope.dataset.order() if key in digests)
        write = partial(self._write, scope, {key: number for number, key in enumerate(keys)})
        content = self.content([digests[key] for key in keys])
        yield Output(posixpath.basename(self.path), content, write, len(keys))

    def _digest(self, kept: KeptSample) -> str:
        arrays = [self.checksum(kept, ref) for ref in self.arrays.values()]
        values = [array.tolist() for array in self._row_arrays(kept).values()]
        return digest_of(kept.key, arrays, values)

    def _row_arrays(self, kept: KeptSample) -> Arrays:
        row, arrays = kept.sample.row, {}
        for name, dtype in self.columns.items():
            try:
                exact = np.array(row[name], np.float64)
                arrays[name] = np.array(row[name], dtype)
                if np.isnan(exact).any() or (dtype.startswith("int") and (exact % 1).any()):
                    raise ValueError
            except (KeyError, TypeError, ValueError, OverflowError):
                raise PipelineError(
                    f"The sample {kept.key!r} has {row.get(name)!r} in the column {name!r}, which "
                    f"is not {dtype}. Map the column with `source.values`, or filter blank rows "
                    "with `source.require`."
                ) from None
        return arrays

    def _write(
        self, scope: Scope, numbers: dict[str, int], file: BinaryIO, _: Existing | None
    ) -> None:
        # Readers count the root's entries, so keys and provenance go in attributes.
        with hdf5_writer(file) as hdf5:
            for kept in scope.all_kept():
                hdf5.check()
                group = hdf5.create_group(str(numbers[kept.key]))
                group.attrs["key"] = kept.key
                for name, array in self._row_arrays(kept).items():
                    group[name] = array
                for name, ref in self.arrays.items():
                    if self.has_each_caption(kept, ref):
                        group.update({f"{name}_{n}": a for n, a in enumerate(kept.each_array(ref))})
                    else:
                        group[name] = kept.array(ref)
                    if name not in hdf5.attrs:
                        hdf5.attrs[name] = f"{ref.column} from {kept.info(ref)['commit']}"
