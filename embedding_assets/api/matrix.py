"""One array of many samples, stacked."""

from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.api.samples import Request, Samples
from embedding_assets.compute.threads import in_order
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.references import ArrayRef
from embedding_assets.core.sample import Array
from embedding_assets.store.items import Items
from embedding_assets.store.reader import array_in


def read_matrix(samples: Samples, ref: ArrayRef, threads: int) -> tuple[list[str], Array]:
    """In the order of `samples.keys`, if there are any."""
    parts = list(samples.parts(Request([ref.column]), threads))
    if not parts:
        return [], _no_rows(samples, ref)
    keys = pa.chunked_array([part.keys for part in parts], pa.string()).cast(pa.large_string())
    items = Items.joined(part.items[ref.column] for part in parts)
    if samples.keys is not None:
        order = pc.index_in(samples.keys, keys).drop_null()
        keys, items = keys.take(order), items.take(order.to_numpy())
    arrays = items.read(0)
    first = array_in(arrays, ref)
    out = np.empty((len(keys), *first.shape), first.dtype)
    copy = items.copier(ref.array or next(iter(arrays)), out)
    with closing(in_order(copy, items.by_segment(), threads)) as copied:
        if not all(copied):
            raise PipelineError(
                f"The arrays of {ref} differ in shape, so they make no matrix. Read them with "
                "`torch` and its `collate` or `buckets`."
            )
    return keys.to_numpy().tolist(), out


def _no_rows(samples: Samples, ref: ArrayRef) -> Array:
    """With the shape and dtype of any kept sample's array, if there is one."""
    for part in samples._replace(split=None, keys=None).parts(Request([ref.column]), 1):
        return array_in(part.items[ref.column].read(0), ref)[None][:0]
    return np.empty((0, 0), np.float32)
