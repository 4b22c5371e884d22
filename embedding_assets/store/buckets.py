"""Reads a source's files from Google Cloud Storage and Azure Blob Storage."""

import errno
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError, install_hint
from embedding_assets.store.cache import Cache, Connection
from embedding_assets.store.status import Status

T = TypeVar("T")

_REMEDIES = {
    "gs": "Check the path. A private bucket needs `gcloud auth application-default login`, or "
    "GOOGLE_APPLICATION_CREDENTIALS.",
    "az": "Check the path and AZURE_STORAGE_ACCOUNT_NAME. A public container needs "
    "AZURE_STORAGE_ANON=true, and a private one `az login` or AZURE_STORAGE_ACCOUNT_KEY.",
}


def _connect(scheme: str) -> Any:
    options = {"use_listings_cache": False, "skip_instance_cache": True}
    try:
        if scheme == "gs":
            from gcsfs.core import GCSFileSystem

            return GCSFileSystem(**options)
        from adlfs import AzureBlobFileSystem

        return AzureBlobFileSystem(**options)
    except ImportError:
        raise PipelineError(f"To read a {scheme}:// path, {install_hint(scheme)}.") from None


def _status(info: dict[str, Any]) -> Status:
    if info["type"] != "file":
        return Status("directory")
    mark = str(info.get("generation") or info["etag"]).strip('"')
    return Status("file", info["size"], f"{info['size']}:{mark}")


class Buckets:
    """Read-only access to the objects under `gs://` or `az://`.

    Each process makes its own client and local copies. The client retries by itself.
    """

    def __init__(self, scheme: str, cache_bytes: float) -> None:
        self._scheme, self._own = scheme, Connection(partial(_connect, scheme), cache_bytes)

    def _request(self, address: str, call: Callable[[Any, Cache], T]) -> T:
        try:
            return call(*self._own())
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such object or bucket", address) from None
        except Exception as error:
            if isinstance(error, EmbeddingAssetsError) or getattr(error, "filename", None):
                raise
            # The server's own words can quote a signature.
            code = getattr(error, "status_code", None) or getattr(error, "code", "")
            cause = f"{type(error).__name__} {code}".strip()
            raise EmbeddingAssetsError(
                f"{address} could not be read ({cause}). {_REMEDIES[self._scheme]}"
            ) from None

    def stat(self, address: str) -> Status:
        return _status(self._request(address, lambda system, _: system.info(address)))

    def objects(self, address: str) -> dict[str, Status]:
        prefix = address.partition("://")[2] + "/"
        found = self._request(address, lambda system, _: system.find(address, detail=True))
        names = (name for name in found if name.startswith(prefix) and not name.endswith("/"))
        return {name.removeprefix(prefix): _status(found[name]) for name in names}

    def on_disk(self, address: str, stamp: str) -> AbstractContextManager[Path]:
        def download(file: Path) -> None:
            self._request(address, lambda system, _: system.get_file(address, str(file)))

        return self._request(address, lambda _, cache: cache.copy_of((address, stamp), download))
