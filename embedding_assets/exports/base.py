"""The base class of all exports, and the types that describe their inputs and files.

`destination.py` handles ledgers, clashes with other files, and crashes.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Literal, NamedTuple, Self

import pyarrow as pa

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import SampleError
from embedding_assets.core.options import Options
from embedding_assets.core.references import ArrayRef, ColumnName, Reference
from embedding_assets.core.sample import Array, Sample
from embedding_assets.core.splits import Splits
from embedding_assets.store.fields import Field
from embedding_assets.store.ledger import Entry
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import DatasetReader, KeptSample, ShardReader
from embedding_assets.store.samples import SourceFacts

_PLACEMENT = "existing", "path", "repack", "split"
"""The options that decide which file a sample goes into, but not what is written for it."""


class Existing(NamedTuple):
    """The file that is about to be replaced. `entry` is None if we did not write it."""

    path: Location
    entry: Entry | None


class TableRows(NamedTuple):
    """The rows that a table should hold, for an export that updates its table in place."""

    schema: pa.Schema
    digests: Array
    """A digest of each row's whole content."""
    at: Callable[[Array], Iterator[pa.Table]]
    """Yields the rows at some sorted positions, in tables of bounded size."""


class Output(NamedTuple):
    """A file that an export should have. It is written only if `content` differs from the ledger.

    An empty `content` marks a file to remove: one that we wrote, but that the ledger does not list.
    """

    path: str
    content: str
    write: Callable[[BinaryIO, Existing | None], None]
    samples: int = 1
    basis: str = ""
    parts: Sequence[str] = ()
    rivals: Sequence[str] = ()
    """Other files that a trainer could mistake for this one. Each counts as a clash."""
    expect: Callable[[Path], None] = lambda scratch: None
    """Called with a scratch folder on every output that will be written, before any is written."""
    may_replace: Callable[[Location], bool] = lambda file: True
    """Whether the file may be replaced, checked again just before the rename. If not, the file is
    the user's, and is left with a warning."""
    rows: TableRows | None = None
    """The table's rows, used instead of `write` if the destination is a table."""


class Origin(NamedTuple):
    """Describes how the dataset is made, from the pipeline file and the scan."""

    name: str
    has_images: bool
    models: Mapping[ColumnName, str]
    filters: Sequence[tuple[str, str, Mapping[str, Any]]]
    """For each filter: its name, its kind, and the options that may be published."""
    splits: Splits | None
    source: SourceFacts
    chunks: Mapping[str, str]
    """For each field of chunks, the field that it is cut from."""
    optional: Sequence[str]
    """The fields that a kept sample may lack."""
    sparse_scores: Sequence[str]
    """The filters that give a score to some kept samples, but perhaps not to all."""
    fields: Sequence[Field]

    @property
    def clips(self) -> dict[str, str]:
        """For each field of clips, the field that it is cut from."""
        return {f.name: f.file_field for f in self.fields if f.file_field != f.name}

    @property
    def clusters(self) -> list[str]:
        """The names of the `clusters` filters, whose scores are the clusters' numbers."""
        return [name for name, kind, _ in self.filters if kind == "clusters"]

    @property
    def videos(self) -> list[str]:
        return [field.name for field in self.fields if field.modality == "video"]


@dataclass(frozen=True)
class Scope:
    """The samples that an export is asked to write: one shard's, or all with `spans_shards`."""

    dataset: DatasetReader
    shard: str
    folder: Location
    ledger: Mapping[str, Entry]
    origin: Origin
    split: str | None
    memo: dict[str, Any] = field(default_factory=dict)
    """A cache in which the export keeps what it would otherwise recompute for each shard."""
    check: Callable[[], None] = lambda: None
    """Raises if the run has been asked to stop."""
    shard_inputs: Mapping[str, str] = field(default_factory=dict)
    """For each shard, a digest of everything that its exported samples depend on, if known."""
    per: str | None = None
    """The field whose items each get a row. A sample with no such item is left out."""

    def kept(self, shard: str | None = None) -> list[KeptSample]:
        """Return a shard's kept samples that belong in the export. The default is this shard."""
        return self.kept_in(self.dataset.shard(shard or self.shard))

    def kept_in(self, shard: ShardReader) -> list[KeptSample]:
        return list(filter(self._belongs, shard.kept()))

    def all_kept(self) -> Iterator[KeptSample]:
        """Iterate over the kept samples that belong in the export, one shard at a time."""
        return filter(self._belongs, self.dataset.kept())

    def split_of(self, kept: KeptSample) -> str:
        splits = self.origin.splits
        return splits.of_sample(kept.sample, kept.decision.scores) if splits else ""

    def _belongs(self, kept: KeptSample) -> bool:
        if self.per is not None and not kept.decision.captions[self.per]:
            return False
        return self.split is None or self.split_of(kept) == self.split


