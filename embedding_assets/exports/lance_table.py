"""Keeps a Lance table equal to an export's rows, with one commit for each run that changes it.

The table stores a digest in each row. So the next run finds what is left to do, whether or not a
killed run reached its commit.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.core.hashes import among, joined, repeated
from embedding_assets.core.sample import Array
from embedding_assets.exports.base import Output, TableRows
from embedding_assets.exports.destination import Destination
from embedding_assets.exports.lance import DIGEST
from embedding_assets.store import tables
from embedding_assets.store.ledger import Entry, LedgerFacts, read_ledger

_OWNER = b"embedding_assets"
"""The key in the schema's metadata that holds the name of the pipeline that wrote the table."""
_COLUMNS = b"embedding_assets_columns"
_FOLDERS = {"data", "_deletions", "_indices", "_refs", "_transactions", "_versions"}
_DAMAGED = "damaged"


class LanceTable(Destination):
    """The destination of a `lance` export, which adds and deletes rows in place.

    The ledger has one entry, whose stamp is a digest of the table's list of versions.
    """

    def _stamp(self) -> str:
        return digest_of(sorted((self.folder / "_versions").names()))

    def _is_untouched(self, entry: Entry) -> bool:
        return entry.stamp == self._stamp()

    def open(self) -> Any:
        """Return the table's latest version, or None if nothing has been committed."""
        import lance

        if not any(name.endswith(".manifest") for name in (self.folder / "_versions").names()):
            return None
        return lance.dataset(Path(self.folder))

    def is_ours(self, table: Any, partition: str) -> bool:
        owner = (table.schema.metadata or {}).get(_OWNER)
        is_known = self.ledger(partition).exists()  # The pipeline may have been renamed.
        return owner is not None and (is_known or owner == self._store.pipeline.encode())

    def check(self, partition: str) -> dict[str, bool]:
        entries = read_ledger(self.ledger(partition))
        try:
            table = self.open()
            is_sound = table is not None and sum(map(len, table.to_batches())) == table.count_rows()
        except (OSError, ValueError, pa.ArrowException):
            is_sound = False
        if entries and not is_sound and self._store.writable:
            self._save(partition, {"": Entry("", basis=_DAMAGED)})
        return {"": is_sound} if entries else {}

    def update(
        self,
        partition: str,
        outputs: Iterable[Output],
        inputs: str,
        progress: Callable[[int, int], None] = lambda done, total: None,
        warn: Callable[[str], None] = lambda message: None,
    ) -> int:
        """Bring the table up to date, and return the number of rows added plus those deleted."""
        [output], before = outputs, read_ledger(self.ledger(partition)).get("")
        assert output.rows is not None
        if not self.folder.is_local:
            raise PipelineError(f"A Lance table cannot be written to {self.folder}. Give a folder.")
        with self.explained():
            table = self._table_to_change(partition, output.rows, before, warn)
            changed = self._commit(table, output.rows, progress)
        size = sum(path.size() or 0 for path in (self.folder / "data").files_below())
        entry = Entry("", output.content, size, "", output.samples, stamp=self._stamp())
        self._save(partition, {"": entry}, inputs)
        return changed

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn Lance's errors into messages that tell the user what to do."""
        try:
            yield
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None):
                raise
            raise EmbeddingAssetsError(
                f"The Lance table {self.folder} could not be changed: {str(error)[:300]}. If "
                "another program was writing to it, run again. If it is damaged, delete it and "
                "run again, which computes nothing."
            ) from None

    def _table_to_change(
        self, partition: str, rows: TableRows, before: Entry | None, warn: Callable[[str], None]
    ) -> Any:
        """Return the table to update in place, or None if it must be written from scratch."""
        table = self.open()
        is_free = not self.folder.is_file() and _FOLDERS.issuperset(self.folder.names())
        if not (is_free if table is None else self.is_ours(table, partition)):
            self._refuse(self.folder)
            return None
        if table is None or (before and before.basis == _DAMAGED):
            return None
        if _has_the_columns(table.schema, rows.schema) or not len(rows.digests):
            return table
        if indexes := ", ".join(index.name for index in table.describe_indices()):
            warn(
                f"The columns of {self.folder} have changed, so it is written anew. Create its "
                f"indexes again: {indexes}."
            )
        return None

    def _commit(self, table: Any, rows: TableRows, progress: Callable[[int, int], None]) -> int:
        import lance

        held, addresses = _digests_in(table)
        doubtful = np.concatenate([repeated(held), repeated(rows.digests)])
        gone = addresses[~among(held, rows.digests) | among(held, doubtful)]
        new = np.flatnonzero(~among(rows.digests, held) | among(rows.digests, doubtful))
        if table is not None and not len(gone) and not len(new):
            return 0
        own = {_OWNER: self._store.pipeline.encode(), _COLUMNS: _names_of(rows.schema)}
        schema, path, fragments, done = rows.schema.with_metadata(own), Path(self.folder), [], 0
        mode = "overwrite" if table is None else "append"
        for part in rows.at(new):
            fragments += lance.fragment.write_fragments(part, path, schema, mode=mode)
            progress(done := done + len(part), len(new))
        if table is None:
            lance.LanceDataset.commit(path, lance.LanceOperation.Overwrite(schema, fragments))
        else:
            commit_changes(table, gone, fragments)
        return len(gone) + len(new)

    def note_own_change(self, partition: str) -> None:
        """Refresh the ledger's stamp after `gc` has changed the table's versions but no rows."""
        header = tables.read_header(self.ledger(partition), LedgerFacts)
        if header and (entry := read_ledger(self.ledger(partition)).get("")):
            self._save(partition, {"": replace(entry, stamp=self._stamp())}, header.inputs)


def commit_changes(table: Any, gone: Array, fragments: list[Any]) -> None:
    """Delete the rows at the addresses `gone` and add the fragments, in one new version."""
    import lance

    numbers, offsets = np.divmod(np.sort(gone), np.uint64(1 << 32))
    distinct, starts = np.unique(numbers, return_index=True)
    left = {
        number: table.get_fragment(number).delete_rows(own.tolist())
        for number, own in zip(distinct.tolist(), np.split(offsets, starts)[1:], strict=True)
    }
    change = lance.LanceOperation.Update(
        removed_fragment_ids=[number for number, rest in left.items() if rest is None],
        updated_fragments=[rest for rest in left.values() if rest is not None],
        new_fragments=fragments,
    )
    lance.LanceDataset.commit(table.uri, change, read_version=table.version)


def _names_of(schema: pa.Schema) -> bytes:
    return digest_of(sorted(schema.names)).encode()


def _has_the_columns(present: pa.Schema, wanted: pa.Schema) -> bool:
    """Whether the table has the wanted columns, and no column that we no longer write.

    Columns that the user added are allowed.
    """
    types = dict(zip(present.names, present.types, strict=True))
    is_as_written = present.metadata.get(_COLUMNS) == _names_of(wanted)
    return is_as_written and all(types.get(field.name) == field.type for field in wanted)


def _digests_in(table: Any) -> tuple[Array, Array]:
    """Return the digest and the address of every row. A row that someone else added has none."""
    digests, addresses = [], []
    for batch in table.to_batches([DIGEST], with_row_address=True) if table is not None else ():
        digests.append(batch[DIGEST].fill_null(0).to_numpy())
        addresses.append(batch["_rowaddr"].to_numpy())
    return joined(digests, np.int64), joined(addresses, np.uint64)
