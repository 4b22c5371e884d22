"""The source's order: every key with its shard, in pages, so that a new file adds only a page.

`order.parquet` has a row for each page, with the page's shards as runs. A page holds only keys, is
named by their digest, and never changes. In format 1, `order.parquet` itself was the only page.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.core.sample import Array
from embedding_assets.store import tables
from embedding_assets.store.locations import Location
from embedding_assets.store.store import Store, shard_name
from embedding_assets.store.tables import NoFacts


def page_file(store: Store, page: str) -> Location:
    return store.key_pages / f"{page}.parquet"


def order_table(pages: Iterable[tuple[str, Array]]) -> pa.Table:
    """Build the table for `order.parquet`, from each page's name and its keys' shard numbers."""
    names, numbers, runs, kind = [], [], [], pa.list_(pa.int32())
    for name, shards in pages:
        ends = np.flatnonzero(np.diff(shards, append=-1))
        names.append(name)
        numbers.append(shards[ends])
        runs.append(np.diff(ends, prepend=-1).astype(np.int32))
    columns = pa.array(names, pa.string()), pa.array(numbers, kind), pa.array(runs, kind)
    return pa.table(list(columns), ["page", "shards", "runs"])


def shards_by_page(order: pa.Table) -> Iterator[tuple[str, Array]]:
    """Yield each page's name and its keys' shard numbers. This reverses `order_table`."""
    for page, shards, runs in zip(*order.columns, strict=True):
        yield page.as_py(), np.repeat(shards.values.to_numpy(), runs.values.to_numpy())


def page_files(store: Store) -> list[Location]:
    order = store.open_table(store.order, NoFacts)[0]
    pages = order["page"].to_pylist() if "page" in order.column_names else []
    return [page_file(store, page) for page in pages]


def keys_in_order(store: Store) -> Iterator[tuple[pa.ChunkedArray, Array]]:
    """Yield the keys of each page, and their shard numbers."""
    order = store.read_table(store.order, NoFacts)[0]
    if "key" in order.column_names:
        yield order["key"], order["shard"].cast(pa.int32()).to_numpy()
        return
    for page, shards in shards_by_page(order):
        yield tables.read_table(page_file(store, page), NoFacts)[0]["key"], shards


def shards_of(store: Store, keys: pa.Array) -> dict[str, list[str]]:
    """Return those of the keys that the store has, by shard."""
    found: dict[str, list[str]] = {}
    for page, shards in keys_in_order(store):
        wanted = pc.is_in(page, keys).to_numpy()
        for key, number in zip(page.filter(wanted).to_pylist(), shards[wanted], strict=True):
            found.setdefault(shard_name(number), []).append(key)
    return found
