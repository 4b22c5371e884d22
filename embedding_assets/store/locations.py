"""One path type for files on a disk and for objects in a bucket, backed by fsspec.

`universal_pathlib` is not used, because its `is_file` and `glob` take a network error for an
absent file, which would empty a dataset in silence.
"""

import errno
import os
import posixpath
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, TypeVar

from fsspec.implementations.local import LocalFileSystem

from embedding_assets.core.digests import digest_file
from embedding_assets.core.options import S3, locate
from embedding_assets.store.s3 import ObjectStorage

T = TypeVar("T")

_DISK = LocalFileSystem()


class Status(NamedTuple):
    kind: Literal["file", "directory", "other"]
    size: int = 0
    stamp: str = ""
    """Changes when the file may have."""
    modified: float = 0
    """For an object, by the server's clock."""

    @classmethod
    def of_file(cls, path: str | Path) -> "Status":
        """The change time is in the stamp, to catch copies that keep size and mtime."""
        found = os.stat(path)
        stamp = f"{found.st_size}:{found.st_mtime_ns}:{found.st_ctime_ns}"
        if stat.S_ISREG(found.st_mode):
            return cls("file", found.st_size, stamp, found.st_mtime)
        return cls("directory" if stat.S_ISDIR(found.st_mode) else "other")

    @classmethod
    def of_object(cls, size: int, info: dict[str, Any]) -> "Status":
        etag = info["ETag"].strip('"')
        return cls("file", size, f"{size}:{etag}", info["LastModified"].timestamp())


