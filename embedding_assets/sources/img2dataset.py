"""Reads the rows that img2dataset failed to download. Only its Parquet tables list these rows."""

from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedding_assets.store.locations import Location

_COLUMNS = {"key", "status", "error_message"}


def failure_of(row: Mapping[str, Any]) -> str:
    """Return a row's failure reason, or "" if the row succeeded or is not img2dataset's."""
    if row.keys() >= _COLUMNS and str(row["status"]).startswith("failed_"):
        return f"download_failed: {row['error_message'] or row['status']}"
    return ""


def failed_rows(path: Location, warn: Callable[[str], None]) -> list[dict[str, Any]]:
    """Return a Parquet table's failed rows, or `[]` if img2dataset did not write the table."""
    try:
        with path.open() as file:
            table = pq.ParquetFile(file)
            if not {*table.schema_arrow.names} >= _COLUMNS:
                return []
            rows = table.read(use_threads=False)
    except pa.ArrowInvalid:
        warn(
            f"{path.name} is cut short, as img2dataset leaves it while it is at work, so the rows "
            "that it could not download are not counted."
        )
        return []
    rows = rows.filter(pc.not_equal(rows["status"].cast(pa.string()), "success"))
    return [row for row in rows.to_pylist() if failure_of(row)]
