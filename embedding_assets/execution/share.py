"""Picks the shards that one job builds."""

import re
from dataclasses import dataclass

from embedding_assets.core.errors import PipelineError


@dataclass(frozen=True)
class Share:
    """Selects the shards of one job: all of them, a range, or a job array's share.

    A job of an array takes the shards whose number is `job_offset` modulo `job_count`.
    """

    shards: str | None = None
    """One shard or a range, such as `3` or `0...9`. None means all shards."""
    job_offset: int | None = None
    job_count: int | None = None

    def __post_init__(self) -> None:
        if (self.job_offset is None) != (self.job_count is None):
            raise PipelineError("--job-offset and --job-count go together. Give both.")
        if self.is_array_job and self.job_offset not in range(self.job_count or 0):
            raise PipelineError(
                f"--job-offset counts from 0 and must be below --job-count ({self.job_count}), not "
                f"{self.job_offset}."
            )

    @property
    def is_array_job(self) -> bool:
        return self.job_count is not None

    def pick(self, shards: list[str]) -> list[str]:
        if self.shards is not None:
            if not (found := re.fullmatch(r"([0-9]+)(?:\.\.\.([0-9]+))?", self.shards)):
                raise PipelineError(
                    f"{self.shards!r} is not a range of shards. Write `3` or `0...9`."
                )
            first, last = int(found[1]), int(found[2] or found[1])
            if not first <= last < len(shards):
                raise PipelineError(
                    f"--shards {self.shards} is out of range. Choose a range within "
                    f"{shards[0]}...{shards[-1]}."
                )
            shards = shards[first : last + 1]
        return [s for s in shards if int(s) % (self.job_count or 1) == (self.job_offset or 0)]


EVERYTHING = Share()
