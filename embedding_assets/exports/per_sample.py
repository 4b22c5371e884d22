"""The base class of the exports with one file for each sample, with its path and dtype options."""

from collections.abc import Mapping
from typing import Annotated, Self

import numpy as np
from pydantic import model_validator

from embedding_assets.core.dtypes import Dtype, rounded
from embedding_assets.core.errors import PipelineError, SampleError
from embedding_assets.core.options import LocationText, invalid
from embedding_assets.core.sample import Array, Sample
from embedding_assets.core.templates import BlankValueError, names_a_column, template
from embedding_assets.exports.base import Export, checked_path_length


class PerSampleExport(Export):
    """The base of the exports that write one file for each sample."""

    path: Annotated[LocationText, names_a_column]
    """The path of each file, as a template of source columns. `{key}` is the sample's key."""
    blank: str | None = None
    """What stands in the path for a blank value. By default, such a sample fails."""
    dtype: Dtype | None = None
    """The type of the numbers in the files. By default they are written as they are stored. Only
    safetensors files can hold `bfloat16`."""

    @model_validator(mode="after")
    def _check_dtype(self) -> Self:
        if self.dtype == "bfloat16" and not self.path.endswith(".safetensors"):
            raise invalid("only .safetensors files can hold bfloat16. Use float32.", "dtype")
        return self

    @property
    def folder(self) -> str:
        fixed = self.path[: self.path.index("{")]
        return fixed.rpartition("/")[0] or ("/" if fixed.startswith("/") else ".")

    @property
    def path_columns(self) -> tuple[str, ...]:
        own = self._from_key("")
        return tuple(column for column in template(self.path).columns if column not in own)

    def _from_key(self, key: str) -> Mapping[str, str]:
        """Return the path template's values that come from the key, not from source columns."""
        return {"key": key}

    def claim(self, sample: Sample) -> str:
        """Return the file's path relative to the export's folder. A path outside it fails."""
        start = self.path.rfind("/", 0, self.path.index("{")) + 1
        try:
            values = {**sample.row, **self._from_key(sample.key)}
            path = template(self.path[start:]).fill(values, self.blank)
        except BlankValueError as blank:
            raise SampleError("bad_path", f"the column {blank} is blank") from None
        for part in path.split("/"):
            if part in ("", ".", "..") or "\0" in part or "\\" in part:
                raise SampleError("bad_path", f"{path!r} is not a path inside the export's folder")
        return checked_path_length(path)

    def _cast(self, array: Array, key: str) -> Array:
        if self.dtype is None or array.dtype.kind != "f":
            return array
        if self.dtype == "float16" and np.abs(array).max(initial=0) > np.finfo(np.float16).max:
            raise PipelineError(
                f"A value of the sample {key!r} overflows float16. Set `dtype: float32` on the "
                f"{self.kind} export."
            )
        return rounded(array, self.dtype)
