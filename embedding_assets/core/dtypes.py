"""The number formats that arrays are stored in.

NumPy has no bfloat16. In memory, such an array is a float32 array whose values were rounded to
bfloat16. On disk it has only the upper half of each number, which loses nothing.
"""

from typing import Literal, TypeAlias

import numpy as np

from embedding_assets.core.sample import Array

Dtype: TypeAlias = Literal["float32", "float16", "bfloat16"]
PACKED_BFLOAT16 = np.dtype("V2")


def item_bytes(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def rounded(array: Array, dtype: str) -> Array:
    """Return the array with the values that `dtype` holds. A tie goes to the even number."""
    if dtype != "bfloat16":
        return array.astype(dtype)
    bits = np.asarray(array, np.float32).view(np.uint32)
    nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)
    return np.where(np.isnan(array), np.float32("nan"), nearest)


def packed(array: Array) -> Array:
    """Return the two bytes of each number of a float32 array that was rounded to bfloat16."""
    return np.asarray(array.view(np.uint32) >> 16, "<u2").view(PACKED_BFLOAT16)


def unpacked(array: Array) -> Array:
    """Convert `packed` bfloat16 values back to float32. Return any other array unchanged."""
    if array.dtype != PACKED_BFLOAT16:
        return array
    return np.asarray(array.view("<u2").astype(np.uint32) << 16).view(np.float32)
