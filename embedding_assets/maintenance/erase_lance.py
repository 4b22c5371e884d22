"""Erases excluded samples from a Lance table's old versions, deleted rows and indexes."""

from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.exports.lance_table import LanceTable
from embedding_assets.stages.base import WHOLE
from embedding_assets.store import tables


def erase_from_table(
    destination: LanceTable, keys: Collection[str], warn: Callable[[str], None], *, has_erased: bool
) -> None:
    """Remove every trace of `keys` from a Lance table.

    Lance cannot change an old version, so all old versions go, except tagged ones that hold none of
    `keys`. This happens only if some file holds one of the keys, or if this `gc` `has_erased`
    something new.
    """
    with destination.explained():
        if (table := destination.open()) is None or not destination.is_ours(table, WHOLE):
            return
        holds = _Holds(keys)
        versions = (table.checkout_version(found["version"]) for found in table.versions())
        if not (has_erased or any(map(holds, versions))):
            return
        header = tables.read_header(destination.ledger(WHOLE), tables.NoFacts)
        was_as_written = bool(header and destination.version(WHOLE, header.inputs))
        if holds.among_rows(table):
            warn(f"{destination.folder} is not up to date. Run the pipeline, and then `gc` again.")
            return
        for tag, found in table.tags.list().items():
            if holds(table.checkout_version(found["version"])):
                table.tags.delete(tag)
                warn(
                    f"The tag {tag!r} of {destination.folder} held an excluded sample, and is gone."
                )
        table.optimize.compact_files(materialize_deletions_threshold=0.0)
        _build_indexes_again(table := destination.open(), warn)
        destination.open().cleanup_old_versions(
            timedelta(0), delete_unverified=True, error_if_tagged_old_versions=False
        )
    if was_as_written:
        destination.note_own_change(WHOLE)


class _Holds:
    """Tests whether a version's files hold one of the keys, even in a row marked as deleted."""

    def __init__(self, keys: Collection[str]) -> None:
        self._keys, self._known = pa.array(list(keys), pa.string()), dict[str, bool]()

    def __call__(self, version: Any) -> bool:
        return any(self._fragment(version, fragment) for fragment in version.get_fragments())

    def _fragment(self, version: Any, fragment: Any) -> bool:
        if (file := fragment.data_files()[0].path) not in self._known:
            options = {"fragments": [fragment], "with_row_id": True, "include_deleted_rows": True}
            self._known[file] = self.among_rows(version, **options)
        return self._known[file]

    def among_rows(self, version: Any, **options: Any) -> bool:
        batches = (
            version.scanner(["key"], **options).to_batches()
            if "key" in version.schema.names
            else ()
        )
        return any(pc.any(pc.is_in(batch["key"], self._keys)).as_py() for batch in batches)


def _build_indexes_again(table: Any, warn: Callable[[str], None]) -> None:
    """Rebuild every index, because an index keeps the words and vectors of deleted rows."""
    for index in table.describe_indices():
        try:
            if index.index_type.upper().startswith(("IVF", "VECTOR")):
                table.optimize.optimize_indices(index_names=[index.name], retrain=True)
            else:
                kind = index.index_type.upper().replace("LABELLIST", "LABEL_LIST")
                options = _text_options(index.details) if kind == "INVERTED" else {}
                table.create_scalar_index(
                    index.field_names[0], kind, index.name, replace=True, **options
                )
        except (OSError, ValueError, RuntimeError, TypeError, NotImplementedError) as error:
            table.drop_index(index.name)
            warn(
                f"The index {index.name} of {table.uri} held an excluded sample, and could not be "
                f"built again ({str(error)[:200]}). It is gone: create it again."
            )


def _text_options(details: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that make a full-text index with these details."""
    from lance.query import DocumentGranularity

    options = {name: value for name, value in details.items() if value is not None}
    if "document_granularity" in options:
        options["document_granularity"] = DocumentGranularity(options["document_granularity"])
    return options
