"""Reads the samples of an export's files in shard order, even if the files are shuffled.

A shuffled file draws on every shard. Reading file by file would reopen a shard's tables and a
source's row group for each sample. So one pass distributes the samples to a temporary spool for
each file.
"""

import io
import os
import pickle
import shutil
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, Generic, TypeVar

import numpy as np

from embedding_assets.core.digests import digest_text
from embedding_assets.core.sample import Array
from embedding_assets.exports.base import Existing, Output, Scope
from embedding_assets.store.reader import KeptSample

R = TypeVar("R")
_BUFFERED_BYTES = 32 << 20


class Gatherer(Generic[R]):
    """Builds the outputs of an export, and supplies each file's records in the file's order.

    Samples are identified by row numbers, which increase with the shard and then the key.
    """

    def __init__(
        self,
        scope: Scope,
        samples_at: Callable[[Array], Iterable[KeptSample]],
        record: Callable[[KeptSample], R],
        shuffled: bool,
    ) -> None:
        """`samples_at` gets sorted rows. `record` reads all that a file holds of a sample."""
        self._scope, self._samples_at, self._record = scope, samples_at, record
        self._shuffled = shuffled
        self._expected: dict[str, Array] = {}
        self._ends: dict[str, array[int]] = {}
        """For each finished spool, a 0 followed by the offset at which each record ends."""
        self._folder: TemporaryDirectory[str] | None = None

    def output(
        self, path: str, content: str, rows: Array, write: Callable[[Iterator[R], BinaryIO], None]
    ) -> Output:
        """Return the `Output` for one file. `write` receives the records of `rows`, in order."""

        def expect(scratch: Path) -> None:
            if self._shuffled:
                self._folder = self._folder or TemporaryDirectory(dir=scratch)
                self._expected[path] = rows

        def write_file(file: BinaryIO, _: Existing | None) -> None:
            write(self._spooled(path) if self._shuffled else self._records(rows), file)

        return Output(path, content, write_file, len(rows), expect=expect)

    def _records(self, rows: Array) -> Iterator[R]:
        return map(self._record, self._samples_at(rows))

    def _spool(self, path: str) -> Path:
        assert self._folder is not None
        return Path(self._folder.name, digest_text(path))

    def _spooled(self, path: str) -> Iterator[R]:
        if path not in self._ends:
            others = (other for other in self._expected if other not in self._ends)
            self._fill_spools(list(dict.fromkeys([path, *others])))
        rows, ends = self._expected.pop(path), self._ends.pop(path)
        with self._spool(path).open("rb") as spool:
            self._spool(path).unlink()
            for number in np.argsort(np.argsort(rows)).tolist():
                yield pickle.loads(
                    os.pread(spool.fileno(), ends[number + 1] - ends[number], ends[number])
                )
        if self._folder and not self._expected:
            self._folder = self._folder.cleanup()  # type: ignore[func-returns-value]

    def _fill_spools(self, paths: list[str]) -> None:
        """Spool the records of these files in one pass over the shards.

        The spools take at most half of the free disk space. Files that do not fit wait for another
        pass.
        """
        ends, buffers = [array("q", [0]) for _ in paths], [bytearray() for _ in paths]
        for path in paths:
            self._spool(path).write_bytes(b"")
        room, buffered = shutil.disk_usage(self._spool(paths[0])).free // 2, 0
        rows = np.concatenate([self._expected[path] for path in paths])
        sizes = [len(self._expected[path]) for path in paths]
        owners = np.repeat(np.arange(len(paths), dtype=np.int32), sizes)[np.argsort(rows)]
        rows.sort()

        def flush() -> None:
            for path, buffer in zip(paths, buffers, strict=False):
                if buffer:
                    with self._spool(path).open("ab") as spool:
                        spool.write(buffer)
                    buffer.clear()

        for owner, kept in zip(owners, self._samples_at(rows), strict=True):
            if owner < len(ends):
                self._scope.check()
                buffers[owner] += (data := _pickled(self._record(kept)))
                ends[owner].append(ends[owner][-1] + len(data))
                room, buffered = room - len(data), buffered + len(data)
            while room < 0 and len(ends) > 1:
                room += ends.pop()[-1]
                buffers.pop()
                self._spool(paths[len(ends)]).unlink()
            if buffered > _BUFFERED_BYTES:
                buffered = 0
                flush()
        flush()
        self._ends.update(zip(paths, ends, strict=False))


def _array(data: bytes, dtype: str, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(data, dtype).reshape(shape)


class _Pickler(pickle.Pickler):
    """Pickles arrays as raw bytes. NumPy's own pickling would dominate the cost of small
    vectors."""

    dispatch_table = {np.ndarray: lambda a: (_array, (a.tobytes(), a.dtype.str, a.shape))}


def _pickled(record: object) -> bytes:
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(record)
    return file.getvalue()
