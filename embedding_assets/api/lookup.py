"""Single arrays by key, at the same cost however many shards there are."""

from bisect import bisect_left

import pyarrow as pa

from embedding_assets.core.references import ArrayRef, ColumnName
from embedding_assets.core.sample import Array
from embedding_assets.store.items import Items
from embedding_assets.store.reader import NotStoredError, array_in
from embedding_assets.store.shard_arrays import ShardArrays, Shards


class Lookup:
    """Keeps where a shard's items are, from the first time that one is asked for."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._known: dict[tuple[str, ColumnName], tuple[pa.Array, Array, Items]] = {}

    def array(self, shard: str, key: str, ref: ArrayRef, number: int) -> Array:
        if (shard, ref.column) not in self._known:
            arrays = ShardArrays(self._shards, shard)
            if not len(arrays):
                raise _not_built(key)
            self._known[shard, ref.column] = arrays.values("key"), *arrays.all_items(ref.column)
        keys, starts, items = self._known[shard, ref.column]
        at = bisect_left(keys, key, key=pa.StringScalar.as_py)
        if at == len(keys) or keys[at].as_py() != key:
            raise _not_built(key)
        own = range(starts[at], starts[at + 1] if at + 1 < len(keys) else len(items.places))
        if 0 <= number < len(own) and items.places["segment"][own[number]] >= 0:
            return array_in(items.read(own[number]), ref)
        with self._shards.dataset.open(shard) as reader:  # It says why there is none.
            return reader.array(key, ref, number)


def _not_built(key: str) -> NotStoredError:
    return NotStoredError(f"The sample {key!r} has not been built yet. Run the pipeline.")
