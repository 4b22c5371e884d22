"""Locks in object storage: an object that is created only if absent, and renewed while held."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Self

import psutil

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.store.locations import Location

_RENEW_SECONDS = 10.0
_TRUSTED_SECONDS = 30.0
"""After this long with no renewal, as after a suspend, a holder renews before it writes."""
_EXPIRY_SECONDS = 120.0
"""A lease that nobody has renewed for this long is free. This outlasts a request's retries."""
_held: set[str] = set()


def this_host() -> str:
    """Return the host name and the PID namespace, within which a process id has meaning.

    Containers can share a host name, but not their process ids.
    """
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _is_known_dead(content: bytes) -> bool:
    try:
        token, host, pid, _ = json.loads(content)
        if host != this_host():
            return False
        if pid == os.getpid():
            return token not in _held
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, ValueError, TypeError):
        return True
    except psutil.AccessDenied:
        return False


class Lease:
    """A lock in object storage, which a background thread renews while it is held.

    Every write through a `Location` of the same pipeline first checks that the lease is not lost.
    """

    def __init__(self, path: Location, on_wait: Callable[[], None] = lambda: None) -> None:
        self.path, self._guards, self._on_wait = replace(path, guards=[]), path.guards, on_wait
        self._token, self._ended = uuid.uuid4().hex, threading.Event()
        self._lost, self._written, self._lock = False, 0.0, threading.Lock()
        self._renewing = threading.Thread(
            target=self._keep, name="embedding-assets-lease", daemon=True
        )

    def _write(self, **conditions: str) -> None:
        now = time.time()  # The monotonic clock stands still while the machine sleeps.
        content = [self._token, this_host(), os.getpid(), now]
        self.path.put(json.dumps(content).encode(), **conditions)
        self._written = now

    def _etag(self) -> str:
        return '"' + self.path.stat().stamp.partition(":")[2] + '"'

    def _is_ours(self) -> bool:
        with suppress(FileNotFoundError):
            return self._token.encode() in self.path.read_bytes()
        return False

    def __enter__(self) -> Self:
        _held.add(self._token)
        try:
            self._acquire()
        except BaseException:
            _held.discard(self._token)
            raise
        self._renewing.start()
        self._guards.append(self._check)
        return self

    def _acquire(self) -> None:
        start, warned = time.monotonic(), False
        seen = "", start
        while True:
            with suppress(FileExistsError):
                return self._write(IfNoneMatch="*")
            with suppress(FileExistsError, FileNotFoundError):
                etag, content = self._etag(), self.path.read_bytes()
                if self._token.encode() in content:  # Written, though the answer was lost.
                    return None
                seen = seen if seen[0] == etag else (etag, time.monotonic())
                if _is_known_dead(content) or time.monotonic() - seen[1] > _EXPIRY_SECONDS:
                    return self._write(IfMatch=etag)
            if not warned and (warned := time.monotonic() - start > 2):
                self._on_wait()
            time.sleep(min(0.1 + (time.monotonic() - start) / 10, 5))

    def _renew(self) -> None:
        with self._lock:
            with suppress(FileExistsError, FileNotFoundError):
                etag = self._etag()
                if self._is_ours():
                    self._write(IfMatch=etag)
                    return
            # A write whose answer was lost is refused when it is tried again.
            self._lost = not self._is_ours()

    def _keep(self) -> None:
        while not self._lost and not self._ended.wait(_RENEW_SECONDS):
            with suppress(OSError, EmbeddingAssetsError):  # `_check` will meet it again.
                self._renew()

    def _check(self) -> None:
        if not self._lost and abs(time.time() - self._written) >= _TRUSTED_SECONDS:
            self._renew()
        if self._lost and not self._ended.is_set():
            raise EmbeddingAssetsError(
                f"This job has lost its lock {self.path}, so it stops. Another job may take a lock "
                f"whose holder is suspended or cut off for {_EXPIRY_SECONDS:g} seconds. Run again; "
                "finished shards are kept."
            )

    def __exit__(self, *_: object) -> None:
        self._guards.remove(self._check)
        self._ended.set()
        self._renewing.join()
        with self._lock, suppress(OSError, EmbeddingAssetsError):  # Then it expires.
            if self._is_ours():
                self.path.unlink()
        _held.discard(self._token)


def sweep_leases(ours: Lease) -> list[str]:
    """Remove the dead leases in the folder of `ours`, and return the names of the live ones."""
    folder, living = ours.path.parent, []
    found = folder.objects(deep=False)
    now = max((status.modified for status in found.values()), default=0)
    for name, status in found.items():
        with suppress(FileNotFoundError):
            if now - status.modified > _EXPIRY_SECONDS or _is_known_dead(
                (folder / name).read_bytes()
            ):
                (folder / name).unlink()
            else:
                living.append(name)
    return living
