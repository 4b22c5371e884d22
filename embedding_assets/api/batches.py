"""Streams the kept samples as Arrow record batches, in bounded memory."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from embedding_assets.api.matrix import example_of, stacked
from embedding_assets.api.samples import Part, Request, Samples
from embedding_assets.core.references import ArrayRef
from embedding_assets.core.source_columns import ColumnType, as_type

_BATCH_ROWS = 8192


def record_batches(
    samples: Samples, refs: Mapping[str, ArrayRef], request: Request, names: Sequence[str]
) -> pa.RecordBatchReader:
    """Return a reader of record batches with `key` and the given `names`.

    All batches share one schema, so a first pass over the source columns finds their types.
    """
    types = {name: ColumnType() for name in request.source_columns}
    for part in samples.parts(Request(source_columns=list(types))) if types else ():
        for name, cells in part.cells.items():
            for cell in cells:
                types[name].add(cell)
    examples = {name: example_of(samples, ref) for name, ref in refs.items()}
    kinds = {name: kind.arrow for name, kind in types.items()}
    kinds |= dict.fromkeys(request.clusters, pa.int64())
    kinds |= {n: pa.list_(pa.from_numpy_dtype(e.dtype), e.shape[1]) for n, e in examples.items()}
    schema = pa.schema((n, kinds.get(n, pa.string())) for n in dict.fromkeys(["key", *names]))

    def values(part: Part, name: str, rows: slice) -> pa.Array:
        if name in refs:
            items = part.items[refs[name].column].take(np.arange(len(part.keys))[rows])
            found = stacked(items.take(np.flatnonzero(stored := items.are_stored)), examples[name])
            if not found.size:
                return pa.nulls(len(stored), kinds[name])
            vectors = pa.FixedSizeListArray.from_arrays(found.ravel(), type=kinds[name])
            return (
                vectors
                if stored.all()
                else vectors.take(pa.array(stored.cumsum() - 1, mask=~stored))
            )
        if name in part.cells:
            return pa.array([as_type(v, kinds[name]) for v in part.cells[name][rows]], kinds[name])
        texts = part.keys if name == "key" else part.values.get(name, part.splits)
        return pa.array(texts[rows], pa.string())

    def batches() -> Iterator[pa.RecordBatch]:
        for part in samples.parts(request):
            for start in range(0, len(part.keys), _BATCH_ROWS):
                rows = slice(start, start + _BATCH_ROWS)
                yield pa.record_batch([values(part, name, rows) for name in schema.names], schema)

    return pa.RecordBatchReader.from_batches(schema, batches())
