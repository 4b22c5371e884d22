"""File locks, and the locked scratch folders of jobs.

The operating system releases a lock when its process dies.
"""

import errno
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.core.threads import in_background

_JOB_NAME = "job-*@*"
_BEAT_SECONDS = 2.0
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, 524)
"""The errors of a file system that has no locks. 524 is Linux's own ENOTSUPP, which network file
systems let through."""


def _acquire(path: Path, timeout: float, setting: str = "`store:`") -> BaseFileLock:
    """Take a file lock, or raise if the file system has no locks.

    There is no fallback to a marker file, which would outlive a killed job on another host.
    """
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
        self._lock, self._ended = _acquire(self.folder / "alive", -1), threading.Event()
        self._beat()
        in_background(self._keep_beating)

    def _beat(self) -> None:
        """Show other hosts that the job lives, in case its lock does not reach them."""
        with suppress(OSError):
            os.utime(self.folder / "alive")

    def _keep_beating(self) -> None:
        while not self._ended.wait(_BEAT_SECONDS):
            self._beat()

    def close(self) -> None:
        self._ended.set()
        self._lock.release()
        shutil.rmtree(self.folder, ignore_errors=True)


def _refuse_if_it_lives(job: Path) -> None:
    """Raise if a job on another host still has a heartbeat, although its lock is free.

    A job whose lock is free has died, unless the mount keeps each host's locks to itself.
    """

    def last_beat() -> float:
        with (job / "alive").open() as file:  # On NFS, opening it renews its cached times.
            return os.fstat(file.fileno()).st_mtime

    if (host := job.name.partition("@")[2]) != socket.gethostname():
        before, deadline = last_beat(), time.monotonic() + 2.5 * _BEAT_SECONDS
        while time.time() - before < 600 and time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 10)
            if last_beat() != before:
                raise EmbeddingAssetsError(
                    f"A job on {host} is using {job.parent.parent}, and its locks do not reach "
                    "this host, so the two could damage the store. Mount it with shared locks (on "
                    "Lustre `-o flock`, on NFS without `nolock`), or wait for that job to end."
                )


def sweep_jobs(jobs: Path) -> list[str]:
    """Remove the folders of dead jobs, and return the names of the live jobs."""
    living = []
    for folder in jobs.glob(_JOB_NAME):
        try:
            with suppress(FileNotFoundError):
                _acquire(folder / "alive", 0).release()
                _refuse_if_it_lives(folder)
        except Timeout:
            living.append(folder.name.split("-", 2)[2])
        else:
            shutil.rmtree(folder, ignore_errors=True)
    return living
