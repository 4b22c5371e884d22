"""Samples parked in an unnamed file, so that a scan's memory does not follow its rows' size."""

import operator
import tempfile
from array import array
from collections.abc import Sequence
from itertools import accumulate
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

    def extend(self, samples: Sequence[Sample], origins: Sequence[str]) -> None:
        data = list(map(_encode, samples))
        where = [origin.encode("utf-8", "backslashreplace") for origin in origins]
        records = list(map(bytes.__add__, data, where))
        if not self._at_end:
            self._file.seek(self._end)
            self._at_end = True
        self._file.write(b"".join(records))
        self._starts.extend(accumulate(map(len, records), initial=self._end))
        self._end = self._starts.pop()
        self._sizes.extend(map(len, data))
        self._origin_sizes.extend(map(len, where))
        self.digests.extend(map(xxhash.xxh3_64_intdigest, data))

    def replace(self, position: int, sample: Sample, origin: str) -> None:
        self.extend([sample], [origin])
        for values in (self._starts, self._sizes, self._origin_sizes, self.digests):
            values[position] = values.pop()

    def _read(self, start: int, size: int) -> bytes:
        self._at_end = False
        self._file.seek(start)
        return self._file.read(size)

    def sample(self, position: int) -> Sample:
        return _decode(self._read(self._starts[position], self._sizes[position]))

    def samples(self, positions: Sequence[int]) -> list[Sample]:
        """Neighbours, as the samples of a new shard are, take one read."""
        starts, sizes = [self._starts[p] for p in positions], [self._sizes[p] for p in positions]
        first = min(starts, default=0)
        span = max(map(operator.add, starts, sizes), default=0) - first
        if span > 4 * sum(sizes):
            return list(map(self.sample, positions))
        data = self._read(first, span)
        return [
            _decode(data[s - first : s - first + n]) for s, n in zip(starts, sizes, strict=True)
        ]

    def origin(self, position: int) -> str:
        start = self._starts[position] + self._sizes[position]
        return self._read(start, self._origin_sizes[position]).decode()

    def close(self) -> None:
        self._file.close()
