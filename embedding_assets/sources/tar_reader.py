"""Reading a tar's members by their offsets."""

import lzma
import tarfile
import tempfile
import threading
import zlib
from collections import OrderedDict
from dataclasses import dataclass, field
from gzip import BadGzipFile
from io import BufferedIOBase
from pathlib import Path
from typing import IO, cast

from embedding_assets.core.sample import ImageRef
from embedding_assets.sources.base import ImageReader
from embedding_assets.store.locations import Location

BROKEN = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, BadGzipFile)


@dataclass
class _Tar:
    """It has a lock of its own, so that fetching or unpacking one tar holds up no other."""

    file: IO[bytes] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    users: int = 0


class TarReader(ImageReader):
    """A compressed tar is first unpacked to an unnamed file."""

    _MOST_OPEN = 16

    def __init__(self, root: Location) -> None:
        super().__init__(root)
        self._files: OrderedDict[str, _Tar] = OrderedDict()
        self._lock = threading.Lock()

    def _open(self, path: Path) -> IO[bytes]:
        try:
            tarfile.open(path, "r:").close()
        except tarfile.ReadError:
            unpacked = tempfile.TemporaryFile()  # noqa: SIM115
            try:
                with tarfile.open(path) as tar:
                    tar.fileobj.seek(0)
                    # `read` would drop the buffered bytes when it meets a cut.
                    while block := cast(BufferedIOBase, tar.fileobj).read1(1 << 20):
                        unpacked.write(block)
            except BROKEN:
                pass  # The samples before the cut are whole, and their digests are checked.
            return unpacked
        return path.open("rb")

    def read(self, ref: ImageRef) -> bytes:
        with self._lock:
            if (tar := self._files.get(ref.path)) is None:
                self._close_unused(self._MOST_OPEN - 1)
                tar = self._files[ref.path] = _Tar()
            self._files.move_to_end(ref.path)
            tar.users += 1
        try:
            with tar.lock:
                if tar.file is None:
                    with (self.root / ref.path).on_disk() as path:
                        tar.file = self._open(path)
                tar.file.seek(ref.offset)
                return tar.file.read(ref.size)
        finally:
            with self._lock:
                tar.users -= 1

    def _close_unused(self, keep: int) -> None:
        for name, tar in list(self._files.items()):
            if len(self._files) > keep and not tar.users:
                del self._files[name]
                if tar.file is not None:
                    tar.file.close()

    def close(self) -> None:
        with self._lock:
            self._close_unused(0)
