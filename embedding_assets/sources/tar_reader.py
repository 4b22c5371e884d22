"""Reading a tar's members by their offsets."""

import lzma
import re
import tarfile
import tempfile
import threading
import zlib
from collections import OrderedDict
from dataclasses import dataclass, field
from gzip import BadGzipFile
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Self, cast

from embedding_assets.core.sample import ImageRef
from embedding_assets.sources.base import ImageReader
from embedding_assets.store.locations import Location

BROKEN = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, BadGzipFile)
_ORDINARY = re.compile(
    rb"(?s)(?P<name>.{100}).{24}(?P<size>[0-7]{11})\0.{12}(?P<sum>[0-7]{6})\0 (?P<type>[0x])"
    rb".{188}\0.{166}"
)
"""A file or its pax header, with no prefix to its name."""


class QuickMember(tarfile.TarInfo):
    """Of an ordinary header it reads only the name and the size, in a fifth of the time."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        found = _ORDINARY.fullmatch(buf)
        if found and int(found["sum"], 8) == _byte_sum(buf) - sum(buf[148:156]) + 8 * ord(" "):
            name = found["name"].partition(b"\0")[0]
            if name and not name.endswith(b"/"):
                member = cls(name.decode(encoding, errors))
                member.size, member.type = int(found["size"], 8), found["type"]
                return member
        return super().frombuf(buf, encoding, errors)


def _byte_sum(block: bytes | bytearray) -> int:
    """Adler's low half is one more than the sum, which for 256 bytes cannot wrap around."""
    return (zlib.adler32(block[:256]) & 0xFFFF) + (zlib.adler32(block[256:]) & 0xFFFF) - 2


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
