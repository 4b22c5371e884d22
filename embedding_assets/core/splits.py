"""Assigns samples to splits, such as `train` and `val`.

A sample's split follows from its key, source row or cluster, so it is never stored.
"""

import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Self

import xxhash
from pydantic import Field, model_validator

from embedding_assets.core.errors import unknown
from embedding_assets.core.options import Name, Options, invalid
from embedding_assets.core.sample import Sample

_FORMS = "Write shares, as in `{train: 0.9, val: 0.1}`, or `{column: NAME}` for a source column."


class Splits(Options):
    """Puts each sample into a split.

    Give each split's share, as in `{train: 0.9, val: 0.1}`, or name a source column, as in
    `{column: split}`.
    """

    shares: tuple[tuple[Name, float], ...] = ()
    """In the order of the file. Each split takes the next stretch of the hash's range."""
    seed: Annotated[int, Field(ge=0, lt=1 << 64)] = 0
    """Another seed gives another draw."""
    by: str | None = None
    """A source column, or the name of a `clusters` filter. Samples with the same value stay in one
    split. A sample with a blank value is a group of its own."""
    column: str | None = None
    """A source column that names each sample's split. A sample with a blank value is in no
    split."""

    @classmethod
    def parse(cls, data: Any) -> Self:
        if not isinstance(data, Mapping):
            raise invalid(_FORMS)
        options = {name: data[name] for name in ("seed", "by", "column") if name in data}
        shares = [(name, share) for name, share in data.items() if name not in options]
        for name, share in shares:
            if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 1:
                raise invalid(
                    f"{share!r} is not a share above 0 and up to 1. Beside the shares, `splits` "
                    "takes `seed`, `by` and `column`.",
                    str(name),
                )
        return cls.model_validate({"shares": [(n, float(s)) for n, s in shares], **options})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.column is not None:
            if self.shares or self.seed or self.by is not None:
                raise invalid(
                    "`column` names each sample's split, so it takes no shares, `seed` or `by`. To "
                    "keep the samples of a group together, write `by` in its place."
                )
        elif not self.shares:
            raise invalid(_FORMS)
        elif not math.isclose(total := sum(share for _, share in self.shares), 1, abs_tol=1e-6):
            raise invalid(f"the shares add up to {total:g}. Make them add up to 1.")
        return self

    @property
    def names(self) -> list[str] | None:
        """The names of the splits, or None if they come from a source column."""
        return [name for name, _ in self.shares] or None

    @property
    def source_column(self) -> str | None:
        return None if self.is_by_cluster else self.by if self.column is None else self.column

    @cached_property
    def is_by_cluster(self) -> bool:
        return False

    def follow_clusters(self) -> None:
        """Treat `by` as the name of a `clusters` filter, not of a source column."""
        vars(self)["is_by_cluster"] = True

    def of(self, key: str, row: Mapping[str, Any]) -> str:
        """Return the name of a sample's split.

        A sample with a blank `column` value is in no split. One with a blank `by` value is a group
        of its own.
        """
        column = self.source_column
        value = "" if column is None else group_name(row.get(column))
        return self._of_group(value or key) if self.column is None else value

    def _of_group(self, group: str) -> str:
        """Return the split that a group's name hashes to."""
        point = xxhash.xxh3_64_intdigest(group.encode(), self.seed) / (1 << 64)
        for name, share in self.shares:
            if (point := point - share) < 0:
                return name
        return self.shares[-1][0]

    def of_cluster(self, key: str, cluster: float | None) -> str:
        return self._of_group(group_name(cluster) or key)

    def of_sample(self, sample: Sample, scores: Mapping[str, Sequence[float | None]]) -> str:
        """Return a sample's split. `scores` come from its decision, and hold its clusters."""
        if self.is_by_cluster:
            return self.of_cluster(sample.key, scores.get(f"{self.by}/", [None])[0])
        return self.of(sample.key, {} if self.source_column is None else sample.row)


def split_problem(splits: Splits | None, name: str) -> str:
    """Return why the pipeline file rules out a split of this name, or empty if it does not."""
    if splits is None:
        return f"the pipeline file has no `splits`. {_FORMS}"
    return "" if name in (splits.names or [name]) else unknown("split", name, splits.names or ())


def group_name(value: object) -> str:
    """Normalize a cell to the name of its group.

    7, 7.0 and " 7" give one name, because a table that is saved again may hold any of them.
    """
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else json.dumps(value, sort_keys=True)
