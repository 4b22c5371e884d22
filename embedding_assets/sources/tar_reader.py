"""Reads a tar's members by their byte offsets."""

import lzma
import re
import tarfile
import tempfile
import zlib
from contextlib import suppress
from gzip import BadGzipFile
from io import BufferedIOBase
from typing import IO, Self, cast

from embedding_assets.core.sample import ImageRef
from embedding_assets.sources.containers import ContainerReader
from embedding_assets.store.locations import Location

BROKEN = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, BadGzipFile)
_ORDINARY = re.compile(
    rb"(?s)(?P<name>.{100}).{24}(?P<size>[0-7]{11})\0.{12}(?P<sum>[0-7]{6})\0 (?P<type>[0x])"
    rb".{188}\0.{166}"
)
"""Matches the header of a regular file or of a pax record, whose name has no prefix."""


class QuickMember(tarfile.TarInfo):
    """A `TarInfo` that parses only an ordinary header's name and size, in a fifth of the time."""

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
    """Sum a block's 512 bytes quickly. The low half of an Adler-32 checksum is the sum plus one,
    and cannot wrap around for 256 bytes."""
    return (zlib.adler32(block[:256]) & 0xFFFF) + (zlib.adler32(block[256:]) & 0xFFFF) - 2


class TarReader(ContainerReader):
    """Reads images out of tars, at the offsets that the scan recorded."""

    def _open(self, path: Location) -> IO[bytes]:
        """Open a tar for seeking. A compressed tar is first unpacked to a temporary file."""
        with path.on_disk() as file:
            with suppress(tarfile.ReadError), tarfile.open(file, "r:"):
                return file.open("rb")
            unpacked = tempfile.TemporaryFile()  # noqa: SIM115
            # The samples before a cut are whole, and their digests are checked.
            with suppress(*BROKEN), tarfile.open(file) as tar:
                tar.fileobj.seek(0)
                # `read` would drop the buffered bytes when it meets a cut.
                while block := cast(BufferedIOBase, tar.fileobj).read1(1 << 20):
                    unpacked.write(block)
            return unpacked

    def _read(self, file: IO[bytes], ref: ImageRef) -> bytes:
        file.seek(ref.offset)
        return file.read(ref.size)
