"""An exact search for the samples nearest to many vectors at once, one shard at a time."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.core.errors import PipelineError
from embedding_assets.core.sample import Array

_SCORES_AT_ONCE = 1 << 23
_PAIRS_AT_ONCE = 1 << 13
_ROUNDING = 1e-4
"""An upper bound on the rounding error of a float32 dot product of unit vectors."""
_HITS = pa.schema(
    {
        "query": pa.int64(),
        "key": pa.large_string(),
        "score": pa.float64(),
        "shard": pa.int32(),
        "item": pa.int32(),
    }
)


class ShardVectors(NamedTuple):
    """The unit vectors of one shard's samples. A sample has one for each of its items."""

    shard: str
    keys: pa.Array
    starts: Array
    """The first row of each sample."""
    numbers: Array
    """For each row, the number of its item."""
    vectors: Array


def nearest(
    queries: Array, shards: Iterable[ShardVectors], count: int, own_keys: pa.Array | None = None
) -> pa.Table:
    """Return up to `count` samples for each unit vector, best first, each with its best item.

    A query never finds the sample that `own_keys` names for it. Equal scores go by key.
    """
    best, floors = _HITS.empty_table(), np.full(len(queries), -2.0)
    for shard in shards:
        if shard.vectors.shape[1] != queries.shape[1]:
            raise PipelineError(
                f"The stored vectors have {shard.vectors.shape[1]} dimensions and the query has "
                f"{queries.shape[1]}. Both must come from one model, such as SigLIP or CLIP."
            )
        selves = np.full(len(queries), -1)
        if own_keys is not None:
            selves = pc.index_in(own_keys, shard.keys.cast(own_keys.type)).fill_null(-1).to_numpy()
        found, step = [best], max(1, _SCORES_AT_ONCE // len(shard.vectors))
        for start in range(0, len(queries), step):
            block = slice(start, start + step)
            found.append(_hits(shard, queries[block], start, floors[block], selves[block], count))
        best = _first_of_each(pa.concat_tables(found), count)
        last = best.filter(ranks_of(best) == count - 1)
        floors[last["query"].to_numpy()] = last["score"].to_numpy()
    return best


def ranks_of(hits: pa.Table) -> Array:
    """Return each hit's rank among the hits of its query, counted from 0."""
    queries = hits["query"].to_numpy()
    return np.asarray(np.arange(len(queries)) - queries.searchsorted(queries))


def _first_of_each(hits: pa.Table, count: int) -> pa.Table:
    hits = hits.sort_by([("query", "ascending"), ("score", "descending"), ("key", "ascending")])
    return hits.filter(ranks_of(hits) < count)


def _hits(
    shard: ShardVectors, queries: Array, first: int, floors: Array, selves: Array, count: int
) -> pa.Table:
    """Return the best `count` samples of one shard for each query.

    A matrix product finds the few candidate rows. Each candidate's score is then recomputed by
    itself, so that equal vectors tie wherever they are stored.
    """
    owners = np.repeat(np.arange(len(shard.keys)), np.diff(shard.starts, append=len(shard.vectors)))
    scores = queries @ shard.vectors.T
    has_several = len(owners) > len(shard.keys)
    by_sample = np.maximum.reduceat(scores, shard.starts, axis=1) if has_several else scores
    if by_sample.shape[1] > count + 1:  # One more, as the query's own sample may be among them.
        floors = np.maximum(floors, np.partition(by_sample, -count - 1, axis=1)[:, -count - 1])
    asking, rows = np.nonzero(scores >= (floors - _ROUNDING).astype(np.float32)[:, None])
    is_other = owners[rows] != selves[asking]
    asking, rows = asking[is_other], rows[is_other]
    exact = np.empty(len(rows))
    for start in range(0, len(rows), _PAIRS_AT_ONCE):
        some = slice(start, start + _PAIRS_AT_ONCE)
        exact[some] = (queries[asking[some]].astype(np.float64) * shard.vectors[rows[some]]).sum(1)
    order = np.argsort(-exact, kind="stable")
    pairs = asking[order] * len(shard.keys) + owners[rows[order]]
    chosen = order[np.unique(pairs, return_index=True)[1]]
    columns = [
        first + asking[chosen],
        shard.keys.take(owners[rows[chosen]]).cast(pa.large_string()),
        exact[chosen].clip(-1, 1),
        np.full(len(chosen), int(shard.shard), np.int32),
        shard.numbers[rows[chosen]].astype(np.int32),
    ]
    return _first_of_each(pa.table(columns, schema=_HITS), count)
