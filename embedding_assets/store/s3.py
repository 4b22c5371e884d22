"""Paths in S3-compatible object storage. Every request goes through `_request`."""

import errno
import os
import posixpath
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError, install_hint
from embedding_assets.core.options import S3

T = TypeVar("T")

_PAUSES = (0.2, 0.5, 1, 2, 4, 8, 8, 8)
"""Seconds between the tries of one request."""
_CLIENT_LIBRARIES = ("aiobotocore", "aiohttp", "botocore", "fsspec", "urllib3")


class ObjectStatus(NamedTuple):
    st_size: int
    etag: str
    st_mtime: float
    """By the server's clock."""

    @classmethod
    def of(cls, info: dict[str, Any]) -> "ObjectStatus":
        return cls(info["size"], info["ETag"].strip('"'), info["LastModified"].timestamp())


@lru_cache(1)
def _file_system(*_renewed_when_these_change: object) -> Any:
    try:
        import s3fs
    except ImportError:
        raise PipelineError(f"An {S3} path needs s3fs; {install_hint('s3')}.") from None
    once = {"retries": {"total_max_attempts": 1}}
    found = s3fs.S3FileSystem(
        use_listings_cache=False, skip_instance_cache=True, config_kwargs=once
    )
    found.retries = 1
    return found


def _status_code(error: BaseException) -> int:
    response = getattr(error.__cause__ or error, "response", None)
    return (
        int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
        if isinstance(response, dict)
        else 0
    )


def _request(path: "RemotePath", call: Callable[[Any], T]) -> T:
    """Passing errors are tried again. No server's words are passed on: they can quote a key."""
    settings = map(os.environ.get, ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID"))
    system, pauses = _file_system(os.getpid(), *settings), iter(_PAUSES)
    while True:
        try:
            return call(system)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such object or bucket", str(path)) from None
        except Exception as error:
            kind, status = type(error).__name__, _status_code(error)
            if status in (409, 412):
                raise FileExistsError(
                    errno.EEXIST, "Another writer came first", str(path)
                ) from None
            if isinstance(error, PermissionError) or "Credential" in kind or 400 <= status < 408:
                raise EmbeddingAssetsError(
                    f"Access to {path} was refused ({status or kind}). Check the path, "
                    "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
                ) from None
            of_this_disk = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            of_the_client = type(error).__module__.startswith(_CLIENT_LIBRARIES)
            if of_this_disk or not (isinstance(error, OSError) or of_the_client):
                raise
            if (pause := next(pauses, None)) is None:
                problem = f"The object store does not answer ({status or kind})"
                raise ConnectionError(errno.ECONNABORTED, problem, str(path)) from None
            time.sleep(pause)


@dataclass(frozen=True, order=True)
class RemotePath:
    """The part of `pathlib.Path` that we use, for `s3://bucket/key`.

    It is no `os.PathLike`, so that handing it to the operating system fails at once.
    """

    key: str
    """With its bucket, and without the scheme."""

    def __str__(self) -> str:
        return S3 + self.key

    def __truediv__(self, name: str | os.PathLike[str]) -> "RemotePath":
        return RemotePath(posixpath.normpath(f"{self.key}/{os.fspath(name)}"))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def stem(self) -> str:
        return PurePosixPath(self.key).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(posixpath.dirname(self.key) or self.key)

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def _info(self) -> dict[str, Any]:
        try:
            return dict(_request(self, lambda system: system.info(self.key, refresh=True)))
        except FileNotFoundError:
            return {"type": None}

    def exists(self) -> bool:
        return self._info()["type"] is not None

    def is_file(self) -> bool:
        return bool(self._info()["type"] == "file")

    def is_dir(self) -> bool:
        return bool(self._info()["type"] == "directory")

    def stat(self) -> ObjectStatus:
        if (info := self._info())["type"] != "file":
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self))
        return ObjectStatus.of(info)

    def objects(self, *, deep: bool = True) -> dict[str, ObjectStatus]:
        """Those below this prefix, by their path from it. The listing is read page by page."""
        bucket, _, folder = self.key.partition("/")
        prefix = folder and f"{folder}/"
        asked = {"Bucket": bucket, "Prefix": prefix} | ({} if deep else {"Delimiter": "/"})
        found = {}
        while True:
            try:
                page = _request(self, lambda system: system.call_s3("list_objects_v2", **asked))
            except FileNotFoundError:
                return {}
            for entry in page.get("Contents", ()):
                if not entry["Key"].endswith("/"):
                    found[entry["Key"][len(prefix) :]] = ObjectStatus.of(
                        entry | {"size": entry["Size"]}
                    )
            if not page.get("IsTruncated"):
                return found
            asked["ContinuationToken"] = page["NextContinuationToken"]

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        """The objects directly in this folder whose names match."""
        return (self / name for name in self.objects(deep=False) if fnmatchcase(name, pattern))

    def read_bytes(self, last: int | None = None) -> bytes:
        return bytes(_request(self, lambda system: system.cat_file(self.key, start=last and -last)))

    def write_bytes(self, data: bytes, **conditions: str) -> None:
        """With `IfNoneMatch` or `IfMatch`, FileExistsError if the condition does not hold."""
        bucket, _, key = self.key.partition("/")
        asked = {"Bucket": bucket, "Key": key, "Body": data, **conditions}
        _request(self, lambda system: system.call_s3("put_object", **asked))

    def download(self, file: Path) -> None:
        _request(self, lambda system: system.get_file(self.key, str(file)))

    def upload(self, file: Path) -> None:
        """The object appears whole, or not at all."""
        _request(self, lambda system: system.put_file(str(file), self.key))

    def unlink(self, missing_ok: bool = True) -> None:
        _request(self, lambda system: system.rm_file(self.key))
