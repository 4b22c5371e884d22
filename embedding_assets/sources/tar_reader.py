"""Reading a tar's members by their offsets."""

import lzma
import tarfile
import tempfile
import threading
import zlib
from collections import OrderedDict
from gzip import BadGzipFile
from io import BufferedIOBase
from pathlib import Path
from typing import IO, cast

from embedding_assets.core.sample import ImageRef
from embedding_assets.sources.base import ImageReader
from embedding_assets.store.locations import Location

BROKEN = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, BadGzipFile)


class TarReader(ImageReader):
    """A compressed tar is first unpacked to an unnamed file."""

    _MOST_OPEN = 8

    def __init__(self, root: Location) -> None:
        super().__init__(root)
        self._files: OrderedDict[str, IO[bytes]] = OrderedDict()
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
            if ref.path not in self._files:
                with (self.root / ref.path).on_disk() as path:
                    self._files[ref.path] = self._open(path)
                if len(self._files) > self._MOST_OPEN:
                    self._files.popitem(last=False)[1].close()
            self._files.move_to_end(ref.path)
            file = self._files[ref.path]
            file.seek(ref.offset)
            return file.read(ref.size)

    def close(self) -> None:
        with self._lock:
            while self._files:
                self._files.popitem()[1].close()
