"""A size-bounded cache of local copies of remote objects.

Each object is downloaded in one pass, and can then be read in any order.
"""

import getpass
import os
import tempfile
import threading
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from embedding_assets.store import locks


def local_job() -> locks.Job:
    """Create a job folder in the temporary directory, after removing those of dead processes."""
    owner = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    root = Path(tempfile.gettempdir(), f"embedding-assets-{owner}")
    root.mkdir(mode=0o700, exist_ok=True)
    with locks.hold(root / "lock", setting="TMPDIR"):
        locks.sweep_jobs(root)
        return locks.Job(root)


@dataclass
class _Copy:
    file: Path
    size: int = 0
    users: int = 0
    fetching: threading.Lock = field(default_factory=threading.Lock)


class Cache:
    """One process's local copies of objects. The least recently used copy is evicted first.

    Copies in use are never evicted, so only they can take the cache past its size limit.
    """

    def __init__(self, most_bytes: float) -> None:
        self._job, self._most_bytes = local_job(), most_bytes
        weakref.finalize(self, _remove, self._job, os.getpid())
        self._copies: OrderedDict[Hashable, _Copy] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    @contextmanager
    def copy_of(self, key: Hashable, fetch: Callable[[Path], object]) -> Iterator[Path]:
        """Yield the path of a local copy. If none is cached, `fetch` is called to write one.

        `key` must differ whenever the content does.
        """
        with self._lock:
            copy = self._copies.setdefault(key, _Copy(self._job.folder / uuid.uuid4().hex))
            self._copies.move_to_end(key)
            copy.users += 1
        try:
            with copy.fetching:
                if not copy.file.exists():
                    self._fetch(copy, fetch)
            yield copy.file
        finally:
            with self._lock:
                copy.users -= 1

    def _fetch(self, copy: _Copy, fetch: Callable[[Path], object]) -> None:
        draft = copy.file.with_suffix(".part")
        try:
            fetch(draft)
            draft.replace(copy.file)
        finally:
            draft.unlink(missing_ok=True)
        with self._lock:
            copy.size = copy.file.stat().st_size
            self._bytes += copy.size
            while self._bytes > self._most_bytes:
                oldest = next((key for key, c in self._copies.items() if not c.users), None)
                if oldest is None:
                    return
                gone = self._copies.pop(oldest)
                gone.file.unlink(missing_ok=True)
                self._bytes -= gone.size


def _remove(job: locks.Job, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits this call, and not the folder.
        job.close()


class Connection:
    """A bucket's client and its cache of local copies. Each process makes its own on first use."""

    def __init__(self, connect: Callable[[], Any], cache_bytes: float) -> None:
        self._connect, self._cache_bytes, self._lock = connect, cache_bytes, threading.Lock()
        self._of_process = cache(lambda pid: (connect(), Cache(cache_bytes)))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._connect, self._cache_bytes)

    def __call__(self) -> tuple[Any, Cache]:
        with self._lock:
            return self._of_process(os.getpid())
