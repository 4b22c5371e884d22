"""Tells headers, data rows, and lines of units or totals apart, by how their cells look."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

from embedding_assets.sources.captions import CAPTION_COLUMNS
from embedding_assets.sources.tabular.rows import fold

Cells = Sequence[str]

_SHAPES = re.compile(
    r"(?is)(?P<blank>|n/?a|nan|null|none|-+)"
    r"|(?P<number>[-+$€£]?\s?[.,]?\d[\d.,'\s]*(e[-+]?\d+)?[%€]?)"
    r"|(?P<file>\S+://\S+|.*\S\.(jpe?g|png|webp|gif|bmp|tiff?|avif|heic|jxl|mp4)(#\d+)?)"
    r"|(?P<code>(?=\S*\d)\S+)|(?P<prose>\S+\s.+|[^\0-\u2e7f]{6}.*)|(?P<word>.*)"
)
_REGULAR = ("number", "file", "code")
_TOTAL = re.compile(
    r"(?i)((grand |sub-?)?totals?|sum(me)?|gesamt\w*|average|mean|итого|合计|合計)\W*"
)


def _shape(cell: str) -> str:
    match = _SHAPES.fullmatch(cell.strip()[:300])
    return str(match and match.lastgroup)


def _shape_pairs(cells: Cells, rows: Sequence[Cells]) -> list[tuple[str, str]]:
    """Pair each cell's shape, such as `number`, with the usual shape of its column in `rows`."""
    pairs = []
    for cell, column in zip(cells, zip_longest(*rows, fillvalue=""), strict=False):
        counts = Counter(shape for shape in map(_shape, column) if shape != "blank")
        shape, usual = _shape(cell), max(counts, key=counts.__getitem__, default="blank")
        # A hash may happen to be all digits.
        pairs.append((usual if (shape, usual) == ("number", "code") else shape, usual))
    return pairs


def row_evidence(header: Cells, rows: Sequence[Cells]) -> int:
    """Score how much a first line looks like a data row: 0 or less is a header, and over 2 is
    surely a row."""
    names = [fold(cell) for cell in header]
    if {"id", "key", *CAPTION_COLUMNS} & {*names} or names == [str(n) for n in range(len(names))]:
        return 0
    evidence = 0
    for shape, usual in _shape_pairs(header, rows):
        if shape == usual:
            evidence += {"file": 5, "number": 2, "code": 1, "prose": 1}.get(shape, 0)
        elif "blank" not in (shape, usual) and (shape in _REGULAR or usual in _REGULAR):
            evidence -= 2
    return evidence


def is_units(cells: Cells, rows: Sequence[Cells]) -> bool:
    """Return whether a line looks like units: it has something else wherever the rows have numbers,
    ids or file names."""
    regular = [pair for pair in _shape_pairs(cells, rows) if pair[1] in _REGULAR]
    differs = all(shape != usual for shape, usual in regular)
    return differs and any(shape != "blank" for shape, _ in regular)


def is_total(cells: Cells, rows: Sequence[Cells] = ()) -> bool:
    """Return whether a line looks like totals: a label, and then only numbers and blanks.

    The label is a word such as "total". Given `rows`, it may be any words in a column that usually
    holds numbers, ids or file names.
    """
    if not rows and cells[0].strip() and not _TOTAL.fullmatch(cells[0].strip()):
        return False  # Every row is asked, so the usual answer comes first.
    at = next(at for at, cell in enumerate(cells) if cell.strip())
    labelled = bool(_TOTAL.fullmatch(cells[at].strip())) or any(
        shape in ("word", "prose") and usual in _REGULAR
        for shape, usual in (_shape_pairs(cells, rows)[at : at + 1] if rows else ())
    )
    rest = cells[at + 1 :]
    return labelled and len(cells) > 1 and all(_shape(cell) in ("number", "blank") for cell in rest)
