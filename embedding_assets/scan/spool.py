"""Keeps samples in a temporary file, so that a scan's memory does not grow with its rows' size."""

import os
import tempfile
from array import array
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from embedding_assets.core.sample import Array, Sample

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[Sample, str]).decode


def sample_digests(samples: Iterable[Sample]) -> Array:
    """Return a hash of all that each sample holds, its stamps and locations included."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(_encode, samples)), np.uint64)


class Spool:
    """A list of samples and their origins, held in a temporary file. A slot is an index into it."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._starts, self._sizes = array("q"), array("q")

    def clear(self) -> None:
        del self._starts[:], self._sizes[:]

    def append(self, sample: Sample, origin: str) -> None:
        self._starts.append(self._file.tell())
        self._sizes.append(self._file.write(_encode((sample, origin))))

    def replace(self, slot: int, sample: Sample, origin: str) -> None:
        self.append(sample, origin)
        self._starts[slot], self._sizes[slot] = self._starts.pop(), self._sizes.pop()

    def _read(self, slot: int) -> tuple[Sample, str]:
        self._file.flush()
        return _decode(os.pread(self._file.fileno(), self._sizes[slot], self._starts[slot]))

    def sample(self, slot: int) -> Sample:
        return self._read(slot)[0]

    def origin(self, slot: int) -> str:
        return self._read(slot)[1]

    def close(self) -> None:
        self._file.close()
