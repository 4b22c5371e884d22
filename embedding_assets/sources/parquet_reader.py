"""Reads images out of Parquet and Arrow files, a row group at a time."""

import os
import re
import shutil
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa

from embedding_assets.core.digests import digest_of
from embedding_assets.core.sample import ImageRef
from embedding_assets.sources.base import ImageReader
from embedding_assets.sources.tabular import open_bytes
from embedding_assets.sources.tabular.columnar import ColumnarFile, images_in
from embedding_assets.store.locations import Location

_MOST_BYTES = 1 << 30


@dataclass
class _Group:
    """One cached row group of an image column."""

    cells: pa.ChunkedArray
    size: int
    unpacked: Path | None
    """The file to spill the group to, if memory runs out before its rows have been read."""
    reads: int = 0


_UNPACKED: ContextVar[Path | None] = ContextVar("unpacked", default=None)


class SharedUnpacking:
    """Wraps an image reader for random access, also from forked or pickled copies.

    Row groups that do not fit in memory are spilled to a temporary folder that all these processes
    share, so that each group is decoded once.
    """

    def __init__(self, read: Callable[[ImageRef], bytes]) -> None:
        self._read, self._folder = read, Path(tempfile.mkdtemp(prefix="embedding-assets-"))
        weakref.finalize(self, _remove_if_owner, self._folder, os.getpid())

    def __call__(self, ref: ImageRef) -> bytes:
        token = _UNPACKED.set(self._folder)
        try:
            return self._read(ref)
        finally:
            _UNPACKED.reset(token)


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _unpack(cells: pa.ChunkedArray, file: Path) -> None:
    """Spill a row group to `file`, unless less than a tenth of the disk would stay free. A group
    that is not spilled is decoded again when needed."""
    draft = file.with_suffix(f".{os.getpid()}")
    with suppress(OSError):
        total, _, free = shutil.disk_usage(file.parent)
        if not file.exists() and free - cells.nbytes > total // 10:
            with pa.ipc.new_file(str(draft), (table := pa.table([cells], ["cells"])).schema) as out:
                out.write_table(table)
            draft.rename(file)
    draft.unlink(missing_ok=True)


class TableReader(ImageReader):
    """Reads a table's images, and caches the row groups that hold them.

    If an `ImageRef` has a `member`, the image is in that source column. Otherwise it is a file.
    """

    def __init__(self, root: Location, tables: Location) -> None:
        super().__init__(root)
        self._tables, self._lock = tables, threading.Lock()
        self._groups: dict[tuple[str, str, int], _Group] = {}
        """The cached row groups, with the most recently used last."""
        self._footer = lru_cache(4096)(self._read_footer)

    def file_of(self, ref: ImageRef) -> Location:
        return (self._tables if ref.member else self.root) / ref.path

    def _read_footer(self, path: str) -> tuple[Any, list[int], str]:
        """Return a table's footer, the first row number of each row group, and the file's stamp."""
        stamp = (self._tables / path).stat().stamp
        with (self._tables / path).on_disk(stamp) as local, open_bytes(local) as file:
            table = ColumnarFile(file)
        return table.footer, [0, *accumulate(table.group_sizes())], stamp

    def read(self, ref: ImageRef) -> bytes:
        if not ref.member:
            return super().read(ref)
        try:
            with self._lock:
                return self._cell(ref) or b""
        except (pa.ArrowException, LookupError):
            return b""  # The file has changed since the scan, as the digest will show.

    def _cell(self, ref: ImageRef) -> bytes | None:
        footer, starts, stamp = self._footer(ref.path)
        number = bisect_right(starts, ref.offset) - 1
        listed = re.fullmatch(r"(?s)(.*)\[([0-9]+)\]", ref.member)
        name, place = (listed[1], int(listed[2])) if listed else (ref.member, 0)
        if (group := self._groups.pop(key := (ref.path, name, number), None)) is None:
            unpacked = (folder := _UNPACKED.get()) and folder / digest_of(key, stamp)
            if unpacked and unpacked.exists():
                cells = pa.ipc.open_file(pa.memory_map(str(unpacked))).read_all()[0]
                return images_in(cells[ref.offset - starts[number]].as_py())[place][0]
            self._make_room()
            with self.file_of(ref).on_disk(stamp) as local, open_bytes(local) as file:
                pieces = ColumnarFile(file, footer).pieces([name], number)
                column = pa.chunked_array([pa.concat_arrays([piece[0]]) for piece in pieces])
            group = _Group(column, column.nbytes, unpacked)
        self._groups[key], group.reads = group, group.reads + 1
        return images_in(group.cells[ref.offset - starts[number]].as_py())[place][0]

    def _make_room(self) -> None:
        """Evict the row groups that are used up, and then the oldest ones if memory is short.

        A group that has served few of its rows is being read out of order, as when an export goes
        by key. Such a group stays while there is room, or else each row would decode it again.
        """
        groups = self._groups
        used_up = [key for key, group in groups.items() if 4 * group.reads >= len(group.cells)]
        for key in used_up[:-3]:  # Other threads may still be reading the last few.
            del groups[key]
        while len(groups) > 1 and sum(group.size for group in groups.values()) > _MOST_BYTES:
            if (oldest := groups.pop(next(iter(groups)))).unpacked:
                _unpack(oldest.cells, oldest.unpacked)

    def close(self) -> None:
        with self._lock:
            self._groups.clear()
            self._footer.cache_clear()
