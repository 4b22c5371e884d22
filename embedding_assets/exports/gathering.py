"""Reading the samples of an export's files, in the order of their shards whatever the files' own.

A shuffled file draws on every shard. Read file by file, each sample would open its shard's tables
again, and a source's row group. So one pass deals the samples out to a spool for each file.
"""

import pickle
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, Generic, TypeVar

from embedding_assets.core.digests import digest_text
from embedding_assets.exports.base import Existing, Output, Scope
from embedding_assets.store.reader import KeptSample

R = TypeVar("R")


class Gatherer(Generic[R]):
    def __init__(
        self,
        scope: Scope,
        shard_of: Mapping[str, str],
        record: Callable[[KeptSample], R],
        shuffled: bool,
    ) -> None:
        """`record` reads all that a file holds of a sample."""
        self._scope, self._shard_of, self._record = scope, shard_of, record
        self._shuffled = shuffled
        self._expected: dict[str, Sequence[str]] = {}
        self._offsets: dict[str, dict[str, int]] = {}
        """Of each key's record, in the spools that are ready."""
        self._folder: TemporaryDirectory[str] | None = None

    def by_shard(self, keys: Sequence[str]) -> list[str]:
        return sorted(keys, key=lambda key: (int(self._shard_of[key]), key))

    def output(
        self,
        path: str,
        content: str,
        keys: Sequence[str],
        write: Callable[[Iterator[R], BinaryIO], None],
    ) -> Output:
        """`write` gets the records of `keys`, in their order."""

        def expect(scratch: Path) -> None:
            if self._shuffled:
                self._folder = self._folder or TemporaryDirectory(dir=scratch)
                self._expected[path] = keys

        def write_file(file: BinaryIO, _: Existing | None) -> None:
            write(self._spooled(path) if self._shuffled else map(self._read, keys), file)

        return Output(path, content, write_file, len(keys), expect=expect)

    def _read(self, key: str) -> R:
        return self._record(self._scope.dataset.shard(self._shard_of[key]).kept_sample(key))

    def _spool(self, path: str) -> Path:
        assert self._folder is not None
        return Path(self._folder.name, digest_text(path))

    def _spooled(self, path: str) -> Iterator[R]:
        if path not in self._offsets:
            self._deal([path, *(other for other in self._expected if other not in self._offsets)])
        keys, offsets = self._expected.pop(path), self._offsets.pop(path)
        with self._spool(path).open("rb") as spool:
            self._spool(path).unlink()
            for key in keys:
                spool.seek(offsets[key])
                yield pickle.load(spool)
        if self._folder and not self._expected:
            self._folder = self._folder.cleanup()  # type: ignore[func-returns-value]

    def _deal(self, paths: list[str]) -> None:
        """The spools take up to half of the free space. The last files wait for another pass."""
        offsets: dict[str, dict[str, int]] = {path: {} for path in paths}
        file_of = {key: path for path in offsets for key in self._expected[path]}
        for path in offsets:
            self._spool(path).write_bytes(b"")
        room = shutil.disk_usage(self._spool(paths[0])).free // 2
        for key in self.by_shard(list(file_of)):
            if (path := file_of[key]) in offsets:
                self._scope.check()
                with self._spool(path).open("ab") as spool:
                    offsets[path][key] = spool.tell()
                    room -= spool.write(pickle.dumps(self._read(key), pickle.HIGHEST_PROTOCOL))
            while room < 0 and len(offsets) > 1:
                room += (dropped := self._spool(offsets.popitem()[0])).stat().st_size
                dropped.unlink()
        self._offsets |= offsets
