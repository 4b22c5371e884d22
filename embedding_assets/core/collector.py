"""Keeping Python's cycle collector out of a run's way."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def rare_collections() -> Iterator[None]:
    """With torch and Dagster imported, a full collection stops every thread for half a second, and
    by default the rows of a few shards bring one about."""
    before = gc.get_threshold()
    gc.set_threshold(100_000, 20, 20)
    try:
        yield
    finally:
        gc.set_threshold(*before)
