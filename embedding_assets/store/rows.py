"""An Arrow table that reads as a mapping by key."""

from bisect import bisect_right
from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc

T = TypeVar("T")

_BLOCK = 128


class KeyedRows(Mapping[str, T]):
    """A mapping over an Arrow table, which must be sorted by `key`.

    Rows become Python objects only when they are asked for. `convert` makes the objects for a block
    of keys at a time, which costs little more than one row does.
    """

    def __init__(self, table: pa.Table, convert: Callable[[pa.Table], dict[str, T]]) -> None:
        self.table, self._convert = table, convert
        keys = table["key"].combine_chunks()
        ends = pc.indices_nonzero(pc.not_equal(keys[1:], keys[:-1]))
        self._count = len(ends) + 1 if len(keys) else 0
        starts = [ends[n - 1].as_py() + 1 if n else 0 for n in range(0, self._count, _BLOCK)]
        self._first_keys = [keys[start].as_py() for start in starts]
        self._bounds = [*starts, len(keys)]
        self._blocks: dict[int, dict[str, T]] = {-1: {}}
        self._whole: dict[str, T] | None = None

    def _block(self, number: int) -> dict[str, T]:
        if number not in self._blocks:
            start, stop = self._bounds[number : number + 2]
            self._blocks.setdefault(number, self._convert(self.table[start:stop]))
        return self._blocks[number]

    def whole(self) -> dict[str, T]:
        """Return every row, for a reader that will want most of them."""
        if self._whole is None:
            self._whole = self._convert(self.table)
            for block in self._blocks.values():  # A caller may have changed those objects.
                self._whole |= block
        return self._whole

    def __getitem__(self, key: str) -> T:
        return (self._whole or self._block(bisect_right(self._first_keys, key) - 1))[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.whole())

    def items(self) -> ItemsView[str, T]:
        return self.whole().items()

    def values(self) -> ValuesView[T]:
        return self.whole().values()

    def __len__(self) -> int:
        return self._count

    def where(self, column: str, value: str) -> dict[str, T]:
        """Return the rows that have `value` in `column`."""
        return self._convert(self.table.filter(pc.equal(self.table[column], value)))
