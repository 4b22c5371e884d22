"""Writes tars and .npy files with the same bytes as `tarfile` and `numpy.save`, but faster.

Both libraries format a header from scratch for every member, which costs more than copying it.
"""

import io
import tarfile
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np

from embedding_assets.core.sample import Array

_BLANK = tarfile.TarInfo("").tobuf()
_OWNER, _TIME, _REST = _BLANK[100:124], _BLANK[136:148], _BLANK[156:]
_FIXED_SUM = sum(_OWNER + _TIME + b" " * 8 + _REST)


def _header(name: str, size: int) -> bytes:
    if len(name) > tarfile.LENGTH_NAME or not name.isascii() or size >= 8**11:
        member = tarfile.TarInfo(name)
        member.size = size
        return member.tobuf()
    spelt, octal = name.encode(), b"%011o\0" % size
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(spelt) + sum(octal))
    return b"".join((spelt.ljust(100, b"\0"), _OWNER, octal, _TIME, checksum, _REST))


def write_tar(file: BinaryIO, members: Iterable[tuple[str, bytes]]) -> None:
    """Write a tar of (name, bytes) members. Each is a regular file with no owner or timestamp."""
    written = 2 * tarfile.BLOCKSIZE
    for name, data in members:
        padding = bytes(-len(data) % tarfile.BLOCKSIZE)
        written += file.write(_header(name, len(data))) + file.write(data) + file.write(padding)
    file.write(bytes(2 * tarfile.BLOCKSIZE + -written % tarfile.RECORDSIZE))


@lru_cache(1024)
def _npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    buffer, example = io.BytesIO(), np.zeros(shape, dtype)
    np.save(buffer, example, allow_pickle=False)
    return buffer.getvalue()[: buffer.tell() - example.nbytes]


def npy_bytes(array: Array) -> bytes:
    return _npy_header(array.dtype, array.shape) + array.tobytes()
