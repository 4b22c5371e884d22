"""Local copies of objects, bounded in size. Each is downloaded in one pass, then read at will."""

import atexit
import getpass
import os
import tempfile
import threading
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from embedding_assets.store import locks
from embedding_assets.store.s3 import RemotePath


def local_job() -> locks.Job:
    """A folder in the temporary directory. If its process dies, the next to ask removes it."""
    owner = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    root = Path(tempfile.gettempdir(), f"embedding-assets-{owner}")
    root.mkdir(mode=0o700, exist_ok=True)
    with locks.hold(root / "lock"):
        locks.sweep_jobs(root)
        return locks.Job(root)


@dataclass
class _Copy:
    file: Path
    size: int = 0
    users: int = 0
    fetching: threading.Lock = field(default_factory=threading.Lock)


class Cache:
    """One process's copies. Those in use stay, so they alone can take it past its bound."""

    most_bytes = 20e9

    def __init__(self) -> None:
        self._job, self._pid = local_job(), os.getpid()
        atexit.register(self._remove)
        self._copies: OrderedDict[tuple[RemotePath, str], _Copy] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def _remove(self) -> None:
        if os.getpid() == self._pid:  # A forked child inherits this call, and not the folder.
            self._job.close()

    @contextmanager
    def copy_of(self, path: RemotePath, stamp: str, ready: Path | None = None) -> Iterator[Path]:
        """`stamp` tells one content from another. A `ready` file is moved in, not downloaded."""
        with self._lock:
            copy = self._copies.setdefault(
                (path, stamp), _Copy(self._job.folder / uuid.uuid4().hex)
            )
            self._copies.move_to_end((path, stamp))
            copy.users += 1
        try:
            with copy.fetching:
                if not copy.file.exists():
                    self._fetch(path, copy, ready)
            yield copy.file
        finally:
            with self._lock:
                copy.users -= 1

    def _fetch(self, path: RemotePath, copy: _Copy, ready: Path | None) -> None:
        draft = ready or copy.file.with_suffix(".part")
        try:
            if ready is None:
                path.download(draft)
            draft.replace(copy.file)
        finally:
            draft.unlink(missing_ok=True)
        with self._lock:
            copy.size = copy.file.stat().st_size
            self._bytes += copy.size
            while self._bytes > self.most_bytes:
                oldest = next((key for key, c in self._copies.items() if not c.users), None)
                if oldest is None:
                    return
                gone = self._copies.pop(oldest)
                gone.file.unlink(missing_ok=True)
                self._bytes -= gone.size


_making = threading.Lock()


@cache
def _cache_of(pid: int) -> Cache:
    return Cache()


def process_cache() -> Cache:
    with _making:
        return _cache_of(os.getpid())
