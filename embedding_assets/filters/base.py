"""The base classes of filters. Gates run first, then sample filters, then dataset filters."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from embedding_assets.core.digests import bumped_versions
from embedding_assets.core.hashes import hashes_of
from embedding_assets.core.options import Name, Options
from embedding_assets.core.references import ColumnName, Reference
from embedding_assets.core.sample import Array, Sample
from embedding_assets.core.splits import group_name
from embedding_assets.store.census import Census
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import DatasetReader, ImageHeader, KeptSample, ShardReader

Decider: TypeAlias = Callable[[Decision], None]
"""Scores one sample that is kept so far, and may reject it or some of its captions."""


class Mention(NamedTuple):
    """A filter option that names a field or an earlier filter's score.

    If `name` is None, the pipeline only needs to have some field of that kind.
    """

    option: str
    what: Literal["text field", "image field", "video field", "image or video field", "score"]
    name: str | None


class FilterContext(Protocol):
    """Gives a filter its inputs other than stored arrays: local files, hub files and text
    vectors."""

    @property
    def base(self) -> Path:
        """The pipeline file's folder."""

    def hub_commit(self, model: str, revision: str | None, name: str) -> str:
        """Return the store's pinned commit of a repository, which must have the file `name`."""

    def hub_file(self, model: str, commit: str, name: str) -> Path:
        """Return the local path of a file from the hub, downloading it if needed."""

    def corrections(self, column: ColumnName, text: str) -> list[str]:
        """Return the names of the corrections that change this text's vector for `column`."""

    def text_vectors(self, column: ColumnName, texts: Sequence[str]) -> Array:
        """Encode texts into the vector space of `column`, with the shape (texts, width).

        A model is loaded only for a text that has not been encoded before.
        """


class Filter(Options):
    """The base of every filter: its name, what it reads, and how it describes its rule."""

    code_version: ClassVar[int] = 1
    """Raised by hand when a change to the code changes the decisions."""
    scores_kept_samples: ClassVar[bool] = True
    """Whether the samples that it keeps have a score, which exports then give a column."""

    kind: str
    """Which kind of filter this is."""
    name: Name | None = None
    """The name of the filter's score and reason. By default it is the kind, so two filters of one
    kind need names."""

    @property
    def label(self) -> str:
        return self.name or self.kind

    @property
    def cut(self) -> float | None:
        """The score that separates kept from filtered, to mark on a histogram."""
        return None

    @property
    def keeps_above(self) -> bool:
        """Whether the scores above `cut` are the ones that are kept."""
        return True

    @property
    def cut_alone_decides(self) -> bool:
        """Whether `cut` is the only limit. If not, a sample that passes it may still be dropped."""
        return True

    @property
    def rule(self) -> str:
        """A few words that say what the filter keeps. Empty if the filter only scores."""
        side = "above" if self.keeps_above else "up to"
        return "" if self.cut is None else f"scores {side} {self.cut:g}"

    def fingerprint(self) -> object:
        """Return everything in the options and the code that shapes its decisions."""
        return self.settings() | bumped_versions(code_version=self.code_version)

    def public_options(self) -> dict[str, Any]:
        """Return the options that may be published: numbers, fixed choices, names of columns."""
        names = {reference.option_path[0] for reference in self.references()}
        names |= {mention.option for mention in self.mentions()} - {"images"}
        names |= {*self.source_columns(), "measure", "keep", "action", "best", "unit"}
        return {
            option: value
            for option, value in self.settings("kind", "name").items()
            if option in names or isinstance(value, int | float)
        }

    def references(self) -> list[Reference]:
        """Return the encoder outputs that it reads."""
        return []

    def mentions(self) -> list[Mention]:
        """Return the fields and scores that it reads.

        They are checked when the pipeline file loads. A gate that mentions a generated text also
        runs after its captioner.
        """
        return []

    def locate_files(self, base: Path) -> None:
        """Find the list files that the options name, from the pipeline file's folder."""

    def list_digests(self) -> list[str]:
        """Return the current digests of the filter's list files."""
        return []

    def source_columns(self) -> dict[str, str]:
        """Return the source columns and clusters that the filter reads, by option name."""
        return {}

    def outside_inputs(self, context: FilterContext) -> object:
        """Return a digest of what affects the decisions, other than options and stored arrays."""
        return None


