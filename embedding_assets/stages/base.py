"""A stage: one asset's work, checked and done one partition at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeAlias

from embedding_assets.compute.clock import Clock
from embedding_assets.core.digests import digest_of
from embedding_assets.core.references import ColumnName
from embedding_assets.stages.shard import Shard
from embedding_assets.store.column_update import Rows
from embedding_assets.store.reader import DatasetReader

WHOLE = "all"
"""The one partition of a stage that spans shards. Other stages have one for each shard."""


class Table(Enum):
    DOWNLOADS = auto()
    MANIFEST = auto()
    PREPROCESSED = auto()
    SELECTION = auto()
    FILTERED = auto()
    """The decisions after the last filter."""


Product: TypeAlias = Table | ColumnName
"""What one stage writes and others read. The graph's shape follows from these."""


def _ignore(*_: object) -> None:
    pass


@dataclass
class BuildStats:
    """What a stage reports while it builds one partition, and what it shares with later ones."""

    progress: Callable[[int, int], None] = _ignore
    """Like `check`, it raises once the run is to stop."""
    warn: Callable[[str], None] = _ignore
    check: Callable[[], None] = _ignore
    upcoming: Sequence["Stage"] = ()
    """The stages that this process will take the shard through next."""
    clock: Clock = field(default_factory=Clock)
    rows: dict[ColumnName, Rows] = field(default_factory=dict)
    done: int = 0
    """Images hashed or decoded, samples decided, or files written and removed."""
    servers: set[int] = field(default_factory=set)
    """The numbers of the model servers that worked on it."""
    by_shard: Mapping[str, str] = field(default_factory=dict)
    """For a stage that spans shards, the digest of what it reads of each."""

    def figures(self) -> "BuildStats":
        """What is kept after the build, and may pass to another process."""
        return BuildStats(clock=self.clock, rows=self.rows, done=self.done, servers=self.servers)


class Stage(ABC):
    uses_model = False
    description: str
    formats: tuple[str, ...]
    """What it stores or runs on, as Dagster's kinds."""
    spans_shards = False
    upstream: Sequence["Stage"] = ()
    """The stages that write what it reads, in that order. The graph sets this."""

    def __init__(
        self,
        name: str,
        dataset: DatasetReader,
        reads: Iterable[Product],
        writes: Iterable[Product] = (),
        fields: Iterable[str] = (),
    ) -> None:
        """The order of `reads` is part of stored digests. It sees a field that a column backs only
        if that is among `fields`, so it can never read what it does not wait for."""
        self.name = name
        """The asset's key, without the pipeline's name."""
        self.store, named = dataset.store, set(fields)
        seen = [f for f in dataset.fields.values() if f.column is None or f.name in named]
        self.dataset = DatasetReader(self.store, seen, dataset.read_image, dataset.open_large)
        self.reads, self.writes = [*reads, *(f.column for f in seen if f.column)], list(writes)

    @abstractmethod
    def settings(self) -> object:
        """All in the pipeline file that shapes the output. It touches no file."""

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str | None:
        """The digest of what the output must be made from; None if the scan has not given it."""
        return digest_of(self.settings(), upstream_versions)

    @abstractmethod
    def version(self, partition: str, inputs: str) -> str | None:
        """The stored output's data version, if it is whole and was made from `inputs`."""

    def part_version(self, shard: str) -> str | None:
        """Of a stage that spans shards and feeds per-shard ones: the version of a shard's part."""
        return None

    @abstractmethod
    def build(self, shard: Shard, inputs: str, stats: BuildStats) -> None:
        """Write the shard's output, and record in it that it was made from `inputs`."""

    @abstractmethod
    def metadata(self, partition: str) -> dict[str, Any]:
        """For people: counts and names that describe a partition that is up to date."""
