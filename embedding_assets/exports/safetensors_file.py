"""Writes a safetensors file from NumPy arrays.

The library's own writer has no bfloat16 for NumPy, and orders the metadata differently each time.
"""

import json
from collections.abc import Container, Mapping
from typing import Any, BinaryIO

import numpy as np

from embedding_assets.core.dtypes import packed
from embedding_assets.core.sample import Arrays

_TYPES = {
    "u8": "U64", "i8": "I64", "f8": "F64", "f4": "F32", "u4": "U32", "i4": "I32", "V2": "BF16",
    "f2": "F16", "u2": "U16", "i2": "I16", "i1": "I8", "u1": "U8", "b1": "BOOL",
}  # fmt: skip
"""The safetensors name of each NumPy dtype, in the library's order, which keeps arrays aligned."""


def write_safetensors(
    file: BinaryIO,
    arrays: Arrays,
    bfloat16: Container[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write `arrays` to `file` in the safetensors format.

    The float32 arrays named in `bfloat16` are stored as that type, and must already be rounded to
    it.
    """
    arrays = {
        name: packed(array) if name in bfloat16 and array.dtype == np.float32 else array
        for name, array in arrays.items()
    }
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    names = sorted(arrays, key=lambda name: (list(_TYPES).index(arrays[name].dtype.str[1:]), name))
    end = 0
    for name in names:
        array, start, end = arrays[name], end, end + arrays[name].nbytes
        kind = _TYPES[array.dtype.str[1:]]
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(arrays[name].tobytes())
