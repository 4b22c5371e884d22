"""A stage: one asset's worth of work, judged and done one partition at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from embedding_assets.compute.clock import Clock
from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.pipeline.pipeline import Workspace
from embedding_assets.store import tables
from embedding_assets.store.columns import Rows
from embedding_assets.store.locations import Location
from embedding_assets.store.tables import Header

WHOLE = "all"
"""The one partition of a stage that spans shards. Other stages have a partition for each shard."""


def _ignore(*_: object) -> None:
    pass


@dataclass
class BuildStats:
    """What a stage reports while it builds one partition."""

    progress: Callable[[int, int], None] = _ignore
    warn: Callable[[str], None] = _ignore
    clock: Clock = field(default_factory=Clock)
    rows: dict[str, Rows] = field(default_factory=dict)
    """Per column of an encoder."""
    done: int = 0
    """Images hashed or decoded, samples judged, or files written and removed."""


class Stage(ABC):
    uses_model: ClassVar[bool] = False
    formats: tuple[str, ...]
    """What it stores or runs on, as Dagster's kinds."""
    spans_shards = False

    def __init__(self, workspace: Workspace, name: str, upstream: Sequence["Stage"]) -> None:
        self.workspace, self.store, self.spec = workspace, workspace.store, workspace.spec
        self.name = name
        """The asset's key, without the pipeline's name."""
        self.upstream = tuple(upstream)

    @property
    @abstractmethod
    def description(self) -> str: ...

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
    def build(self, partition: str, inputs: str, work: BuildStats) -> None: ...

    @abstractmethod
    def facts(self, partition: str) -> dict[str, Any]:
        """Counts and names that describe a partition that is up to date."""


def version_of(path: Location, inputs: str) -> str | None:
    header = tables.read_header(path)
    return header.version if header is not None and header.inputs == inputs else None


def header_of(path: Location) -> Header:
    header = tables.read_header(path)
    if header is None:
        raise DamagedFileError(path)
    return header
