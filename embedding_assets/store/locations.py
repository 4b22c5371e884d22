"""A place is a local path or an object's address. What differs between the two is here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO, TypeAlias

from embedding_assets.core.digests import digest_file
from embedding_assets.core.options import S3, locate
from embedding_assets.store.cache import process_cache
from embedding_assets.store.s3 import ObjectStatus, RemotePath

Place: TypeAlias = Path | RemotePath
Status: TypeAlias = os.stat_result | ObjectStatus


def find(base: Path, text: str) -> Place:
    """What a pipeline file in `base` means by `text`."""
    return RemotePath(text.removeprefix(S3)) if text.startswith(S3) else locate(base, text)


def stamp(status: Status) -> str:
    """Changes when a file may have. The change time catches copies that keep size and mtime."""
    if isinstance(status, ObjectStatus):
        return f"{status.st_size}:{status.etag}"
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def is_inside(place: Place, folder: Place) -> bool:
    return _pure(place).is_relative_to(_pure(folder))


def relative(place: Place, folder: Place) -> str:
    return _pure(place).relative_to(_pure(folder)).as_posix()


def _pure(place: Place) -> PurePosixPath:
    return PurePosixPath(place.as_posix() if isinstance(place, Path) else str(place))


def files_below(folder: Place) -> list[Place]:
    if isinstance(folder, RemotePath):
        return [folder / name for name in sorted(folder.objects())]
    return [*sorted(Path(parent, name) for parent, _, names in os.walk(folder) for name in names)]


def names_in(folder: Place) -> list[str]:
    return (
        list(folder.objects(deep=False)) if isinstance(folder, RemotePath) else os.listdir(folder)
    )


def remove_empty_folders(root: Place, path: str) -> None:
    """Those between `root` and its file `path`, which has gone."""
    if isinstance(root, Path):
        with suppress(OSError):
            for parent in Path(path).parents[:-1]:
                (root / parent).rmdir()


@contextmanager
def on_disk(place: Place, known_stamp: str = "") -> Iterator[Path]:
    """A local file to open within the block. What is opened stays readable after it."""
    if isinstance(place, Path):
        yield place
    else:
        with process_cache().copy_of(place, known_stamp or stamp(place.stat())) as file:
            yield file


def open_bytes(place: Place) -> BinaryIO:
    with on_disk(place) as file:
        return file.open("rb")


def digest(place: Place, known_stamp: str = "") -> str:
    with on_disk(place, known_stamp) as file:
        return digest_file(file)
