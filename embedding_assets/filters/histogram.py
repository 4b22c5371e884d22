"""Draws the histogram of a filter's scores that Dagster shows for each shard."""

import numpy as np

from embedding_assets.filters.base import Filter

_BINS = 10
_BAR = 24


def histogram(scores: list[float], entry: Filter) -> str:
    """Return a Markdown table. The threshold is the edge of a bin, so no bar mixes both sides."""
    low, high, cut = min(scores), max(scores), entry.cut
    width, origin = (high - low) / _BINS or 0.01, low if cut is None else cut
    bins = np.ceil((np.array(scores) - origin) / width).astype(int)
    counts = np.bincount(bins - bins.min())
    lines = ["| score | samples | |", "|-|-:|-|"]
    for number, count in enumerate(counts.tolist(), start=int(bins.min())):
        span = f"{origin + (number - 1) * width:.3f} to {origin + number * width:.3f}"
        bar = ("░" if cut is not None and (number <= 0) == entry.keeps_above else "█") * -(
            -count * _BAR // int(counts.max())
        )
        lines.append(f"| {span} | {count} | {bar} |")
    return "\n".join(lines) + (
        "" if cut is None else f"\n\n█ kept and ░ dropped by the threshold, {cut:g}."
    )
