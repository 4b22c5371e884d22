"""Finds the images that are separate files, and checks them without reading their bytes."""

import os
import posixpath
import re
from collections.abc import Callable
from functools import cached_property, lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.core.errors import is_transient
from embedding_assets.core.options import Limits, resolved
from embedding_assets.core.sample import ImageRef
from embedding_assets.images.decode import EXTENSIONS
from embedding_assets.sources import listing
from embedding_assets.sources.base import file_too_large
from embedding_assets.sources.names import Names, folded
from embedding_assets.store.locations import Location
from embedding_assets.store.status import Status

_RARER_EXTENSIONS = "apng dib heics hif j2k jif jpf jpx mpo pjp pjpeg pnm"
_RARER = re.compile(
    rf"{_RARER_EXTENSIONS.replace(' ', '|')}|({'|'.join(sorted(EXTENSIONS))})[-_?:&@!#~ ][^.]*"
)
_NO_IMAGE = re.compile(
    r"(.*\.(arrow|bib|caption|cfg|ckpt|csv|db|h5|h5py|hdf5|html|ini|ipynb|jsonl?|lock|log|md|md5"
    r"|np[yz]|parquet|pkl|pt|pyc?|rst|safetensors|sh|sha256|tar|toml|tsv|txt|xml|xmp|ya?ml)"
    r"|readme|licen[cs]e|copying|notice|makefile)",
    re.IGNORECASE,
)


def is_rarer_extension(extension: str) -> bool:
    """Return whether this is an uncommon image extension, such as `mpo`, or one that a download
    mangled, such as `jpg_large` or `jpg?w=300`."""
    return bool(_RARER.fullmatch(extension))


def may_be_an_image(name: str) -> bool:
    return not _NO_IMAGE.fullmatch(name)


def size_problem(size: int, limits: Limits) -> str:
    if size > limits.max_file_bytes:
        return file_too_large("the image", limits)
    return "" if size else "image_empty: it has no bytes"


class ImageFiles:
    """Resolves image paths to `ImageRef`s, from a local `stat` or an object storage listing."""

    def __init__(
        self, root: Location, limits: Limits, warn: Callable[[str], None] | None = None
    ) -> None:
        self._root, self._limits, self._warn = root, limits, warn
        self._names_in = lru_cache(maxsize=8192)(self._list)

    @cached_property
    def _objects(self) -> dict[str, Status]:
        return self._root.objects()  # A request lists a thousand objects.

    @cached_property
    def _object_names(self) -> Names:
        return Names(self._objects)

    def _stat(self, path: str) -> Status:
        if self._root.is_local:
            return Status.of_file(path if os.path.isabs(path) else f"{self._root}/{path}")
        if (name := resolved(path)).startswith("../"):
            return (self._root / name).stat()
        name = name if name in self._objects else posixpath.normpath(name)
        if name not in self._objects:
            raise FileNotFoundError(path)
        return self._objects[name]

    def _list(self, folder: str) -> Names:
        try:
            return Names([*(self._root / folder).names(), ".."])
        except OSError as error:
            if error.errno not in listing.PERMANENT_ERRNOS:
                raise
            return Names(())

    def find(self, path: str) -> str | None:
        """Return the actual spelling of the file that `path` means, or None if there is no
        match."""
        path = posixpath.normpath(path)
        if not self._root.is_local:
            return self._checked(path, self._object_names.find(path))
        found = "/" if path.startswith("/") else ""
        for part in path.lstrip("/").split("/"):
            if (name := self._names_in(found).find(part)) is None:
                return None
            found = posixpath.join(found, name)
        return self._checked(path, found)

    def _checked(self, path: str, found: str | None) -> str | None:
        """Return `found`, and warn once if its name differs from `path` in letter case. Two ids may
        differ only in case, and a missing image would then get the other's pixels."""
        if found and found != path and self._warn:
            ours, theirs = (posixpath.splitext(posixpath.basename(p))[0] for p in (path, found))
            if folded(ours, keep_case=True) != folded(theirs, keep_case=True):
                self._warn(
                    f"Some images are named in another letter case: {path} was taken to mean "
                    f"{found}. If they are different images, add or remove the missing ones."
                )
                self._warn = None
        return found

    def stamp(self, path: str) -> str:
        try:
            return self._stat(path).stamp
        except OSError as error:
            if is_transient(error):
                raise
            return ""

    def are_as_listed(self, samples: pa.Table) -> bool:
        """Return whether all image files in a table of samples are unchanged since it was made."""
        for name in (name for name in samples.column_names if name.startswith("image:")):
            refs = samples[name].combine_chunks().drop_null()
            # The others are on the web or in the table, or the table alone decides about them.
            on_the_web = pc.match_substring(refs.field("path"), "://")
            refs = refs.filter(pc.and_not(pc.equal(refs.field("member"), ""), on_the_web))
            listed = (refs.field(part).to_pylist() for part in ("path", "stamp", "problem"))
            for path, stamp, problem in zip(*listed, strict=True):
                if stamp and self.stamp(path) != stamp:
                    return False
                if path and not stamp and self.ref(path).problem != problem:
                    return False
        return True

    def ref(self, path: str) -> ImageRef:
        """Return a reference to the file that a row names, allowing for other spellings."""
        ref = self.exact(path)
        if ref.problem and (tidy := path.strip().replace("\\", "/")) != path:
            ref = self.exact(path := tidy)
        missing = ref.problem == f"image_missing: {path}"
        if missing and (found := self.find(path) or self._with_an_extension(path)):
            # A file of the very name may yet appear. No file has this stamp, so each scan looks.
            return self.exact(found, "~")
        return ref

    def _with_an_extension(self, path: str) -> str | None:
        """Return the image named `path` plus an extension, if there is exactly one."""
        folder, _, name = path.rpartition("/")
        if name.rpartition(".")[2].lower() in EXTENSIONS:
            return None
        if self._root.is_local:
            found = self._names_in(folder).with_stem(name)
            found = [posixpath.join(folder, other) for other in found]
        else:
            found = self._object_names.with_stem(posixpath.normpath(path))
        images = [other for other in found if other.rpartition(".")[2].lower() in EXTENSIONS]
        return images[0] if len(images) == 1 else None

    def exact(self, path: str, mark: str = "") -> ImageRef:
        """Return a reference to the file with exactly this path. `mark` is appended to its
        stamp."""
        try:
            status = self._stat(path)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return ImageRef(path, problem=f"image_missing: {path}")
        except OSError as error:
            if error.errno not in listing.PERMANENT_ERRNOS:
                raise
            return ImageRef(path, problem=f"image_unreadable: {error.strerror}")
        if status.kind != "file":
            return ImageRef(path, problem=f"image_missing: {path} is not a file")
        problem = size_problem(status.size, self._limits)
        return ImageRef(path, status.size, status.stamp + mark, problem=problem)
