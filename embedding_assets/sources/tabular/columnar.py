"""Reads a Parquet or an Arrow file in batches that take a bounded amount of memory."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_FEWEST_ROWS, _MOST_ROWS, _BATCH_BYTES = 64, 2048, 32 << 20


def is_columnar(file: IO[bytes]) -> bool:
    start = file.read(8)
    file.seek(0)
    return start.startswith((b"PAR1", b"ARROW1\0\0", b"\xff\xff\xff\xff"))


def holds_bytes(kind: pa.DataType) -> bool:
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return kind in _BYTES or any(map(holds_bytes, inner))


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def can_hold_images(kind: pa.DataType) -> bool:
    """Return whether a type is bytes, the datasets library's `{bytes, path}`, or a list of
    either."""
    kind = kind.value_type if _is_list(kind) else kind
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return kind in _BYTES


def images_in(cell: Any) -> list[tuple[bytes | None, str | None]]:
    """Return the bytes and the path of each image in a cell that is a Python value."""
    images = cell if isinstance(cell, list) else [cell]
    return [(i["bytes"], i.get("path")) if isinstance(i, dict) else (i, None) for i in images]


class ColumnarFile:
    """Reads a Parquet or an Arrow file through one interface.

    A "group" is a row group of a Parquet file, or a record batch of an Arrow file.
    """

    def __init__(self, file: IO[bytes], footer: pq.FileMetaData | None = None) -> None:
        start, self._parquet, self._groups = file.read(4), None, []
        file.seek(0)
        if start == b"PAR1":
            options = {"metadata": footer, "buffer_size": 1 << 20, "pre_buffer": False}
            self._parquet = pq.ParquetFile(file, **options)
            self.schema: pa.Schema = self._parquet.schema_arrow
        else:
            reader = pa.ipc.open_file if start == b"ARRO" else pa.ipc.open_stream
            table = reader(pa.memory_map(file.name)).read_all()
            self.schema, self._groups = table.schema, table.to_batches()

    @property
    def footer(self) -> pq.FileMetaData | None:
        return self._parquet and self._parquet.metadata

    def group_sizes(self) -> list[int]:
        if (footer := self.footer) is None:
            return list(map(len, self._groups))
        return [footer.row_group(number).num_rows for number in range(footer.num_row_groups)]

    def pieces(self, columns: list[str], group: int) -> Iterator[pa.RecordBatch]:
        """Yield a group a few rows at a time. Even a small group is read this way, because a
        repeated value can take far more memory than it does space in the file."""
        if self._parquet is None:
            whole = self._groups[group].select(columns)
            return (whole.slice(at, _FEWEST_ROWS) for at in range(0, len(whole), _FEWEST_ROWS))
        sizes = self._parquet.metadata.row_group(group)
        fitting = _BATCH_BYTES * sizes.num_rows // max(sizes.total_byte_size, 1)
        rows = min(max(fitting, 1), _FEWEST_ROWS)
        return (p for p in self._parquet.iter_batches(rows, [group], columns, use_threads=False))

    def batches(self, columns: list[str]) -> Iterator[pa.Table]:
        """Yield all rows of the file, with small pieces joined into larger tables."""
        pending: list[pa.RecordBatch] = []
        rows = size = 0
        for group in range(len(self.group_sizes())):
            for piece in self.pieces(columns, group):
                pending.append(piece)
                rows, size = rows + len(piece), size + piece.get_total_buffer_size()
                if rows >= _MOST_ROWS or size >= _BATCH_BYTES:
                    yield pa.Table.from_batches(pending)
                    pending, rows, size = [], 0, 0
        if pending:
            yield pa.Table.from_batches(pending)
