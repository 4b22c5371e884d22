"""Telling how a text file is encoded."""

import codecs
import re
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_INVALID = re.compile("[\udc80-\udcff]")
_MULTIBYTE = re.compile("[^\x00-\x7f\udc80-\udcff]")


class Encoding(NamedTuple):
    name: str
    guessed: bool = False

    @property
    def errors(self) -> str:
        """Bad bytes become lone surrogates, which fail their own row and no other."""
        return "strict" if self.name.startswith(("utf-16", "utf-32")) else "surrogateescape"


def sniff_encoding(blocks: Iterable[bytes]) -> Encoding:
    """The encoding of a whole file. Windows-1252 only if it has more bad UTF-8 than good."""
    rest = iter(blocks)
    first = next(rest, b"")
    for mark, name in _MARKS:
        if first.startswith(mark):
            return Encoding(name)
    start = first[:256]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(1, len(start) // 5) and min(even, odd) * 4 < max(even, odd):
        return Encoding("utf-16-le" if odd > even else "utf-16-be", guessed=True)
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    good = bad = 0
    for block in chain([first], rest, [b""]):
        text = decoder.decode(block, final=not block)
        if not text.isascii():
            bad += len(_INVALID.findall(text))
            good += len(_MULTIBYTE.findall(text))
            if good > bad + 1000:
                break
    return Encoding("windows-1252", guessed=True) if bad > good else Encoding("utf-8")


def decode_text(data: bytes) -> tuple[str, Encoding]:
    """A small file's text, with Unix line ends."""
    encoding = Encoding("utf-8") if data.isascii() and 0 not in data else sniff_encoding([data])
    try:
        text = data.decode(encoding.name, encoding.errors)
    except UnicodeDecodeError:
        text = data.decode(errors="surrogateescape")
    return text.replace("\r\n", "\n").replace("\r", "\n"), encoding
