"""Reads a shard's manifest, decisions and receipts, and checks that they belong together."""

from functools import cached_property

import pyarrow as pa

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.core.references import ArrayRef, ColumnName
from embedding_assets.store.columns import Column
from embedding_assets.store.decisions import SelectionFacts
from embedding_assets.store.locations import Location
from embedding_assets.store.store import Store
from embedding_assets.store.tables import F, Header, NoFacts


class NotStoredError(EmbeddingAssetsError, KeyError):
    """There is no up-to-date array for what was asked."""

    __str__ = Exception.__str__


class ShardTables:
    """The base class of a shard's readers. It reads each table on first use, and then keeps it."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self.name = store, name

    def _read(self, path: Location, facts: type[F]) -> tuple[pa.Table, Header[F]]:
        return self._store.read_table(path, facts)

    def _behind(self, what: object) -> NotStoredError:
        return NotStoredError(f"{what} is not up to date in shard {self.name}. Run the pipeline.")

    @cached_property
    def _manifest(self) -> tuple[pa.Table, Header[NoFacts]]:
        return self._read(self._store.manifest(self.name), NoFacts)

    @cached_property
    def _selection(self) -> tuple[pa.Table, Header[SelectionFacts]] | None:
        if not self._store.has(path := self._store.selection(self.name)):
            return None
        table, header = self._read(path, SelectionFacts)
        is_current = header.facts.manifest == self._manifest[1].version and all(
            self._version_of(ArrayRef.parse(name).column) == version
            for name, version in header.facts.texts.items()
        )
        return (table, header) if is_current else None

    def _version_of(self, name: ColumnName) -> str | None:
        home = self._store.embeddings(name)
        try:
            receipt = self._receipt(name, Column(home, self._store.followed(home) or ""))
        except NotStoredError:
            return None
        return self._store.open_table(receipt, NoFacts)[1].version

    @cached_property
    def _after_filters(self) -> pa.Table | None:
        if self._selection is None or not self._selection[1].facts.dataset_filters:
            return self._selection and self._selection[0]
        if not self._store.has(path := self._store.dataset_selection(self.name)):
            return None
        table, header = self._read(path, NoFacts)
        return table if header.inputs == self._selection[1].version else None

    def _receipt(self, name: object, column: Column) -> Location:
        """Return the path of the shard's receipt in a column, or raise if there is none."""
        if not column.fingerprint or not self._store.has(path := column.receipt(self.name)):
            raise self._behind(name)
        return path
