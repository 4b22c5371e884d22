"""One path type for files on a disk and for objects in a bucket, backed by fsspec.

`universal_pathlib` is not used, because its `is_file` and `glob` take a network error for an
absent file, which would empty a dataset in silence.
"""

import errno
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeVar

from fsspec.implementations.local import LocalFileSystem

from embedding_assets.core.digests import digest_file
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import S3, locate, resolved
from embedding_assets.store.buckets import Buckets
from embedding_assets.store.known import StatusCache
from embedding_assets.store.s3 import ObjectStorage, get_object
from embedding_assets.store.status import Status

T = TypeVar("T")

_DISK = LocalFileSystem()
_ONE_REQUEST_BYTES = 8 << 20


@dataclass(frozen=True, order=True, slots=True)
class Location:
    """A file or a folder: an absolute path, or with `storage` an address like `s3://bucket/key`."""

    text: str
    storage: ObjectStorage | None = field(default=None, compare=False, repr=False)
    guards: list[Callable[[], None]] = field(default_factory=list, compare=False, repr=False)
    """Checks that run before any write or removal, shared by all of a pipeline's locations. Each
    raises if a lease that this process took has been lost."""

    @property
    def is_local(self) -> bool:
        return self.storage is None

    @property
    def readers(self) -> int:
        """How many threads should read small files here. On a disk they would gain nothing."""
        return 0 if self.is_local else 16

    def __str__(self) -> str:
        return self.text

    def __fspath__(self) -> str:
        if not self.is_local:
            raise TypeError(f"{self} is not on a disk.")
        return self.text

    def __truediv__(self, name: object) -> "Location":
        if self.is_local:
            return self._at(posixpath.join(self.text, str(name)).rstrip("/") or "/")
        scheme, _, rest = self.text.partition("://")
        return self._at(f"{scheme}://{resolved(f'{rest}/{name}').rstrip('/')}")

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
        is_bucket = not self.is_local and "/" not in self.text.partition("://")[2]
        return self if is_bucket else self._at(posixpath.dirname(self.text))

    def is_inside(self, folder: "Location") -> bool:
        return f"{self.text}/".startswith(f"{folder.text.rstrip('/')}/")

    def relative_to(self, folder: "Location") -> str:
        return self.text[len(folder.text) :].lstrip("/")

    def _call(self, call: Callable[[Any], T]) -> T:
        """Call `call` with this location's fsspec file system."""
        return self.storage.request(self.text, call) if self.storage else call(_DISK)

    def _call_s3(self, method: str, **arguments: Any) -> Any:
        bucket = self.text.removeprefix(S3).partition("/")[0]
        return self._call(lambda system: system.call_s3(method, Bucket=bucket, **arguments))

    @property
    def _key(self) -> str:
        return self.text.removeprefix(S3).partition("/")[2]

    def stat(self) -> Status:
        if self.storage is None:
            return Status.of_file(self.text)
        if (seen := self.storage.known.get(self.text)) is not None:
            if seen.status is None:
                raise self._absent()
            return seen.status
        return self._ask()

    def _ask(self) -> Status:
        with self._asking() as known:
            info = self._call(lambda system: system.info(self.text, refresh=True))
            if info["type"] != "file":
                return Status("directory")
            known.saw(self.text, status := Status.of_object(info["size"], info))
            return status

    def _absent(self) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, "No such object or bucket", self.text)

    @contextmanager
    def _asking(self) -> Iterator[StatusCache]:
        """Lock this object for one request, and yield the cache in which to record the answer.

        If the object turns out to be missing, that is recorded here.
        """
        assert self.storage is not None
        with self.storage.known.turn(self.text):
            try:
                yield self.storage.known
            except FileNotFoundError:
                self.storage.known.saw(self.text, None)
                raise self._absent() from None

    def status(self) -> Status | None:
        """Return the status of the file or folder, or None if nothing is there."""
        try:
            return self.stat()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
                raise
            return None

    def exists(self) -> bool:
        return self.status() is not None

    def is_file(self) -> bool:
        return self.size() is not None

    def is_dir(self) -> bool:
        return (status := self.status()) is not None and status.kind == "directory"

    def size(self) -> int | None:
        """Return the file's size in bytes, or None if there is no such file."""
        return status.size if (status := self.status()) and status.kind == "file" else None

    def objects(self, *, deep: bool = True) -> dict[str, Status]:
        """List the objects below this address, by their relative paths."""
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
        """List the names directly in this folder, or none if there is no such folder."""
        if self.storage and (listed := self.storage.known.folder(self.text)) is not None:
            return list(listed)
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(self) if self.is_local else list(self.objects(deep=False))
        return []

    def files_below(self) -> list["Location"]:
        if not self.is_local:
            return [self / name for name in sorted(self.objects())]
        return sorted(self._at(top) / name for top, _, names in os.walk(self) for name in names)

    def stamps_below(self, pattern: re.Pattern[str]) -> dict[str, str]:
        """Return the stamp of each file below this folder whose relative path matches."""
        if not self.is_local:
            return {path: s.stamp for path, s in self.objects().items() if pattern.fullmatch(path)}
        tops = ((top[len(self.text) :], names) for top, _, names in os.walk(self.text))
        paths = (f"{top}/{name}"[1:] for top, names in tops for name in names)
        found = ((path, (self / path).status()) for path in paths if pattern.fullmatch(path))
        return {path: status.stamp for path, status in found if status}

    def read_bytes(self, last: int | None = None) -> bytes:
        """Read the file, or with `last` that many bytes from its end.

        In object storage, `last` may instead give the whole object, or only a Parquet file's
        footer.
        """
        if self.storage is None:
            with open(self.text, "rb", buffering=0) as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - last) if last else 0)
                return file.readall()
        with self._asking() as known:
            if (data := known.content(self.text, footer_will_do=bool(last))) is not None:
                return data
            asked = None if known.is_held(self.text) else last  # The rest will be wanted too.
            try:
                status, data = self._call(lambda system: get_object(system, self.text, asked))
            except EOFError:  # An empty object has no end to give.
                return b""
            known.saw(self.text, status, data)
            return data

    def put(self, data: bytes, **conditions: str) -> Status:
        """Write an object. Raises FileExistsError if `IfNoneMatch` or `IfMatch` does not hold."""
        assert self.storage is not None
        self._guard()
        known = self.storage.known
        with known.turn(self.text):
            known.forget(self.text)
            answer = self._call_s3("put_object", Key=self._key, Body=data, **conditions)
            known.saw(self.text, status := Status.of_object(len(data), answer), data)
            return status

    def publish(self, temporary: Path, *, read_soon: bool = False) -> Status:
        """Move a finished file here. Readers see the old file or the new one."""
        self._guard()
        if self.storage is None:
            os.makedirs(self.parent, exist_ok=True)
            os.replace(temporary, self.text)
            return self.stat()
        try:
            if temporary.stat().st_size <= _ONE_REQUEST_BYTES:
                status = self.put(temporary.read_bytes())
            else:
                self.storage.known.forget(self.text)
                self._call(lambda system: system.put_file(str(temporary), self.text))
                status = self._ask()
            if read_soon:
                with self.storage.cache.copy_of((self, status.stamp), temporary.replace):
                    pass
            return status
        finally:
            temporary.unlink(missing_ok=True)

    def unlink(self) -> None:
        self._guard()
        with suppress(FileNotFoundError):
            self._call(lambda system: system.rm_file(self.text))
        if self.storage is not None:
            self.storage.known.saw(self.text, None)

    def prune(self, root: "Location") -> None:
        """Remove the empty folders between `root` and this file, which has gone."""
        with suppress(OSError):
            for folder in Path(self.relative_to(root)).parents[:-1] if self.is_local else ():
                os.rmdir(root / folder)

    @contextmanager
    def on_disk(self, known_stamp: str = "") -> Iterator[Path]:
        """Yield a local path to the file, downloading a remote file first.

        Open the path within the block. A file that is open stays readable after the block.
        """
        if self.storage is None:
            yield Path(self.text)
            return

        def download(file: Path) -> None:
            self._call(lambda system: system.get_file(self.text, str(file)))

        with self.storage.cache.copy_of((self, known_stamp or self.stat().stamp), download) as file:
            yield file

    def open(self, known_stamp: str = "") -> BinaryIO:
        with self.on_disk(known_stamp) as file:
            return open(file, "rb")

    def digest(self, known_stamp: str = "") -> str:
        with self.on_disk(known_stamp) as file:
            return digest_file(file)


