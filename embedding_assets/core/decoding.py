"""Decodes text files, in the encoding that the pipeline names or charset-normalizer detects."""

import codecs
import io
import re
from functools import partial
from itertools import filterfalse, islice
from typing import IO

from charset_normalizer import from_bytes
from pydantic import field_validator

from embedding_assets.core.options import Options, invalid

_WIDE = re.compile(rb"(?s).{0,6}[\0-\6][^\0][\0-\6]")


class Encoded(Options):
    """The option `encoding`, for every source that reads text files."""

    encoding: str | None = None
    """The encoding of the source's texts, as a Python codec's name such as `gbk`. By default it is
    detected."""

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(io.TextIOWrapper(io.BytesIO(), name).encoding).name
        except LookupError:
            raise invalid(f"unknown encoding {name!r}. Try utf-8, utf-16 or cp1252.") from None


def open_text(file: IO[bytes], encoding: str | None, newline: str | None) -> tuple[IO[str], bool]:
    """Return a text stream, and whether its encoding was guessed to be Windows-1252.

    A bad byte becomes a lone surrogate, which fails its own row and no other. Raises `UnicodeError`
    if the file looks like UTF-16 that is damaged or has no byte-order mark.
    """
    name = encoding or _encoding_of(file)
    file.seek(0)
    text = io.TextIOWrapper(file, name, "surrogateescape", newline)
    return text, not encoding and name == "cp1252"


def _encoding_of(file: IO[bytes]) -> str:
    start = file.read(16)
    file.seek(0)
    blocks = filterfalse(bytes.isascii, iter(partial(file.read, 1024), b""))
    data = b"".join(islice(blocks, 1024))
    # The library takes some valid UTF-8 for Windows-1252, so it is not asked about that.
    text = data.decode(errors="replace")
    bad = text.count("\ufffd") - data.count("\ufffd".encode())
    is_utf8 = 2 * bad <= len(text) - len(text.encode("ascii", "ignore"))
    best = None if is_utf8 else from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    name = best.encoding if best else "utf_8"
    if name != "utf_16" and _WIDE.match(start):
        raise UnicodeError("it looks like UTF-16 that is damaged or has no byte-order mark")
    return name
