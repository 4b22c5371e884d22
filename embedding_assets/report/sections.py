"""Builds the report's data on the funnel, the filters and the failures, for the page's script."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.execution.split_copies import SplitCopies
from embedding_assets.filters.exclude import Exclude
from embedding_assets.report.cards import MOST_CARDS, Cards
from embedding_assets.report.findings import Findings, SampleRef
from embedding_assets.report.slider import slider

ShardsOf = Callable[[pa.Array], dict[str, list[str]]]
"""Sorts keys into their shards."""

_MOST_REASONS = 30
_MOST_GROUPS = 24
_COPIES_SHOWN = 4


def sections(findings: Findings, cards: Cards, shards_of: ShardsOf) -> dict[str, Any]:
    losses = sorted(findings.losses.items(), key=lambda entry: (entry[0].step, -entry[1]))
    labels = [entry.label for entry in findings.filters]
    others = [(loss, count) for loss, count in losses if loss.code not in labels]
    failures = [
        {
            **loss._asdict(),
            "count": count,
            "cards": [cards.add(sample) for sample in findings.examples[loss]],
        }
        for loss, count in sorted(others, key=lambda entry: -entry[1])[:_MOST_REASONS]
    ]
    filters: list[dict[str, Any]] = []
    for step, (entry, scores) in enumerate(zip(findings.filters, findings.scores, strict=True)):
        dropped = sum(n for loss, n in losses if (loss.step, loss.code) == (step, entry.label))
        filters.append(
            {
                "name": entry.label,
                "kind": entry.kind,
                "options": entry.settings("kind", "name"),
                "reached": findings.samples - sum(n for loss, n in losses if loss.step < step),
                "dropped": dropped,
                "last": step == len(labels) - 1,
                "groupCount": pc.count_distinct(findings.copies[step][1].keys()).as_py(),
                "groups": _groups(findings, step, cards, shards_of),
                "otherCount": dropped - scores.dropped * (not isinstance(entry, Exclude)),
                "others": [cards.add(sample, entry) for sample in scores.others],
            }
        )
    allowance = max(0, MOST_CARDS - len(cards.cards)) // max(1, len(filters))
    for section, entry, scores in zip(filters, findings.filters, findings.scores, strict=True):
        counts = section["reached"], section["otherCount"]
        section["slider"] = slider(entry, scores, *counts, cards, allowance)
    return {
        "samples": findings.samples,
        "losses": [{**loss._asdict(), "count": count} for loss, count in losses],
        "filters": filters,
        "failures": failures,
        "failureCount": len(others),
    }


def across_splits(copies: SplitCopies, cards: Cards) -> dict[str, Any]:
    pairs = [
        {
            "cards": [cards.add(SampleRef(member.shard, member.key)) for member in members],
            "splits": [member.split[:50] for member in members],
            "cosine": cosine,
        }
        for *members, cosine in copies.examples
    ]
    return {"text": str(copies), "count": copies.count, "pairs": pairs}


def _groups(
    findings: Findings, step: int, cards: Cards, shards_of: ShardsOf
) -> list[dict[str, Any]]:
    """Return the largest groups of copies, each with its kept sample and some of the copies."""
    copies, originals = findings.copies[step][0], findings.copies[step][1].keys()
    if not len(originals):
        return []
    most = _MOST_GROUPS // sum(len(own.keys()) > 0 for own, _ in findings.copies)
    sizes = pa.Table.from_struct_array(pc.value_counts(originals))
    largest = sizes.sort_by([("counts", "descending"), ("values", "ascending")])[:most]
    found = shards_of(largest["values"].combine_chunks())
    shard_of = {key: shard for shard, keys in found.items() for key in keys}
    return [
        {
            "kept": cards.add(SampleRef(shard_of[key], key)),
            "copies": [
                cards.add(copies[number])
                for number in np.flatnonzero(pc.equal(originals, key))[:_COPIES_SHOWN].tolist()
            ],
            "count": count,
        }
        for key, count in zip(*largest.to_pydict().values(), strict=True)
    ]