class RemoteFiles(Protocol):
    """The interface of a read-only file system, such as Google Cloud Storage or the hub."""

    def stat(self, address: str) -> Status: ...

    def objects(self, address: str) -> dict[str, Status]: ...

    def on_disk(self, address: str, stamp: str) -> AbstractContextManager[Path]: ...


@dataclass(frozen=True, order=True, slots=True)
class ReadOnlyLocation(Location):
    """An address that only a source may have, such as `gs://bucket/key`."""

    files: RemoteFiles = field(compare=False, repr=False, kw_only=True)

    @property
    def is_local(self) -> bool:
        return False

    def _at(self, text: str) -> Location:
        return ReadOnlyLocation(text, files=self.files)

    def _guard(self) -> None:
        raise PipelineError(f"{self} can only be read. Write to a disk, or to {S3}.")

    def stat(self) -> Status:
        return self.files.stat(self.text)

    def objects(self, *, deep: bool = True) -> dict[str, Status]:
        with suppress(FileNotFoundError):
            return {n: s for n, s in self.files.objects(self.text).items() if deep or "/" not in n}
        return {}

    def read_bytes(self, last: int | None = None) -> bytes:
        with self.on_disk() as file:
            return local(file).read_bytes(last)

    @contextmanager
    def on_disk(self, known_stamp: str = "") -> Iterator[Path]:
        with self.files.on_disk(self.text, known_stamp or self.stat().stamp) as file:
            yield file


@contextmanager
def caching_listings(*folders: Location) -> Iterator[None]:
    """List each S3 folder once during the block, in place of a request about each object."""
    with ExitStack() as stack:
        for folder in folders:
            if folder.storage is not None:
                stack.enter_context(
                    folder.storage.known.cached_listings({folder.text: folder.objects})
                )
        yield


def local(path: Path) -> Location:
    return Location(path.absolute().as_posix())


class Locator:
    """Resolves a path or an address from a pipeline file in `base` to a `Location`."""

    def __init__(self, base: Path, cache_gb: float = 20, **others: RemoteFiles) -> None:
        """`others` gives further read-only file systems, by their URL schemes."""
        self._others = {scheme: Buckets(scheme, cache_gb * 1e9) for scheme in ("gs", "az")} | others
        self.base, self._storage = base, ObjectStorage(cache_gb * 1e9)
        self._guards: list[Callable[[], None]] = []

    def __call__(self, text: str) -> Location:
        if "://" in text and (files := self._others.get(text.partition("://")[0])):
            return ReadOnlyLocation(text, files=files)
        if text.startswith(S3):
            return Location(text, self._storage, self._guards)
        return Location(local(locate(self.base, text)).text, None, self._guards)


def sync_folders(folders: Iterable[Location]) -> None:
    """Make the renames in these folders outlast a power cut. A bucket needs no such step."""
    for folder in {folder for folder in folders if folder.is_local}:
        with suppress(FileNotFoundError), ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            os.fsync(descriptor)
