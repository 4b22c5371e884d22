"""Looks up single arrays by key, at a cost that does not grow with the number of shards."""

from bisect import bisect_left
from functools import cached_property

import numpy as np
import pyarrow as pa

from embedding_assets.api.samples import strings
from embedding_assets.core.hashes import hashes_of, joined
from embedding_assets.core.references import ArrayRef, ColumnName
from embedding_assets.core.sample import Array
from embedding_assets.sources.base import printable
from embedding_assets.store.items import Items
from embedding_assets.store.order import keys_in_order, shards_of
from embedding_assets.store.reader import NotStoredError, array_in
from embedding_assets.store.shard_arrays import BulkReadContext, ShardArrays
from embedding_assets.store.store import shard_name


class Lookup:
    """Reads one sample's array by key. Caches a shard's item locations on first use."""

    def __init__(self, shards: BulkReadContext) -> None:
        self._shards = shards
        self._known: dict[tuple[str, ColumnName], tuple[pa.Array, Array, Items]] = {}

    @cached_property
    def _hashed_keys(self) -> tuple[Array, Array]:
        """The sorted hashes of all keys, and the shard number of each key."""
        pages = [(hashes_of(strings(k)), s) for k, s in keys_in_order(self._shards.dataset.store)]
        hashes = joined((hashes for hashes, _ in pages), np.uint64)
        order = np.argsort(hashes)
        return hashes[order], joined((shards for _, shards in pages), np.int32)[order]

    def array(self, key: str, ref: ArrayRef, number: int) -> Array:
        hashes, shards = self._hashed_keys
        is_text = isinstance(key, str) and key == printable(key)
        wanted = hashes_of([key] * is_text)
        found = [
            shard_name(n)
            for h in wanted
            for n in shards[hashes.searchsorted(h) : hashes.searchsorted(h, "right")]
        ]
        if len(found) > 1:  # Two keys share a hash.
            found = list(shards_of(self._shards.dataset.store, pa.array([key])))
        if not found:
            raise NotStoredError(f"There is no sample with the key {key!r}. Keys are strings.")
        return self._array_in(found[0], key, ref, number)

    def _array_in(self, shard: str, key: str, ref: ArrayRef, number: int) -> Array:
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
