"""Computes a filter's slider in the report: the option's values, their counts, and examples."""

import math
from typing import Any

import numpy as np
import pyarrow.compute as pc
import yaml
from pydantic import ValidationError

from embedding_assets.core.sample import Array
from embedding_assets.filters import FILTER_KINDS
from embedding_assets.filters.base import Filter, Gate
from embedding_assets.filters.clusters import Clusters
from embedding_assets.filters.duplicates import Duplicates
from embedding_assets.filters.exclude import Exclude
from embedding_assets.filters.image_size import ImageSize
from embedding_assets.filters.text_length import TextLength
from embedding_assets.filters.top_fraction import TopFraction, count_kept
from embedding_assets.filters.video_size import VideoSize
from embedding_assets.report.cards import Cards
from embedding_assets.report.findings import Scores

_MOST_STOPS = 200
_FRACTIONS = (0.001, 0.002, 0.005, *(percent / 100 for percent in range(1, 101)))
_SHOWN = 6
"""The number of examples on each side of a threshold."""


def slider(
    entry: Filter,
    scores: Scores,
    reached: int,
    dropped_otherwise: int,
    cards: Cards,
    allowance: int,
) -> dict[str, Any] | None:
    """Return the data for a filter's slider, or None if the filter has no slider.

    `stops` are the histogram's edges, and `above[i]` counts the scores over `stops[i]`. Each of the
    `choices` is a value of the option. Its `below` counts the scores under its cut, and `at` is its
    position among the stops. The counts cover all scores; only `examples` is a subset.
    """
    if not scores.values or (isinstance(entry, Duplicates | Exclude) and entry.column is None):
        return None
    if isinstance(entry, Clusters) or (
        isinstance(entry, TopFraction) and (entry.count or entry.per)
    ):
        return None
    order, option, whole = _order(entry, scores), _option(entry), isinstance(entry, Gate)
    values, count, cut = np.asarray(scores.values)[order], len(order), entry.cut
    if isinstance(entry, TopFraction):
        cut = _between(values, scores.dropped if entry.keeps_above else count - scores.dropped)
    stops = _stops(values, cut, whole=whole)
    # A gate's stop lies between two whole numbers, and its option names the one that passes.
    shift = 0 if not whole else 0.5 if entry.keeps_above else -0.5
    # Kept samples have no score under `duplicates`, and a new threshold would regroup the copies.
    movable = not isinstance(entry, Duplicates | Exclude)
    if movable and not isinstance(entry, TopFraction):
        # A minimum of 0 would also admit samples without a text, which have no score.
        stops = [s for s in stops if (s > 0 or not whole) and _allows(entry, option, s + shift)]
    if not stops:
        return None
    edges = np.searchsorted(values, stops, "right")
    middle = 0 if whole else int(np.abs(edges - count / 2).argmin())
    start = middle if cut is None else stops.index(cut)
    if isinstance(entry, TopFraction):
        assert entry.fraction is not None
        settings = sorted({*_FRACTIONS, entry.fraction}, reverse=entry.keeps_above)
        kept = np.array([count_kept(share, reached) for share in settings])
        below = np.maximum(count - kept, 0) if entry.keeps_above else np.minimum(kept, count)
        at = np.interp([_between(values, int(split)) for split in below], stops, range(len(stops)))
        chosen = settings.index(entry.fraction)
    else:
        settings, below, chosen = [stop + shift for stop in stops], edges, start
        kept = reached - dropped_otherwise - (below if entry.keeps_above else count - below)
        at = np.arange(len(stops), dtype=float)
    ranks = _ranks(below, chosen, count, allowance) if movable else []
    return {
        "stops": stops,
        "above": (count - edges).tolist(),
        "scored": count,
        "start": start,
        "hasCut": cut is not None,
        "movable": movable,
        "shift": shift,
        "keepsAbove": entry.keeps_above,
        "exact": entry.cut_alone_decides,
        "option": option,
        "line": _line(entry, option),
        "chosen": chosen,
        "choices": [
            {"value": np.format_float_positional(value, trim="-"), "kept": k, "below": b, "at": a}
            for value, k, b, a in zip(
                settings, kept.tolist(), below.tolist(), at.tolist(), strict=True
            )
        ],
        "examples": [
            {
                "rank": rank,
                "score": float(values[rank]),
                "card": cards.add(scores.samples[order[rank]], entry),
            }
            for rank in ranks
        ],
    }


def _option(entry: Filter) -> str:
    if isinstance(entry, TextLength):
        return "min" if entry.keeps_above else "max"
    if isinstance(entry, ImageSize | VideoSize):
        return "min_side"
    return "fraction" if isinstance(entry, TopFraction) else "threshold"


def _allows(entry: Filter, option: str, value: float) -> bool:
    try:
        entry.model_validate(entry.model_dump(exclude_unset=True) | {option: value})
    except ValidationError:
        return False
    return True


def _line(entry: Filter, option: str) -> tuple[str, str]:
    """Return the text before and after the option's value, for a line of the pipeline file.

    A plugin's own options are unknown here, so its line has only the one option.
    """
    if entry.kind not in FILTER_KINDS:
        return f"{option}: ", ""
    rest = yaml.safe_dump(
        entry.settings(option),
        default_flow_style=True,
        sort_keys=False,
        allow_unicode=True,
        width=math.inf,
    )
    return f"- {rest.strip().removesuffix('}')}, {option}: ", "}"


def _order(entry: Filter, scores: Scores) -> Array:
    """Return the indices that sort the scores upwards. `top_fraction` breaks ties by key."""
    order = np.arange(len(scores.values))
    if isinstance(entry, TopFraction):
        order = pc.sort_indices(scores.samples.keys()).to_numpy()[:: -1 if entry.keeps_above else 1]
    return order[np.argsort(np.asarray(scores.values)[order], kind="stable")]


def _between(values: Array, split: int) -> float:
    """Return the roundest threshold with the first `split` sorted scores at or below it."""
    low, high = values[[max(split - 1, 0), min(split, len(values) - 1)]].tolist()
    rounded = (round((low + high) / 2, digits) for digits in range(12))
    return float(next((value for value in rounded if low <= value < high), low))


def _stops(values: Array, cut: float | None, *, whole: bool) -> list[float]:
    """Return evenly spaced stops that include `cut`. The rarest extremes lie beyond the ends."""
    ends = values[[len(values) // 1000, -1 - len(values) // 1000]].tolist()
    origin = cut if cut is not None else -0.5 if whole else 0.0
    low, high = (pick(ends if cut is None else [*ends, cut]) for pick in (min, max))
    least = max((high - low or abs(high) or 1) / _MOST_STOPS, 1 if whole else 1e-9)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    first, last = math.ceil((low - origin) / step) - 1, math.floor((high - origin) / step) + 1
    return [round(origin + n * step, 12) if n else origin for n in range(first, last + 1)]


def _ranks(below: Array, start: int, count: int, allowance: int) -> list[int]:
    """Choose at most `allowance` ranks to show: first around `start`, then near each stop."""
    if count <= allowance:
        return list(range(count))
    edge = int(below[start])
    wanted = [edge + offset for step in range(_SHOWN) for offset in (step, -1 - step)]
    edges = np.unique(below)
    edges = edges[:: math.ceil(2 * len(edges) / max(1, allowance - len(wanted)))]
    for step in range(_SHOWN):
        wanted += [*(edges + step).tolist(), *(edges - 1 - step).tolist()]
    return sorted(list(dict.fromkeys(rank for rank in wanted if 0 <= rank < count))[:allowance])
