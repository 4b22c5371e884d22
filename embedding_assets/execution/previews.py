"""Markdown that shows what a shard's selection did: score histograms, and a few thumbnails."""

import base64
import io
import re

import numpy as np

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.core.options import Limits
from embedding_assets.execution.graph import Graph
from embedding_assets.filters.base import Filter
from embedding_assets.media import MEDIA
from embedding_assets.stages.shard import Shard
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import ShardReader

_EXAMPLES = 3
_THUMBNAIL = 96
_BINS = 10
_BAR = 24


def of_selection(graph: Graph, built: Shard) -> dict[str, str]:
    """Return the Markdown for a shard, by title."""
    previews = {}
    # What is excluded is not known yet, and Dagster's history would keep it.
    limits = None if graph.spec.exclusions else graph.spec.limits
    with built.open(graph.dataset) as shard:
        decisions = list(shard.selected.values())
        for entry in graph.selection.filters:
            best = (decision.best_scores().get(entry.label) for decision in decisions)
            if scores := [score for score in best if score is not None]:
                previews[f"histogram: {entry.label}"] = _histogram(scores, entry)
        # Those nearest the threshold say most about it.
        if previews:
            decisions.sort(
                key=lambda decision: min(decision.best_scores().values(), default=-np.inf)
            )
        kept = [decision for decision in decisions if decision.status == "kept"]
        dropped = [decision for decision in reversed(decisions) if decision.status != "kept"]
        for title, some in (("examples: kept", kept), ("examples: dropped", dropped)):
            if some:
                rows = [_row(shard, d, limits) for d in some[:_EXAMPLES]]
                previews[title] = "\n".join(
                    ["| image | key | text | outcome |", "|-|-|-|-|", *rows]
                )
    return previews


def _histogram(scores: list[float], entry: Filter) -> str:
    """The threshold falls on the edge of a bin, so that no bar mixes kept and dropped."""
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


def _literal(text: str) -> str:
    """Text that no Markdown reader takes for markup, a link or the end of a cell."""
    line = re.sub(r"[\s\x00-\x1f]+", " ", text).strip()
    line = line[:100] + "…" if len(line) > 100 else line
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return line and f"{fence} {line.replace('|', '¦')} {fence}"


def _row(shard: ShardReader, decision: Decision, limits: Limits | None) -> str:
    sample = shard.samples[decision.key]
    image = ""
    for name, ref in list(sample.images.items())[:1]:
        if limits is None or decision.status == "failed":
            break
        try:
            pixels = MEDIA[shard.fields[name].modality].preview(
                shard.read_image(ref), limits, _THUMBNAIL
            )
        except (EmbeddingAssetsError, OSError):  # A preview is not worth a failed run.
            break
        file = io.BytesIO()
        pixels.save(file, "JPEG", quality=70)
        image = f"![](data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()})"
    texts = (
        candidates[(decision.captions[field] or [0])[0]]
        for field, candidates in sample.texts.items()
        if candidates
    )
    scores = [f"{score:.3f}" for score in decision.best_scores().values()]
    outcome = " ".join([_literal(decision.reason), *scores])
    return f"| {image} | {_literal(sample.key)} | {_literal(next(texts, ''))} | {outcome} |"
