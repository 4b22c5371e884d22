"""Divides a long text at anchors: cut points that depend only on the text near them.

A splitter fills each chunk as far as it can, so one more word can move the end of every later
chunk. Chunks never cross an anchor, so such a shift stops at the next anchor.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

import xxhash

from embedding_assets.core.sample import Span

HEADING = re.compile(r"(?m)^(?=#{1,6} )")
_BOUNDARIES = (
    HEADING,
    re.compile(r"(?m)^(?!#)[^\n]++\n[^\S\n]*+\n"),  # The end of a paragraph.
    re.compile(r"""[.!?]["')\]]*+\s++(?=[^a-z])|[\u3002\uff01\uff1f][\u300d\u300f\u201d]*+"""),
    re.compile(r"\n"),
    re.compile(r"\s++"),
    re.compile(r"(?=\w)"),
)
"""The kinds of place where an anchor may lie, best first. A boundary is where a match ends."""
_CONTEXT = 32
"""How many characters on each side of a boundary are hashed to rank the boundary."""


def pieces(text: str, reach: int, start: int = 0, end: int | None = None) -> Iterator[Span]:
    """Yield spans that cover the text, most of them one or two times `reach` characters long."""
    end = len(text) if end is None else end
    for kind in _BOUNDARIES if end - start > 2.5 * reach else ():
        found = (match.end() for match in kind.finditer(text, start, end))
        if places := [at for at in found if start + reach // 2 <= at <= end - reach // 2]:
            anchors = _lowest_within_reach(text, places, reach) or _evenly(places, reach)
            for left, right in pairwise([start, *anchors, end]):
                yield from pieces(text, reach, left, right)
            return
    yield start, end


def _lowest_within_reach(text: str, places: list[int], reach: int) -> list[int]:
    """Return the places whose hash is lower than that of any other within `reach`."""
    around = (text[max(at - _CONTEXT, 0) : at + _CONTEXT].encode() for at in places)
    ranks, is_lowest = list(map(xxhash.xxh3_64_intdigest, around)), [True] * len(places)
    for order in (range(len(places)), reversed(range(len(places)))):
        lower: list[int] = []
        for index in order:
            while lower and ranks[lower[-1]] > ranks[index]:
                lower.pop()
            is_lowest[index] &= not lower or abs(places[index] - places[lower[-1]]) > reach
            lower.append(index)
    return [at for at, wanted in zip(places, is_lowest, strict=True) if wanted]


def _evenly(places: list[int], reach: int) -> list[int]:
    """Choose anchors about `reach` apart, for a text so repetitive that the hashes choose none."""
    anchors = places[:1]
    for at in places:
        if at - anchors[-1] > reach:
            anchors.append(at)
    return anchors