class Gate(Filter):
    """A filter that decides before any model runs, from texts, media headers or the source row.

    A gate that gives no score sets `scores_kept_samples` to False.
    """

    reads_the_row: ClassVar[bool] = False
    """Set it if `admit` reads `sample.row`, so that an edited row makes the encoders stale."""

    @abstractmethod
    def admit(self, sample: Sample, headers: Mapping[str, ImageHeader], decision: Decision) -> None:
        """Check one sample, and record any scores and rejection in `decision`.

        To drop single texts, narrow `decision.captions[field]`, and reject the sample if none is
        left. Several stages call this, so it must change nothing but `decision`. `headers` holds
        the image fields whose size is known, and is empty before a download.
        """


class SampleFilter(Filter):
    """Decides from a sample's own arrays."""

    @abstractmethod
    def decider(self, shard: ShardReader, context: FilterContext) -> Decider: ...


class Verdicts(NamedTuple):
    """The samples that a dataset filter drops, each as its position in the census."""

    dropped: Array
    """The positions of the dropped samples, sorted."""
    originals: Array
    """For each dropped sample, the position of the sample that is kept instead, or -1."""
    details: Array
    """For each dropped sample, a number that is passed back to the filter's `drop`."""
    clusters: Array | None = None
    """Every sample's cluster, if the filter finds clusters. A sample dropped earlier has -1."""

    @classmethod
    def dropping(cls, dropped: Array) -> "Verdicts":
        """Return the verdicts of a filter that names no other sample and gives no number."""
        return cls(dropped, np.broadcast_to(-1, len(dropped)), np.broadcast_to(0.0, len(dropped)))


class Population(NamedTuple):
    """The input of one dataset filter: every sample that the `selection` stage kept."""

    census: Census
    label: str
    is_kept: Array
    """For each sample, whether the earlier dataset filters have kept it."""
    dataset: DatasetReader
    device: str
    """The value of `compute.device`."""
    check: Callable[[], None]
    """Raises if the run has been asked to stop."""
    clusters: Mapping[str, Array]
    """Every sample's cluster under each earlier `clusters` filter, by the filter's name."""

    def groups(self, name: str) -> Array:
        """Return a number for each sample's group: its cluster, or else its `group_trait`."""
        return self.clusters[name] if name in self.clusters else self.column("group", np.uint64)

    def column(self, name: str, dtype: type) -> Array:
        """Return one of the filter's `traits`, for all samples."""
        return self.census.columns(**{f"{self.label}/{name}": dtype})[0]

    def take(self, positions: Array, *names: str) -> pa.Table:
        """Return the `key` and the named `traits` of the samples at `positions`."""
        table = self.census.take(positions, "key", *(f"{self.label}/{name}" for name in names))
        return table.rename_columns(["key", *names])


class DatasetFilter(Filter):
    """Decides only after seeing every shard. What it needs of a shard is kept in a census."""

    def add_score(self, kept: KeptSample) -> None:
        """Give a score to a sample that has reached the filter."""

    @abstractmethod
    def traits(self, samples: Sequence[KeptSample]) -> dict[str, Array]:
        """Return the numbers that `judge` needs, as named arrays, for the samples of one shard."""

    @abstractmethod
    def judge(self, population: Population) -> Verdicts:
        """Decide which samples to drop. The result must not depend on the order of the shards."""

    @abstractmethod
    def drop(self, decision: Decision, original: str, detail: float) -> None:
        """Record one verdict in a sample's decision. `original` is the key kept in its place."""


def group_trait(samples: Sequence[KeptSample], column: str | None) -> dict[str, Array]:
    """Return the trait that is equal for samples with the same value in a source column."""
    if column is None:
        return {}
    return {"group": hashes_of(group_name(kept.sample.row.get(column)) for kept in samples)}


def split_by_group(rows: Array, groups: Array) -> list[Array]:
    """Divide positions by the group of each. They keep their order within a group."""
    order = np.argsort(own := groups[rows], kind="stable")
    return np.split(rows[order], np.flatnonzero(np.diff(own[order])) + 1)


def unit_length(vectors: Array) -> Array:
    wide = vectors.astype(np.float64)
    return np.asarray(wide / np.maximum(np.linalg.norm(wide, axis=-1, keepdims=True), 1e-30))
