"""Locks that the operating system lets go when their process dies, and the jobs that hold them."""

import os
import shutil
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_JOB_NAME = "job-*@*"


@contextmanager
def hold(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold the lock at `path`, calling `on_wait` first if another process keeps it for long."""
    lock = FileLock(path)
    try:
        lock.acquire(timeout=2)
    except Timeout:
        on_wait()
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


class Job:
    """One writer's scratch folder, locked for as long as the writer lives."""

    def __init__(self, jobs: Path) -> None:
        self.folder = jobs / f"job-{uuid.uuid4().hex[:8]}-pid{os.getpid()}@{socket.gethostname()}"
        self.folder.mkdir(parents=True)
        self._lock = FileLock(self.folder / "alive", thread_local=False)
        self._lock.acquire()

    def close(self) -> None:
        self._lock.release()
        shutil.rmtree(self.folder, ignore_errors=True)


def sweep_jobs(jobs: Path) -> list[str]:
    """Remove what dead jobs left behind, and name the living."""
    living = []
    for folder in jobs.glob(_JOB_NAME):
        try:
            with suppress(FileNotFoundError), FileLock(folder / "alive", timeout=0):
                pass
        except Timeout:
            living.append(folder.name.split("-", 2)[2])
        else:
            shutil.rmtree(folder, ignore_errors=True)
    return living
