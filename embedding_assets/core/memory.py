"""Tunes Python's garbage collector and glibc's allocator for a run."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_ARENA_MAX = -8


def limit_arenas() -> None:
    """Limit glibc's malloc to one arena per core, unless MALLOC_ARENA_MAX is set.

    By default glibc makes up to eight arenas per core, and each keeps tens of megabytes of freed
    pixels. A run has enough threads to fill them all.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, max(2, os.cpu_count() or 1))


@contextmanager
def rare_collections() -> Iterator[None]:
    """Run the garbage collector less often during the block.

    With torch and Dagster imported, a full collection stops every thread for half a second. By
    default, the rows of a few shards are enough to trigger one.
    """
    before = gc.get_threshold()
    gc.set_threshold(100_000, 20, 20)
    try:
        yield
    finally:
        gc.set_threshold(*before)
