"""Locks that the operating system lets go when their process dies, and the jobs that hold them."""

import errno
import os
import shutil
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from embedding_assets.core.errors import EmbeddingAssetsError

_JOB_NAME = "job-*@*"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, 524)
"""The last is Linux's own ENOTSUPP, which network file systems let through."""


def _acquire(path: Path, timeout: float, setting: str = "`store:`") -> BaseFileLock:
    """Never a marker file in place of a lock: it would outlive a killed job on another host."""
    lock = FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        raise EmbeddingAssetsError(
            f"The file system of {path.parent} gives no file locks ({error.strerror}), which keep "
            f"jobs apart. Point {setting} at one that does, such as a local disk, or mount this "
            "one with locks (on Lustre, `-o flock`; on NFS, with its lock service running)."
        ) from None
    return lock


@contextmanager
def hold(
    path: Path, on_wait: Callable[[], None] = lambda: None, *, setting: str = "`store:`"
) -> Iterator[None]:
    """Hold the lock at `path`, calling `on_wait` first if another process keeps it for long.

    `setting` is what the user changes to move `path`.
    """
    try:
        lock = _acquire(path, 2, setting)
    except Timeout:
        on_wait()
        lock = _acquire(path, -1, setting)
    try:
        yield
    finally:
        lock.release()


class Job:
    """One writer's scratch folder, locked for as long as the writer lives."""

    def __init__(self, jobs: Path) -> None:
        self.folder = jobs / f"job-{uuid.uuid4().hex[:8]}-pid{os.getpid()}@{socket.gethostname()}"
        self.folder.mkdir(parents=True)
        self._lock = _acquire(self.folder / "alive", -1)

    def close(self) -> None:
        self._lock.release()
        shutil.rmtree(self.folder, ignore_errors=True)


def sweep_jobs(jobs: Path) -> list[str]:
    """Remove what dead jobs left behind, and name the living."""
    living = []
    for folder in jobs.glob(_JOB_NAME):
        try:
            with suppress(FileNotFoundError):
                _acquire(folder / "alive", 0).release()
        except Timeout:
            living.append(folder.name.split("-", 2)[2])
        else:
            shutil.rmtree(folder, ignore_errors=True)
    return living
