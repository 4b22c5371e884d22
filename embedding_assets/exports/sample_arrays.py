"""The `sample_arrays` export: an .npz or .safetensors file of named arrays for each sample."""

import posixpath
from collections.abc import Iterator, Mapping
from functools import partial
from typing import BinaryIO, Self

import numpy as np
from pydantic import model_validator

from embedding_assets.core.options import invalid
from embedding_assets.core.references import ArrayRef
from embedding_assets.exports.base import Existing, Output, Scope
from embedding_assets.exports.npz import save_npz
from embedding_assets.exports.per_sample import PerSampleExport
from embedding_assets.exports.safetensors_file import write_safetensors
from embedding_assets.store.reader import KeptSample


class SampleArrays(PerSampleExport):
    """Writes an .npz or a .safetensors file for each sample, as the extension of `path` says.

    In `path`, `{stem}` is the key without its extension.
    """

    summary = "An .npz or .safetensors file for each kept sample, with its arrays."
    file_format = "numpy"

    arrays: dict[str, ArrayRef]
    """For each name in the file, the encoder output to write, with no batch axis. A text gives the
    array of the first caption that the filters kept."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.path.endswith((".npz", ".safetensors")):
            raise invalid("must end in .npz or .safetensors, which decides the format.", "path")
        if not self.arrays:
            raise invalid("name at least one, as in `{latents: vae/image}`.", "arrays")
        for name in self.arrays:
            if not name or not name.isprintable() or "\\" in name or name == "__metadata__":
                raise invalid(f"{name!r} cannot name an array. Choose another.", "arrays", name)
        return self

    @property
    def identity(self) -> tuple[object, ...]:
        """Includes the name's ending, so `{key}_te.npz` and `{key}_vae.npz` can share a folder."""
        ending = self.path.rpartition("}")[2].rpartition(".")[0]
        return self.kind, self.folder, *[ending] * bool(ending)

    def _from_key(self, key: str) -> Mapping[str, str]:
        return {"key": key, "stem": posixpath.splitext(key)[0]}

    def outputs(self, scope: Scope) -> Iterator[Output]:
        for kept in scope.kept():
            checksums = [(name, kept.checksums(ref)[0]) for name, ref in self.arrays.items()]
            yield Output(
                self.claim(kept.sample), self.content(checksums), partial(self._write, kept)
            )

    def _write(self, kept: KeptSample, file: BinaryIO, _: Existing | None) -> None:
        arrays = {
            name: np.asarray(self._cast(kept.array(ref), kept.key), order="C")
            for name, ref in self.arrays.items()
        }
        if self.path.endswith(".npz"):
            save_npz(file, arrays)
        else:
            stored = (name for name, ref in self.arrays.items() if kept.info(ref).get("bfloat16"))
            bfloat16 = arrays if self.dtype == "bfloat16" else () if self.dtype else set(stored)
            write_safetensors(file, arrays, bfloat16)
