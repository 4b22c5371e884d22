"""Reads a store as it was at one version."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast

import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.core.errors import DamagedFileError, EmbeddingAssetsError
from embedding_assets.core.references import ArrayRef
from embedding_assets.store import tables
from embedding_assets.store.columns import Column, ReceiptFacts
from embedding_assets.store.fields import Field, GeneratedField, ImageField, TextField, VideoField
from embedding_assets.store.locations import Location
from embedding_assets.store.order import page_files
from embedding_assets.store.store import Store, earlier_copies, shard_name
from embedding_assets.store.tables import F, Header, LazyTable
from embedding_assets.versions.history import Version

PAGE_SHARDS = 32


class LostVersionError(EmbeddingAssetsError):
    """Raised when a file that a version needs is missing or damaged."""

    def __init__(self, version: Version, path: Location) -> None:
        super().__init__(
            f"Version {version.number} is no longer whole, as {path} is missing or damaged. "
            "Restore that file from a backup, or use another version."
        )


class Snapshot(Store):
    """A read-only view of a store at one version.

    Each of the version's tables is still in its place, or among that place's earlier copies.
    """

    def __init__(self, store: Store, version: Version, *, as_recorded: bool = False) -> None:
        """Open a version. Samples that `gc` has erased since read as filtered, unless
        `as_recorded`."""
        super().__init__(store.root, store.pipeline)
        self._erased = {} if as_recorded else version.erased
        self.version, self.others = version, store.others
        self._pages: dict[str, Any] = {}

    @property
    def fields(self) -> list[Field]:
        return [self._field(*entry) for entry in self.version.fields]

    def _field(self, name: str, modality: str, column: str | None) -> Field:
        options, path = self.version.options, f"generated_texts.{name}"
        is_optional = name in self.version.optional
        if column is not None:
            origin = ArrayRef.parse(column).column
            shown = (
                self._field(*entry) for entry in self.version.fields if entry[0] == origin.field
            )
            about = options.get(f"{path}.prompt", ""), options.get(f"{path}.fallback_for")
            rest = cast(ImageField, next(shown)), options.get("source.trigger_word")
            return GeneratedField(name, origin, *about, *rest, is_optional=is_optional)
        if modality == "video":
            return VideoField(name, None, self.version.clips.get(name), is_optional=is_optional)
        return (TextField if modality == "text" else ImageField)(name, is_optional=is_optional)

    def _page(self, name: str) -> Any:
        if name not in self._pages:
            if (page := tables.read_json(self.page(name))) is None:
                raise LostVersionError(self.version, self.page(name))
            self._pages[name] = page
        return self._pages[name]

    def packing(self, export: str) -> list[str]:
        """Return the page that lists the keys of each file of a repacked export, or else no
        pages."""
        name = self.version.packings.get(export)
        for page in (pages := list(self._page(name)) if name else []):
            if not self.page(page).exists():
                raise LostVersionError(self.version, self.page(page))
        return pages

    def ids(self, shard: str) -> dict[str, str]:
        """Return the ids of a shard's tables by folder. A shard that the version lacks has none."""
        if int(shard) >= self.version.shards:
            return {}
        number, row = divmod(int(shard), PAGE_SHARDS)
        return {folder: ids[row] for folder, ids in self._page(self.version.pages[number]).items()}

    def id_of(self, table: Location) -> str | None:
        if table == self.order:
            return self.version.order
        return self.ids(table.name.removesuffix(".parquet")).get(
            table.parent.relative_to(self.root)
        )

    def shards(self) -> list[str]:
        return [shard_name(number) for number in range(self.version.shards)]

    def listing(self, shard: str) -> Location:
        return self.manifest(shard)

    def has(self, table: Location) -> bool:
        return self.id_of(table) is not None

    def followed(self, home: Location) -> str | None:
        return self.version.fingerprints.get(home.relative_to(self.root))

    def _earlier(self, table: Location) -> Location:
        return earlier_copies(table) / f"{self.id_of(table)}.parquet"

    def open_table(self, path: Location, facts: type[F]) -> tuple[LazyTable, Header[F]]:
        """Open this version's copy of a table: the present file, or an earlier copy.

        A run makes the earlier copy before it replaces a table, so one of the two is there.
        """
        for candidate in (path, self._earlier(path)):
            with suppress(DamagedFileError):
                table, header = tables.open_table(candidate, facts)
                if self.table_id(path, header) == self.id_of(path):
                    if self._erased and path.is_inside(self.selections):
                        self._filter_erased(table)
                    return table, header
        raise LostVersionError(self.version, self._earlier(path))

    def _filter_erased(self, decisions: LazyTable) -> None:
        found = [self._erased.get(key) for key in decisions["key"].to_pylist()]
        reasons = pa.array([r and f"{r} (erased since)" for r in found], pa.string())
        for name, value in (("status", "filtered"), ("reason", reasons)):
            decisions[name] = pc.if_else(reasons.is_valid(), value, decisions[name])

    def _find(self, table: Location) -> tuple[Location, Header[ReceiptFacts] | None]:
        header = tables.read_header(table, ReceiptFacts)
        if header is not None and self.table_id(table, header) == self.id_of(table):
            return table, header
        return self._earlier(table), tables.read_header(self._earlier(table), ReceiptFacts)

    def find(self, table: Location) -> Location:
        """Return the file that holds this version's copy of a table."""
        return self._find(table)[0]

    def receipts(self, shard: str) -> Iterator[tuple[Column, Location]]:
        """Yield each stored column of the version, with the file that holds the shard's receipt."""
        for home, fingerprint in self.version.fingerprints.items() if self.ids(shard) else ():
            column = Column(self.root / home, fingerprint)
            yield column, self._find(column.receipt(shard))[0]

    def files(self) -> Iterator[tuple[Location, list[Location]]]:
        """Yield each page and table that the version needs, with the segments that it points
        into."""
        packings = list(self.version.packings.values())
        tars = [tar for name in packings for tar in self._page(name)]
        for name in (*self.version.pages, *packings, *tars):
            yield self.page(name), []
        yield from ((path, []) for path in page_files(self))
        paths = (self.root / f / f"{s}.parquet" for s in self.shards() for f in self.ids(s))
        for path in (self.order, *paths):
            found, header = self._find(path)
            yield found, [path.parent / name for name in (header.facts.segments if header else ())]
