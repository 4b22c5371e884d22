"""A filter's scores as a row of thresholds, each with its exact count and the samples beside it."""

import math
from typing import Any

import numpy as np

from embedding_assets.core.sample import Array
from embedding_assets.filters.base import Filter, Gate
from embedding_assets.filters.duplicates import Duplicates
from embedding_assets.filters.top_fraction import TopFraction
from embedding_assets.report.cards import Cards
from embedding_assets.report.findings import Scores

_MOST_STOPS = 200
_SHOWN = 6
"""On each side of a threshold."""


def slider(entry: Filter, scores: Scores, cards: Cards, allowance: int) -> dict[str, Any] | None:
    """`above[i]` counts all scores over `stops[i]`. Only the `examples` are a sample."""
    if not scores.values or (isinstance(entry, Duplicates) and entry.column is None):
        return None
    order = np.argsort(scores.values, kind="stable")
    values = np.asarray(scores.values)[order]
    cut = entry.cut
    if isinstance(entry, TopFraction):
        cut = _between(values, sum(scores.passed), entry.keeps_above)
    stops = _stops(values, cut, whole=isinstance(entry, Gate))
    below = np.searchsorted(values, stops, "right")
    start = stops.index(cut) if cut is not None else int(np.abs(below - len(values) / 2).argmin())
    # Kept samples have no score there, and a new threshold would regroup the copies.
    movable = not isinstance(entry, Duplicates)
    ranks = _ranks(below, start, len(values), allowance) if movable else []
    return {
        "stops": stops,
        "above": (len(values) - below).tolist(),
        "scored": len(values),
        "start": start,
        "hasCut": cut is not None,
        "movable": movable,
        "whole": isinstance(entry, Gate),
        "keepsAbove": entry.keeps_above,
        "exact": entry.cut_alone_decides,
        "examples": [
            {"score": float(values[rank]), "card": cards.add(scores.samples[order[rank]], entry)}
            for rank in ranks
        ],
    }


def _between(values: Array, passed: int, keeps_above: bool) -> float | None:
    """The roundest threshold that separates the sorted scores as a fraction did."""
    split = len(values) - passed if keeps_above else passed
    if not 0 < split < len(values):
        return None
    low, high = values[split - 1 : split + 1].tolist()
    rounded = (round((low + high) / 2, digits) for digits in range(12))
    return float(next((value for value in rounded if low <= value < high), low))


def _stops(values: Array, cut: float | None, *, whole: bool) -> list[float]:
    """Evenly spaced through `cut`. The rarest extremes lie beyond the ends."""
    ends = values[[len(values) // 1000, -1 - len(values) // 1000]].tolist()
    origin = cut if cut is not None else -0.5 if whole else 0.0
    low, high = (pick(ends if cut is None else [*ends, cut]) for pick in (min, max))
    least = max((high - low or abs(high) or 1) / _MOST_STOPS, 1 if whole else 1e-9)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    first, last = math.ceil((low - origin) / step) - 1, math.floor((high - origin) / step) + 1
    stops = [round(origin + n * step, 12) if n else origin for n in range(first, last + 1)]
    # A minimum of 0 would also admit samples without a text, which have no score.
    return [stop for stop in stops if stop > 0 or not whole]


def _ranks(below: Array, start: int, count: int, allowance: int) -> list[int]:
    """At most `allowance` ranks among the scores: around `start`, then nearest each stop."""
    if count <= allowance:
        return list(range(count))
    edge = int(below[start])
    wanted = [edge + offset for step in range(_SHOWN) for offset in (step, -1 - step)]
    edges = np.unique(below)
    edges = edges[:: math.ceil(2 * len(edges) / max(1, allowance - len(wanted)))]
    for step in range(_SHOWN):
        wanted += [*(edges + step).tolist(), *(edges - 1 - step).tolist()]
    return sorted(list(dict.fromkeys(rank for rank in wanted if 0 <= rank < count))[:allowance])
