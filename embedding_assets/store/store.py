"""A store's layout, and the only way to write into it."""

import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, cast

import pyarrow as pa

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import DamagedFileError, EmbeddingAssetsError, PipelineError
from embedding_assets.core.references import ColumnName
from embedding_assets.store import files, locks, tables
from embedding_assets.store.cache import local_job
from embedding_assets.store.erasure import NOTHING_ERASED, Erased
from embedding_assets.store.leases import Lease, sweep_leases
from embedding_assets.store.locations import Location, caching_listings, sync_folders
from embedding_assets.store.marker import MARKER, OtherStores, encode_marker, owner_of
from embedding_assets.store.tables import F, Header, LazyTable

_FOOTERS_OF_ANY_RUN = 3

_TABLE = r"[0-9]{5,}\.parquet"
_EARLIER = r"earlier/([0-9]{5,}|order)/[0-9a-f]{32}\.parquet"
_COLUMN = r"(embeddings/[^/]+|preprocessed/(texts|headers|pixels))/[^/]+"
_OWN_FILES = re.compile(
    rf"(scan|downloads|manifest|selection)/{_TABLE}"
    r"|downloads/(rounds/[0-9]{5,}|placeholders)\.json|images/[0-9a-f]{32}\.tar"
    rf"|selection/dataset/({_TABLE}|all\.parquet)"
    r"|scan/order\.parquet|scan/last\.json|footers\.parquet|scan/(parts|keys)/[0-9a-f]{32}\.parquet"
    r"|models/((pin|folder|fact)-[0-9a-f]{32}|outputs-[0-9a-f]{16})\.json"
    rf"|ledgers/[^/]+-[0-9a-f]{{16}}/({_TABLE}|all\.parquet)"
    rf"|{_COLUMN}/current\.json"
    rf"|{_COLUMN}/([0-9a-f]{{16}}|v[0-9]+)/({_TABLE}|[0-9]{{5,}}-[0-9a-f]{{32}}\.h5)"
    rf"|(scan|manifest|selection(/dataset)?|{_COLUMN}/[0-9a-f]{{16}})/{_EARLIER}"
    rf"|census/[^/]+/({_TABLE}|copies\.parquet|[0-9a-f]{{32}}\.faiss)"
    r"|selection/split_copies\.json"
    r"|exclusions/(keys|erased|samples|near|folder-[0-9a-f]{32})\.json"
    rf"|exclusions/vectors/[0-9a-f]{{16}}/({_TABLE}|[0-9]{{5,}}-[0-9a-f]{{32}}\.h5)"
    r"|index/[0-9a-f]{16}/[0-9a-f]{32}\.arrow"
    r"|versions/([0-9]{5,}|pages/[0-9a-f]{32})\.json"
)


def shard_name(number: int) -> str:
    return f"{number:05d}"


def shards_in(folder: Location) -> list[str]:
    """Return the shards that have a table in `folder`, in order."""
    tables = (name for name in folder.names() if re.fullmatch(_TABLE, name))
    return sorted((name.removesuffix(".parquet") for name in tables), key=int)


def earlier_copies(table: Location) -> Location:
    """Return the folder of a table's earlier copies, each of which is named by its id."""
    return table.parent / "earlier" / table.name.removesuffix(".parquet")


def is_earlier_copy(path: Location) -> bool:
    return bool(re.search(f"/{_EARLIER}$", path.text))


