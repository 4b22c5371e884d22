"""The connection to S3-compatible object storage. Every request goes through `request`."""

import errno
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError, install_hint
from embedding_assets.core.options import S3
from embedding_assets.store.cache import Cache

T = TypeVar("T")

_PAUSES = (0.2, 0.5, 1, 2, 4, 8, 8, 8)
"""Seconds between the tries of one request."""
_CLIENT_LIBRARIES = ("aiobotocore", "aiohttp", "botocore", "fsspec", "urllib3")


def _connect() -> Any:
    try:
        import s3fs
    except ImportError:
        raise PipelineError(f"An {S3} path needs s3fs; {install_hint('s3')}.") from None
    once = {"retries": {"total_max_attempts": 1}}
    system = s3fs.S3FileSystem(
        use_listings_cache=False, skip_instance_cache=True, config_kwargs=once
    )
    system.retries = 1
    return system


def _status_code(error: BaseException) -> int:
    response = getattr(error.__cause__ or error, "response", None)
    metadata = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
    return int(metadata.get("HTTPStatusCode", 0))


class ObjectStorage:
    """One pipeline's client and local copies. Each process makes its own, when it needs them."""

    def __init__(self, cache_bytes: float) -> None:
        self._cache_bytes, self._lock = cache_bytes, threading.Lock()
        self._by_process: dict[int, tuple[Any, Cache]] = {}

    def _own(self) -> tuple[Any, Cache]:
        with self._lock:
            if os.getpid() not in self._by_process:
                self._by_process[os.getpid()] = _connect(), Cache(self._cache_bytes)
            return self._by_process[os.getpid()]

    @property
    def cache(self) -> Cache:
        return self._own()[1]

    def request(self, address: str, call: Callable[[Any], T]) -> T:
        """Transient errors are retried. No server's words are passed on: they can quote a key."""
        system, pauses = self._own()[0], iter(_PAUSES)
        while True:
            try:
                return call(system)
            except FileNotFoundError:
                raise FileNotFoundError(errno.ENOENT, "No such object or bucket", address) from None
            except Exception as error:
                kind, status = type(error).__name__, _status_code(error)
                if status in (409, 412):
                    raise FileExistsError(errno.EEXIST, "Another writer won", address) from None
                if (
                    isinstance(error, PermissionError)
                    or "Credential" in kind
                    or 400 <= status < 408
                ):
                    raise EmbeddingAssetsError(
                        f"Access to {address} was refused ({status or kind}). Check the path, "
                        "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
                    ) from None
                of_this_disk = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
                of_the_client = type(error).__module__.startswith(_CLIENT_LIBRARIES)
                if of_this_disk or not (isinstance(error, OSError) or of_the_client):
                    raise
                if (pause := next(pauses, None)) is None:
                    problem = f"The object store does not answer ({status or kind})"
                    raise ConnectionError(errno.ECONNABORTED, problem, address) from None
                time.sleep(pause)
