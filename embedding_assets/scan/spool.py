"""Samples parked in an unnamed file, so that a scan's memory does not follow its rows' size."""

import tempfile
from array import array
from pathlib import Path
from typing import IO

import msgspec
import xxhash

from embedding_assets.core.sample import Sample

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Sample).decode


class Spool:
    def __init__(self, folder: Path | None) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile(dir=folder, buffering=1 << 16)  # noqa: SIM115
        self._starts, self._sizes, self._origin_sizes = array("q"), array("i"), array("i")
        self._end = 0
        self._at_end = True
        self.digests = array("Q")
        """Of all that each sample holds, its stamps and locations included."""

    def __len__(self) -> int:
        return len(self._starts)

    def append(self, sample: Sample, origin: str) -> None:
        data, where = _encode(sample), origin.encode(errors="backslashreplace")
        if not self._at_end:
            self._file.seek(self._end)
            self._at_end = True
        self._file.write(data + where)
        self._starts.append(self._end)
        self._sizes.append(len(data))
        self._origin_sizes.append(len(where))
        self.digests.append(xxhash.xxh3_64_intdigest(data))
        self._end += len(data) + len(where)

    def replace(self, position: int, sample: Sample, origin: str) -> None:
        self.append(sample, origin)
        for values in (self._starts, self._sizes, self._origin_sizes, self.digests):
            values[position] = values.pop()

    def _read(self, start: int, size: int) -> bytes:
        self._at_end = False
        self._file.seek(start)
        return self._file.read(size)

    def sample(self, position: int) -> Sample:
        return _decode(self._read(self._starts[position], self._sizes[position]))

    def origin(self, position: int) -> str:
        start = self._starts[position] + self._sizes[position]
        return self._read(start, self._origin_sizes[position]).decode()

    def close(self) -> None:
        self._file.close()
