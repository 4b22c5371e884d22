"""Writes the README of a Hugging Face dataset: where its splits are, and how it was made."""

import json
import re
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import yaml

from embedding_assets.core.errors import reason_code
from embedding_assets.core.references import ArrayRef
from embedding_assets.exports.base import Origin
from embedding_assets.store.reader import ShardReader

_COMMIT_DIGITS = 40
"""The length of a commit on the hub. The digest of a folder or a plugin is shorter."""


def facts_for_the_card(shard: ShardReader, origin: Origin) -> dict[str, Any]:
    """Return one shard's model commits and outcome counts, which `Card` combines."""
    outcomes = Counter((d.status, reason_code(d.reason)) for d in shard.decisions.values())
    commits = {}
    for column in origin.models:
        reader = shard.column(column)
        for item in islice((item for item in reader.all_items() if item.state == "done"), 1):
            commits[str(column)] = reader.info(item)["commit"]
    return {"commits": commits, "outcomes": [(*outcome, n) for outcome, n in outcomes.items()]}


class Card:
    """The dataset card of a `huggingface` export: its splits, models, filters and counts.

    The card holds no value from the source or from a list file, and no local path. It has no
    timestamp, so the same dataset always has the same card.
    """

    def __init__(
        self, origin: Origin, arrays: Mapping[str, ArrayRef], shards: Sequence[Mapping[str, Any]]
    ) -> None:
        """`shards` holds the result of `facts_for_the_card` for each shard."""
        self._origin, self._arrays = origin, arrays
        commits = ChainMap(*(facts["commits"] for facts in shards))
        self._commits = {column: commits.get(str(column), "") for column in origin.models}
        self._outcomes: Counter[tuple[str, str]] = Counter()
        for status, code, count in (outcome for facts in shards for outcome in facts["outcomes"]):
            self._outcomes[status, code] += count

    def text(self, splits: Mapping[str, int]) -> str:
        """Return the card as Markdown. `splits` gives each split's number of exported samples."""
        files = [{"split": name, "path": f"data/{name}-*.parquet"} for name in splits]
        front = {
            "pretty_name": self._origin.name,
            "tags": ["embeddings"],
            "configs": [{"config_name": "default", "data_files": files}],
        }
        lines = ["---", yaml.safe_dump(front, sort_keys=False) + "---", *self._body(splits)]
        return "\n".join(lines) + "\n"

    def _body(self, splits: Mapping[str, int]) -> Iterator[str]:
        origin = self._origin
        yield f"\n# {_plain(origin.name)}\n"
        yield f"{sum(splits.values()):,} samples, embedded and filtered with embedding-assets."
        yield from _section("Splits", ["Split", "Samples"], splits.items())
        if origin.splits and origin.splits.column is not None:
            yield f"\nThey come from the source's column {_plain(origin.splits.column)}."
        elif origin.splits:
            shares = ", ".join(f"{_plain(name)} {share:g}" for name, share in origin.splits.shares)
            hashed = _plain(origin.splits.by or "key")
            yield f"\nBy a hash of the {hashed}, with seed {origin.splits.seed}: {shares}."
        models = [
            (
                column,
                ", ".join(name for name, ref in self._arrays.items() if ref.column == column),
                model
                if len(self._commits.get(column, "")) == _COMMIT_DIGITS
                else "a local model"
                if model
                else "precomputed",
                self._commits.get(column, ""),
            )
            for column, model in origin.models.items()
        ]
        yield from _section("Models", ["Column", "Feature", "Model", "Commit"], models)
        filters = [
            (name, *rest, json.dumps(options, ensure_ascii=False), self._outcomes["filtered", name])
            for name, *rest, options in origin.filters
        ]
        yield from _section("Filters", ["Filter", "Kind", "Options", "Dropped"], filters)
        order = sorted(self._outcomes, key=lambda outcome: (outcome[0] != "kept", outcome))
        outcomes = [(*outcome, self._outcomes[outcome]) for outcome in order]
        total = ("in the source", "", self._outcomes.total())
        yield from _section("Counts", ["Outcome", "Reason", "Samples"], [total, *outcomes])


def _section(title: str, header: list[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    cells = [[f"{v:,}" if isinstance(v, int) else _plain(str(v)) for v in row] for row in rows]
    if cells:
        yield f"\n## {title}\n"
        yield from (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *cells))


def _plain(text: str) -> str:
    """Escape text for Markdown, on one line. An underscore inside a word needs no escape."""
    markup = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, r"\\\g<0>", " ".join(text.split()))
