"""The base class of all stages. A stage checks and builds one asset, a partition at a time."""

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
    """Names the outputs of stages, other than the stored columns of encoders."""

    DOWNLOADS = auto()
    MANIFEST = auto()
    PREPROCESSED = auto()
    SELECTION = auto()
    FILTERED = auto()
    """The decisions after the last filter."""


Product: TypeAlias = Table | ColumnName
"""An output that one stage writes and others read. The graph's edges follow from these."""


def _ignore(*_: object) -> None:
    pass


@dataclass
class BuildStats:
    """The callbacks, counters and context that a stage is given to build one partition."""

    progress: Callable[[int, int], None] = _ignore
    """Takes the counts of finished and total steps. Like `check`, it raises once the run is to
    stop."""
    warn: Callable[[str], None] = _ignore
    check: Callable[[], None] = _ignore
    upcoming: Sequence["Stage"] = ()
    """The stages that this process will take the shard through next."""
    clock: Clock = field(default_factory=Clock)
    rows: dict[ColumnName, Rows] = field(default_factory=dict)
    done: int = 0
    """The number of images hashed or decoded, samples decided, or files written and removed."""
    servers: set[int] = field(default_factory=set)
    """The numbers of the model servers that worked on the partition."""
    by_shard: Mapping[str, str] = field(default_factory=dict)
    """For a stage that spans shards, the digest of what the stage reads from each shard."""

    def figures(self) -> "BuildStats":
        """Return a copy with only the timings and counters, which can be sent to another
        process."""
        return BuildStats(clock=self.clock, rows=self.rows, done=self.done, servers=self.servers)


class Stage(ABC):
    """One step of a pipeline, which checks whether a partition is fresh and builds it if not."""

    uses_model = False
    description: str
    formats: tuple[str, ...]
    """The file formats and libraries that the stage uses. Dagster shows them as the asset's
    kinds."""
    spans_shards = False
    upstream: Sequence["Stage"] = ()
    """The stages that write what this stage reads, in the order of `reads`. The graph sets this."""

    def __init__(
        self,
        name: str,
        dataset: DatasetReader,
        reads: Iterable[Product],
        writes: Iterable[Product] = (),
        fields: Iterable[str] = (),
    ) -> None:
        """Declare what the stage reads and writes. The order of `reads` is part of stored digests.

        A field that a stored column backs is visible only if `fields` names it, so a stage can
        never read an output that it does not wait for.
        """
        self.name = name
        """The asset's key, without the pipeline's name."""
        self.store, named = dataset.store, set(fields)
        seen = [f for f in dataset.fields.values() if f.column is None or f.name in named]
        self.dataset = DatasetReader(self.store, seen, dataset.read_image, dataset.open_large)
        self.reads, self.writes = [*reads, *(f.column for f in seen if f.column)], list(writes)

    @abstractmethod
    def settings(self) -> object:
        """Return everything in the pipeline file that shapes the output, without touching a
        file."""

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str | None:
        """Return the digest of the partition's inputs, or None if the scan has not listed it."""
        return digest_of(self.settings(), upstream_versions)

    @abstractmethod
    def version(self, partition: str, inputs: str) -> str | None:
        """Return the stored output's data version, or None unless it is whole and made from
        `inputs`."""

    def part_version(self, shard: str) -> str | None:
        """Return the version of one shard's part of the output.

        Only a stage that spans shards and feeds per-shard stages has such parts.
        """
        return None

    @abstractmethod
    def build(self, shard: Shard, inputs: str, stats: BuildStats) -> None:
        """Write the shard's output, and record in it that it was made from `inputs`."""

    @abstractmethod
    def metadata(self, partition: str) -> dict[str, Any]:
        """Return the counts and names that describe an up-to-date partition to people."""
