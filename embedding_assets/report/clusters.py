"""Builds the report's map and contact sheets for each `clusters` filter, for the page's script."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from embedding_assets.core.sample import Array
from embedding_assets.filters.base import split_by_group, unit_length
from embedding_assets.filters.clusters import Clusters
from embedding_assets.report.cards import Cards
from embedding_assets.report.findings import Findings, SampleRef, Scores
from embedding_assets.store.reader import DatasetReader

_MOST_POINTS = 2000
_MOST_CARDS = 600
_MOST_SHEETS = 100


def cluster_sections(findings: Findings, dataset: DatasetReader, cards: Cards) -> dict[str, Any]:
    """Return a section for each `clusters` filter, by its name."""
    pairs = zip(findings.filters, findings.scores, strict=True)
    found = [
        (entry, scores) for entry, scores in pairs if isinstance(entry, Clusters) and scores.values
    ]
    return {
        e.label: _section(e, scores, dataset, cards, _MOST_CARDS // len(found))
        for e, scores in found
    }


def _section(
    entry: Clusters, scores: Scores, dataset: DatasetReader, cards: Cards, room: int
) -> dict[str, Any]:
    """Return one filter's map, and a contact sheet for each of its largest clusters.

    A sheet starts with kept samples that are typical of its cluster.
    """
    clusters = np.asarray(scores.values).astype(int)
    shuffled = np.random.default_rng(0).permutation(len(clusters))
    groups = sorted(split_by_group(shuffled, clusters), key=len, reverse=True)
    shown = groups[:_MOST_SHEETS]
    each = len(clusters) if len(clusters) <= room else room // len(shown)
    rows = np.unique(np.concatenate([shuffled[:_MOST_POINTS], *(own[:each] for own in shown)]))
    samples = [scores.samples[row] for row in rows.tolist()]
    vectors, is_kept = _read(entry, dataset, samples)
    sheets, card_of = [], dict[int, int]()
    for group in shown:
        own = np.flatnonzero(clusters[rows] == clusters[group[0]])
        typical = np.lexsort((-vectors[own] @ vectors[own].mean(axis=0), ~is_kept[own]))
        # Kept samples take at most half of a sheet, unless there are no others.
        kept, others = (own[typical][is_kept[own[typical]] == wanted] for wanted in (True, False))
        chosen = [*kept[: max(each // 2, each - len(others))], *others][:each]
        card_of |= {row: cards.add(samples[row]) for row in chosen}
        sheet = {"cluster": int(clusters[group[0]]), "count": len(group)}
        sheets.append(sheet | {"cards": [card_of[row] for row in chosen]})
    places = _on_a_plane(vectors).round(3).tolist()
    points = [[*place, int(clusters[rows[n]]), card_of.get(n)] for n, place in enumerate(places)]
    return {"sheets": sheets, "points": points, "count": len(groups), "samples": len(clusters)}


def _read(entry: Clusters, dataset: DatasetReader, samples: list[SampleRef]) -> tuple[Array, Array]:
    """Return the unit vectors of samples that come shard by shard, and whether each is kept."""
    by_shard, vectors, is_kept = defaultdict(list), [], []
    for name, key in samples:
        by_shard[name].append(key)
    for name, keys in by_shard.items():
        with dataset.open(name) as shard:
            shard.only_keys = pa.array(keys, pa.string())
            for kept in map(shard.kept_sample, keys):
                vectors.append(kept.array(entry.column))
                is_kept.append(kept.decision.status == "kept")
    return unit_length(np.stack(vectors)), np.array(is_kept)


def _on_a_plane(vectors: Array) -> Array:
    """Project onto the two directions in which the vectors differ most, each scaled from 0 to 1."""
    centred = vectors - vectors.mean(axis=0)
    flat = centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T
    flat = np.pad(flat, ((0, 0), (0, 2 - flat.shape[1])))
    return np.asarray((flat - flat.min(axis=0)) / np.maximum(np.ptp(flat, axis=0), 1e-9))
