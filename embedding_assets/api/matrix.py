"""Stacks one array of many samples into a matrix.

The calling thread reads the tables while other threads copy the arrays.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.api.samples import Part, Request, Samples, strings
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.references import ArrayRef
from embedding_assets.core.sample import Array
from embedding_assets.core.threads import in_order
from embedding_assets.store.items import Items
from embedding_assets.store.reader import NotStoredError, array_in
from embedding_assets.store.samples import ScanFacts
from embedding_assets.store.segment_reader import Segment

_WHOLE_BYTES = 1 << 28
_ROW_COST_BYTES = 1 << 16
"""Reading a row by itself takes about as long as reading this much more of its segment."""


class _Copy(NamedTuple):
    """A task: copy the items at `positions`, all in `segment`, to the same positions of `out`."""

    items: Items
    segment: Segment
    positions: Array
    out: Array


def read_matrix(
    samples: Samples, ref: ArrayRef, pooled: bool, threads: int
) -> tuple[list[str], Array]:
    """Return the samples' keys and their stacked arrays, in the order of `samples.keys` if set."""
    for part in _with_arrays(samples, Request([ref.column])):
        arrays = part.items[ref.column].read(0)
        break
    else:
        return [], example_of(samples, ref)
    first, name = array_in(arrays, ref), ref.array or next(iter(arrays))
    whole_files = pooled and samples.keys is None
    parts: Iterable[Part] = _with_arrays(samples, Request([ref.column], checksums=not whole_files))
    if samples.keys is not None:
        parts = [_in_the_order_of(samples.keys, list(parts), ref)]
    store = samples.shards.dataset.store
    most = store.open_table(store.order, ScanFacts)[1].facts.samples
    # Memory that is never written costs nothing, but more than there is may be refused.
    if isinstance(parts, list) or most * first.nbytes > psutil.virtual_memory().available:
        parts = list(parts)
        most = sum(len(part.keys) for part in parts)
    keys, out = list[str](), np.empty((most, *first.shape), first.dtype)

    def copies() -> Iterator[_Copy]:
        for part in parts:
            items, start = part.items[ref.column], len(keys)
            keys.extend(strings(part.keys))
            if len(keys) > most:
                raise NotStoredError("A run is changing the samples. Read them when it has ended.")
            yield from (_Copy(items, *found, out[start:]) for found in items.by_segment())

    with closing(in_order(_Copier(name, whole_files), copies(), threads, most)) as copied:
        if not all(copied):
            raise PipelineError(
                f"The arrays of {ref} differ in shape, so they make no matrix. Read them with "
                "`torch` and its `collate` or `buckets`."
            )
    out.resize((len(keys), *first.shape), refcheck=False)
    return keys, out


def _with_arrays(samples: Samples, request: Request) -> Iterator[Part]:
    """Yield the parts without the samples that have no array because the field is optional."""
    for part in samples.parts(request):
        [(column, items)] = part.items.items()
        if (at := np.flatnonzero(items.are_stored)).size == len(part.keys):
            yield part
        elif at.size:
            yield Part(part.keys.take(at), items={column: items.take(at)})


def _in_the_order_of(wanted: pa.Array, parts: list[Part], ref: ArrayRef) -> Part:
    keys = pa.concat_arrays([part.keys.cast(pa.large_string()) for part in parts])
    order = pc.index_in(wanted, keys).drop_null()
    items = Items.joined(part.items[ref.column] for part in parts).take(order.to_numpy())
    return Part(keys.take(order), items={ref.column: items})


def example_of(samples: Samples, ref: ArrayRef) -> Array:
    """Return a matrix of no rows, with the shape and dtype of any kept sample's array."""
    for part in _with_arrays(samples._replace(split=None, keys=None), Request([ref.column])):
        return array_in(part.items[ref.column].read(0), ref)[None][:0]
    return np.empty((0, 0), np.float32)


def stacked(items: Items, example: Array) -> Array:
    """Return pooled vectors as one matrix."""
    out = np.empty((len(items.places), *example.shape[1:]), example.dtype)
    copy = _Copier("embedding", whole_files=False)
    if not all(copy(_Copy(items, *found, out)) for found in items.by_segment()):
        raise PipelineError("The vectors differ in width, so they make no matrix. Use `torch`.")
    return out


class _Copier(threading.local):
    """Copies arrays from segments into a matrix.

    Each thread reuses its buffer, because page faults on a new buffer cost more than the read.
    """

    def __init__(self, name: str, whole_files: bool) -> None:
        self._name, self._whole_files, self._buffer = name, whole_files, np.empty(0, np.uint8)

    def __call__(self, copy: _Copy) -> bool:
        """Run one copy task. Return False if an array's shape does not fit the matrix."""
        items, segment, positions, out = copy
        size = segment.facts.bytes
        if not self._whole_files and size > min(len(positions) * _ROW_COST_BYTES, _WHOLE_BYTES):
            return self._one_by_one(copy)
        if len(self._buffer) < size:
            self._buffer = np.empty(size, np.uint8)
        if (all_rows := segment.all_rows(self._name, self._buffer)) is None:
            return not self._whole_files and self._one_by_one(copy)
        if all_rows.shape[1:] != out.shape[1:]:
            return False
        rows, start, stop = items.places["row"][positions], positions[0], positions[-1] + 1
        if stop - start == len(positions) and rows.max() < len(all_rows):
            all_rows.take(rows, 0, out[start:stop], mode="clip")  # "raise" would copy twice.
        else:
            out[positions] = all_rows[rows]
        return True

    def _one_by_one(self, copy: _Copy) -> bool:
        for position in copy.positions.tolist():
            if (array := copy.items.read(position)[self._name]).shape != copy.out.shape[1:]:
                return False
            copy.out[position] = array
        return True