class Store:
    """One pipeline's store. Reading needs no set-up; writing needs `open` first."""

    on_wait: Callable[[str], None] | None = None
    """Called with a message when a lock keeps this job waiting."""
    erased: Erased = NOTHING_ERASED
    """The erased marks, whose samples a scan must not store again. The graph sets this."""

    def __init__(self, root: Location, pipeline: str, others: Iterable[Location] = ()) -> None:
        self.root = root
        self.others = OtherStores(other for other in others if other != root)
        self.pipeline = pipeline
        self.listings = root / "scan"
        self.order = root / "scan" / "order.parquet"
        self.last_scan = root / "scan" / "last.json"
        self.parts = root / "scan" / "parts"
        self.key_pages = root / "scan" / "keys"
        self.download_receipts = root / "downloads"
        self.placeholders = self.download_receipts / "placeholders.json"
        self.packs = root / "images"
        self.manifests = root / "manifest"
        self.preprocessed = root / "preprocessed"
        self.selections = root / "selection"
        self.split_copies = self.selections / "split_copies.json"
        self.exclusions = root / "exclusions"
        self.erased_samples = self.exclusions / "samples.json"
        self.ledgers = root / "ledgers"
        self.censuses = root / "census"
        self.models = root / "models"
        self.versions = root / "versions"
        self._footers, self._read_footers = root / "footers.parquet", False
        self._job: locks.Job | None = None
        self._scratch: Path | None = None
        self._lease: Lease | None = None
        """The lease that shows this job to other hosts, when its folder is not in the store."""

    def embeddings(self, name: ColumnName) -> Location:
        return self.root / "embeddings" / name

    def texts(self, field: str) -> Location:
        return self.preprocessed / "texts" / field

    def headers(self, field: str) -> Location:
        return self.preprocessed / "headers" / field

    def listing(self, shard: str) -> Location:
        return self.listings / f"{shard}.parquet"

    def downloads(self, shard: str) -> Location:
        return self.download_receipts / f"{shard}.parquet"

    def download_round(self, shard: str) -> Location:
        return self.download_receipts / "rounds" / f"{shard}.json"

    def manifest(self, shard: str) -> Location:
        return self.manifests / f"{shard}.parquet"

    def selection(self, shard: str) -> Location:
        return self.selections / f"{shard}.parquet"

    def dataset_selection(self, shard: str) -> Location:
        return self.selections / "dataset" / f"{shard}.parquet"

    def page(self, name: str) -> Location:
        """Return the path of a page, a list that versions and ledgers share. `name` is its
        digest."""
        return self.versions / "pages" / f"{name}.json"

    def shards(self) -> list[str]:
        """Return the names of all shards. They are numbered without gaps and are never removed."""
        known = shards_in(self.listings) + shards_in(self.manifests)
        return [shard_name(number) for number in range(max(map(int, known), default=-1) + 1)]

    def has(self, table: Location) -> bool:
        """Return whether a table exists.

        Readers go through `has`, `open_table` and `followed`, so that a version can stand in for a
        store.
        """
        return table.exists()

    def open_table(self, path: Location, facts: type[F]) -> tuple[LazyTable, Header[F]]:
        return tables.open_table(path, facts)

    def followed(self, home: Location) -> str | None:
        """Return the fingerprint under which a stored column is read, or None if it has none."""
        return cast(str | None, tables.read_json(home / "current.json"))

    def read_table(
        self, path: Location, facts: type[F], columns: list[str] | None = None
    ) -> tuple[pa.Table, Header[F]]:
        table, header = self.open_table(path, facts)
        return table.read(columns), header

    def table_id(self, path: Location, header: Header[Any]) -> str:
        """Return a table's id. Tables with the same id read alike.

        A selection's id also covers its inputs, because its header says which tables it goes with.
        """
        if path.parent == self.selections:
            return digest_of(header.version, header.inputs)
        return header.version

    def own_files(self) -> list[Location]:
        """List the data files that we wrote, recognized by their folder and name.

        No other file is ever removed.
        """
        found = self.root.files_below()
        return [path for path in found if _OWN_FILES.fullmatch(path.relative_to(self.root))]

    def check(self) -> bool:
        """Return whether the store exists. Raise if this pipeline must not touch it."""
        if (owner := owner_of(self.root)) not in (None, self.pipeline):
            raise PipelineError(
                f"The store {self.root} belongs to the pipeline {owner!r}, not {self.pipeline!r}. "
                "Give this pipeline its own `store:`, with this one under `reuse:`. Or, if you "
                "renamed it, run `embedding-assets rename FILE`."
            )
        return owner is not None

    @property
    def writable(self) -> bool:
        return self._job is not None or self._scratch is not None

    def join(self, scratch: Path) -> None:
        """Write as part of the job that owns this scratch folder. Child processes call this."""
        self._scratch = None if self._job else scratch

    def open(self) -> None:
        """Start a job, making the store if need be and clearing up after dead jobs."""
        if self._job is not None:
            return
        self.check()
        with self.lock("jobs"):
            if not (jobs := self.root / "jobs").is_local:
                job = local_job()  # The store is open only once its lease is held.
                self._lease, self._job = Lease(jobs / job.folder.name).__enter__(), job
            else:
                locks.sweep_jobs(Path(jobs))
                self._job = locks.Job(Path(jobs))
            if not self.check():
                self.write_marker()

    def write_marker(self, pipeline: str | None = None) -> None:
        """Write the marker file, which names the store's pipeline and the current format."""
        self.write(self.root / MARKER, encode_marker(pipeline or self.pipeline))

    def upgrade(self) -> None:
        """Mark the store as being of today's format, before writing what format 1 lacks."""
        if (self.root / MARKER).read_bytes() != encode_marker(self.pipeline):
            self.write_marker()

    def close(self) -> None:
        if self._lease is not None:
            self._lease.__exit__()
            self._lease = None
        if self._job is not None:
            self._job.close()
            self._job = None

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keep every other job out, or refuse if one is running."""
        self.open()
        with self.lock("jobs"):
            living = (
                sweep_leases(self._lease) if self._lease else locks.sweep_jobs(self.scratch.parent)
            )
            if len(living) > 1:
                raise EmbeddingAssetsError(
                    f"Another job is using {self.root} (running: {', '.join(living)}). "
                    "Try again when it has ended."
                )
            yield

    def lock(
        self, name: str, on_wait: Callable[[], None] | None = None
    ) -> AbstractContextManager[object]:
        path = self.root / "locks" / name
        on_wait = on_wait or (lambda: self._waiting(name))
        return locks.hold(Path(path), on_wait) if path.is_local else Lease(path, on_wait)

    def _waiting(self, name: str) -> None:
        if self.on_wait is not None:
            self.on_wait(f"Waiting for another job that holds the `{name}` lock of {self.root}.")

    @contextmanager
    def holding(self, shard: str, on_wait: Callable[[], None]) -> Iterator[None]:
        """Lock a shard. Nobody else then writes its objects, so each is requested only once."""
        known = self.root.storage and self.root.storage.known
        with (
            self.lock(shard, on_wait),
            known.holding(self.root.text, shard) if known else nullcontext(),
        ):
            yield

    @contextmanager
    def cached_listings(self, *folders: Location) -> Iterator[None]:
        """Cache the listings of the store and of `folders`, to check every shard at one moment.

        In object storage, the tables' footers come from `footers.parquet`, which keeps a copy of
        them.
        """
        with caching_listings(self.root, *folders):
            if self.root.storage is not None and not self._read_footers:
                self._read_footers = True
                with suppress(DamagedFileError):
                    columns = tables.read_table(self._footers, tables.NoFacts)[0].to_pydict()
                    ends = zip(columns["stamp"], columns["end"], strict=True)
                    known = self.root.storage.known
                    known.ends = dict(zip(columns["address"], ends, strict=True)) | known.ends
                    known.new_ends = 0
            yield

    def keep_footers(self) -> None:
        """Rewrite `footers.parquet` in object storage, if it lacks many footers.

        Each footer is kept with its ETag, so an outdated copy does no harm.
        """
        if self.root.storage is None:
            return
        known = self.root.storage.known
        with self.cached_listings():
            if known.new_ends > len(known.ends) // 100 + _FOOTERS_OF_ANY_RUN:
                rows = [
                    {"address": address, "stamp": stamp, "end": end}
                    for address, (stamp, end) in list(known.ends.items())
                    if address != self._footers.text
                    and (seen := known.get(address))
                    and seen.status
                ]
                header = Header("", "", tables.NoFacts())
                self.write_table(self._footers, pa.Table.from_pylist(rows), header)
                known.new_ends = 0

    @property
    def scratch(self) -> Path:
        """This job's scratch folder, which is removed when the job ends or is found dead."""
        if (folder := self._job.folder if self._job else self._scratch) is None:
            raise RuntimeError("The store is not open for writing.")
        return folder

    def temporary(self) -> Path:
        return self.scratch / f"{uuid.uuid4().hex}.tmp"

    def write(self, path: Location, data: bytes) -> None:
        files.replace(path, data, self.temporary())

    def write_table(self, path: Location, table: pa.Table, header: Header[Any]) -> None:
        self.write(path, tables.encode_table(table, header))

    def supersede(self, path: Location, table: pa.Table, header: Header[Any]) -> None:
        """Write a table, and keep the one that it replaces, for versions and for reuse."""
        with suppress(DamagedFileError):
            data = tables.checked_bytes(path)
            before = tables.header_in(data, tables.NoFacts)
            if before and (old := self.table_id(path, before)) != self.table_id(path, header):
                self.write(earlier_copies(path) / f"{old}.parquet", data)
                sync_folders([earlier_copies(path), earlier_copies(path).parent, path.parent])
        self.write_table(path, table, header)

    def write_json(self, path: Location, value: object) -> None:
        self.write(path, tables.encode_json(value))