class Export(Options):
    """The base of every export: it says which files there should be, and how to write each one."""

    code_version: ClassVar[int] = 1
    """Raised by hand when a change to the code changes the files."""
    summary: ClassVar[str]
    """What the files are, for the asset's description."""
    file_format: ClassVar[str]
    holds_images: ClassVar[bool] = False
    describes_pipeline: ClassVar[bool] = False
    """Its files then follow every column and filter, also those that it does not name."""
    needs: ClassVar[tuple[str, ...]] = ()
    """The arrays that each column under `arrays` must have."""
    index: ClassVar[str | None] = None
    """A JSON file to keep in the folder, with each file's number of samples."""

    kind: str
    """Which kind of export this is."""
    existing: Literal["refuse", "replace"] = "refuse"
    """What to do about a file that the export did not write, but that is in its way. `refuse` stops
    the run, and `replace` overwrites or deletes the file."""
    split: str | None = None
    """Write only the samples of this split."""

    @property
    def folder(self) -> str | None:
        """The folder of the files, from the `path` option. None means beside the images."""
        return getattr(self, "path", None)

    @property
    def identity(self) -> tuple[object, ...]:
        """The values that name the export's ledgers. A rename or other new options keep them."""
        return self.kind, self.folder

    @property
    def ledger_name(self) -> str:
        return f"{self.kind}-{digest_of(self.identity)[:16]}"

    @property
    def spans_shards(self) -> bool:
        """Whether the export is written once for the whole dataset, rather than shard by shard."""
        return False

    @property
    def is_packed(self) -> bool:
        """Whether the ledger records which file each sample is in. A version must keep that."""
        return False

    @property
    def has_a_census(self) -> bool:
        return self.is_packed

    @property
    def follows_splits(self) -> bool:
        return self.split is not None

    @property
    def path_columns(self) -> tuple[str, ...]:
        """The source columns that file paths are made from."""
        return ()

    @property
    def source_columns(self) -> tuple[str, ...]:
        """The source columns that the export needs, apart from `path_columns`."""
        return ()

    def written_columns(self, present: Sequence[str], source: SourceFacts) -> Sequence[str]:
        """Return the source columns that the files hold, given those that the source has."""
        return self.source_columns

    def outside_inputs(self) -> list[object]:
        """Return the values that affect the files, other than options and stored data."""
        return []

    def completed(self, vectors: list[ColumnName], splits: Splits | None) -> Self:
        """Return this export with the defaults that depend on the pooled vectors and splits."""
        return self

    def references(self) -> list[Reference]:
        """Return the stored arrays that the export reads, by default from its `arrays` option."""
        return array_references(getattr(self, "arrays", {}), self.needs)

    @abstractmethod
    def outputs(self, scope: Scope) -> Iterable[Output]: ...

    def content(self, *values: object) -> str:
        """Return the digest that identifies a file made from `values` with these options."""
        return digest_of(self.code_version, self.settings(*_PLACEMENT), values)

    @property
    def claims_paths(self) -> bool:
        return type(self).claim is not Export.claim

    def claim(self, sample: Sample) -> str | None:
        """Return the file name that a sample reserves, if the export has files for each sample.

        No other sample may have the same name. The scan calls this, so a `SampleError` fails the
        sample before it is encoded.
        """
        return None

    def review(self, claims: Mapping[str, str]) -> list[str]:
        """Return warnings about all claimed names. `claims` maps each name to its sample's key."""
        return []

    def digest(self, path: Location, parts: Sequence[str]) -> str:
        """Return the digest of the parts of a file that we wrote. By default that is all of it."""
        return path.digest()

    def claimed(self, before: Sequence[str], now: Sequence[str]) -> list[str]:
        """Return the parts of a file that may be ours while the file is being replaced."""
        return list(dict.fromkeys([*before, *now]))

    def clashes(self, existing: Existing, output: Output) -> bool:
        """Whether writing would destroy something that we did not write."""
        return existing.entry is None

    def is_shadowed(self, path: Location) -> bool:
        """Whether another file has appeared that the trainer would read instead of this one."""
        return False

    def trainer_reads(self, folder: Location) -> list[str]:
        """Return the files in the folder that a trainer would read, whoever wrote them.

        Only an export that spans shards may list files here. A listed file that the export did not
        write counts as a clash.
        """
        return []

    def may_remove(self, existing: Existing) -> bool:
        """Whether a file in the ledger is still ours."""
        return True

    def leftover(self, existing: Existing) -> Callable[[BinaryIO], None] | None:
        """Return a function that writes the file without our parts, or None if nothing remains."""
        return None


def checked_path_length(path: str, suffix_bytes: int = 0) -> str:
    """Return the path of a sample's file, or fail the sample if no file system would take it."""
    parts = [len(part.encode()) for part in path.split("/")]
    if max(parts[:-1], default=0) > 255 or parts[-1] + suffix_bytes > 255:
        raise SampleError("bad_path", f"a name in {path[:300]!r} is over 255 bytes")
    if sum(parts) + len(parts) > 2048 or len(parts) > 100:
        raise SampleError("bad_path", f"{path[:300]!r} is over 2,048 bytes or 100 folders deep")
    return path


def array_references(
    arrays: Mapping[str, ArrayRef], needs: tuple[str, ...] = ()
) -> list[Reference]:
    return [Reference(("arrays", name), target, None, needs) for name, target in arrays.items()]
