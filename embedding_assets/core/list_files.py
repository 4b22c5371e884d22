"""Text files that list keys or values, one on each line."""

import io
from pathlib import Path

from embedding_assets.core.decoding import open_text
from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import PipelineError


def lines_of(data: bytes, name: str) -> frozenset[str]:
    """Return the lines that are not blank, without the white space around them."""
    try:
        text = open_text(io.BytesIO(data), None, newline=None)[0].read()
        text.encode()
    except UnicodeError:
        raise PipelineError(
            f"{name} is not UTF-8 text. Save it as that, with one entry on each line."
        ) from None
    # Files that were joined have a byte-order mark at the start of each.
    return frozenset(line.lstrip("\ufeff").strip() for line in text.split("\n")) - {""}


class ListFile:
    """A local list file that an option names. It is read when needed, and again if it changes."""

    def __init__(self, path: Path, option: str) -> None:
        self._path, self._option = path, option
        self._stamp: tuple[int, ...] = ()
        self._lines, self._digest = frozenset[str](), ""

    def digest(self) -> str:
        """Read the file again if it has changed, and return the digest of its lines."""
        if not self._path.is_file():
            raise PipelineError(
                f"{self._option}: there is no file {self._path}. Correct the path, which is "
                "relative to the pipeline file. To list nothing, leave that file empty."
            )
        status = self._path.stat()
        if self._stamp != (stamp := (status.st_size, status.st_mtime_ns, status.st_ctime_ns)):
            self._lines = lines_of(self._path.read_bytes(), f"{self._option}: {self._path}")
            self._digest, self._stamp = digest_of(sorted(self._lines)), stamp
        return self._digest

    @property
    def lines(self) -> frozenset[str]:
        """The lines as they were when `digest` was last called."""
        if not self._stamp:
            self.digest()
        return self._lines
