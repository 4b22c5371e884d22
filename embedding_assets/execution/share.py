"""Which shards a call asks for."""

import re
from dataclasses import dataclass

from embedding_assets.core.errors import PipelineError


def pick_shards(wanted: str | None, shards: list[str]) -> list[str]:
    if wanted is None:
        return shards
    if not (found := re.fullmatch(r"([0-9]+)(?:\.\.\.([0-9]+))?", wanted)):
        raise PipelineError(f"{wanted!r} is not a range of shards. Write `3` or `0...9`.")
    first, last = int(found[1]), int(found[2] or found[1])
    if not first <= last < len(shards):
        raise PipelineError(
            f"There are no shards {wanted}. Choose a range within {shards[0]}...{shards[-1]}."
        )
    return shards[first : last + 1]


@dataclass(frozen=True)
class ArrayJob:
    """One job of an array. It takes the shards whose number is `offset` modulo `count`."""

    offset: int
    count: int
    shards: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.offset < self.count:
            raise PipelineError(
                f"--job-offset counts from 0 and must be below --job-count ({self.count}), not "
                f"{self.offset}."
            )

    def pick(self, shards: list[str]) -> list[str]:
        return [s for s in pick_shards(self.shards, shards) if int(s) % self.count == self.offset]