@dataclass(frozen=True, order=True, slots=True)
class Location:
    """An absolute path, or with `storage` an address such as `s3://bucket/key`."""

    text: str
    storage: ObjectStorage | None = field(default=None, compare=False, repr=False)
    guards: list[Callable[[], None]] = field(default_factory=list, compare=False, repr=False)
    """Shared by all of a pipeline's locations, and called before any of them is changed. Each
    raises if a lease that this process took has been lost."""

    @property
    def is_local(self) -> bool:
        return self.storage is None

    def __str__(self) -> str:
        return self.text

    def __fspath__(self) -> str:
        if not self.is_local:
            raise TypeError(f"{self} is not on a disk.")
        return self.text

    def __truediv__(self, name: object) -> "Location":
        if self.is_local:
            return self._at(posixpath.join(self.text, str(name)).rstrip("/") or "/")
        return self._at(S3 + posixpath.normpath(f"{self.text.removeprefix(S3)}/{name}"))

    def _at(self, text: str) -> "Location":
        return Location(text, self.storage, self.guards)

    def _guard(self) -> None:
        for guard in tuple(self.guards):
            guard()

    @property
    def name(self) -> str:
        return posixpath.basename(self.text)

    @property
    def parent(self) -> "Location":
        is_bucket = not self.is_local and "/" not in self.text.removeprefix(S3)
        return self if is_bucket else self._at(posixpath.dirname(self.text))

    def is_inside(self, folder: "Location") -> bool:
        return f"{self.text}/".startswith(f"{folder.text.rstrip('/')}/")

    def relative_to(self, folder: "Location") -> str:
        return self.text[len(folder.text) :].lstrip("/")

    def _call(self, call: Callable[[Any], T]) -> T:
        """`call` gets the fsspec file system."""
        return self.storage.request(self.text, call) if self.storage else call(_DISK)

    def _call_s3(self, method: str, **arguments: Any) -> Any:
        bucket = self.text.removeprefix(S3).partition("/")[0]
        return self._call(lambda system: system.call_s3(method, Bucket=bucket, **arguments))

    @property
    def _key(self) -> str:
        return self.text.removeprefix(S3).partition("/")[2]

    def stat(self) -> Status:
        if self.is_local:
            return Status.of_file(self.text)
        info = self._call(lambda system: system.info(self.text, refresh=True))
        return (
            Status.of_object(info["size"], info) if info["type"] == "file" else Status("directory")
        )

    def status(self) -> Status | None:
        """None if nothing is there."""
        try:
            return self.stat()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            return None

    def exists(self) -> bool:
        return self.status() is not None

    def is_file(self) -> bool:
        return self.size() is not None

    def is_dir(self) -> bool:
        return (status := self.status()) is not None and status.kind == "directory"

    def size(self) -> int | None:
        """None if there is no such file."""
        return status.size if (status := self.status()) and status.kind == "file" else None

    def objects(self, *, deep: bool = True) -> dict[str, Status]:
        """The objects below this address, by their path from it."""
        prefix = self._key and f"{self._key}/"
        asked = {"Prefix": prefix} | ({} if deep else {"Delimiter": "/"})
        found = {}
        with suppress(FileNotFoundError):
            while True:
                page = self._call_s3("list_objects_v2", **asked)
                for entry in page.get("Contents", ()):
                    if not entry["Key"].endswith("/"):
                        found[entry["Key"][len(prefix) :]] = Status.of_object(entry["Size"], entry)
                if not page.get("IsTruncated"):
                    return found
                asked["ContinuationToken"] = page["NextContinuationToken"]
        return {}

    def names(self) -> list[str]:
        """What lies directly in this folder; nothing if there is no such folder."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(self) if self.is_local else list(self.objects(deep=False))
        return []

    def files_below(self) -> list["Location"]:
        if not self.is_local:
            return [self / name for name in sorted(self.objects())]
        return sorted(self._at(top) / name for top, _, names in os.walk(self) for name in names)

    def read_bytes(self, last: int | None = None) -> bytes:
        return bytes(self._call(lambda system: system.cat_file(self.text, start=last and -last)))

    def put(self, data: bytes, **conditions: str) -> None:
        """Write an object. FileExistsError if `IfNoneMatch` or `IfMatch` does not hold."""
        self._guard()
        self._call_s3("put_object", Key=self._key, Body=data, **conditions)

    def publish(self, temporary: Path, *, read_soon: bool = False) -> None:
        """Move a finished file here. Readers see the old file or the new one."""
        self._guard()
        if self.storage is None:
            os.makedirs(self.parent, exist_ok=True)
            os.replace(temporary, self.text)
            return
        try:
            self._call(lambda system: system.put_file(str(temporary), self.text))
            if read_soon:
                with self.storage.cache.copy_of((self, self.stat().stamp), temporary.replace):
                    pass
        finally:
            temporary.unlink(missing_ok=True)

    def unlink(self) -> None:
        self._guard()
        with suppress(FileNotFoundError):
            self._call(lambda system: system.rm_file(self.text))

    def prune(self, root: "Location") -> None:
        """Remove the empty folders between `root` and this file, which has gone."""
        with suppress(OSError):
            for folder in Path(self.relative_to(root)).parents[:-1] if self.is_local else ():
                os.rmdir(root / folder)

    @contextmanager
    def on_disk(self, known_stamp: str = "") -> Iterator[Path]:
        """A local file to open within the block. What is opened stays readable after it."""
        if self.storage is None:
            yield Path(self.text)
            return

        def download(file: Path) -> None:
            self._call(lambda system: system.get_file(self.text, str(file)))

        with self.storage.cache.copy_of((self, known_stamp or self.stat().stamp), download) as file:
            yield file

    def open(self, known_stamp: str = "") -> BinaryIO:
        with self.on_disk(known_stamp) as file:
            return file.open("rb")

    def digest(self, known_stamp: str = "") -> str:
        with self.on_disk(known_stamp) as file:
            return digest_file(file)


def local(path: Path) -> Location:
    return Location(path.absolute().as_posix())


class Locator:
    """Finds what a pipeline file in `base` means by a path or an address."""

    def __init__(self, base: Path, cache_gb: float = 20) -> None:
        self.base, self._storage = base, ObjectStorage(cache_gb * 1e9)
        self._guards: list[Callable[[], None]] = []

    def __call__(self, text: str) -> Location:
        if text.startswith(S3):
            return Location(text, self._storage, self._guards)
        return Location(local(locate(self.base, text)).text, None, self._guards)
