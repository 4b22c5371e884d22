"""Lists a source's files, given one file, a folder, a glob or a brace pattern."""

import errno
import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from braceexpand import braceexpand

from embedding_assets.core.errors import PipelineError
from embedding_assets.sources.archives import refuse_archive
from embedding_assets.store.locations import Location
from embedding_assets.store.marker import MARKER

PERMANENT_ERRNOS = frozenset({errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG})
"""The error numbers that are permanent for one file, so that a retry would not help."""

_PATTERN = re.compile(r"[*?\[{]")


def natural(name: str) -> tuple[list[str | int], str]:
    """Return a natural sort key, under which `2.csv` comes before `10.csv`."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def is_clutter(name: str) -> bool:
    """Return whether a name is hidden, or is junk left by an operating system or an editor."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def is_pattern(path: object) -> bool:
    return bool(_PATTERN.search(str(path)))


def root_of(path: Location) -> Location:
    """Return a path's root: the folder itself, a file's folder, or the folder above a pattern's
    first wildcard."""
    if path.is_dir():
        return path
    root = path.parent
    while not root.exists() and is_pattern(root):
        root = root.parent
    return root


def missing_source(path: Location) -> PipelineError:
    local = ", which is relative to the pipeline file, and that its disk is mounted"
    return PipelineError(
        f"The source {path} was not found. Check `source.path`{local if path.is_local else ''}."
    )


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno not in PERMANENT_ERRNOS:
            raise
        return False  # A link that cannot be followed fails alone, when it is read.


def walk(root: Location, ignored: Collection[Location]) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder's path from `root` and the names of its files, in sorted order.

    A folder's path is empty or ends in `/`. Clutter, `ignored` paths and stores are skipped.
    """
    if not root.is_local:
        return _walk_objects(root, ignored)
    skipped = {os.path.realpath(path) for path in ignored if path.is_local}

    def visit(prefix: str, above: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
        real = os.path.realpath(root / prefix)
        if real in above or (prefix and real in skipped):
            return
        names: list[str] = []
        folders: list[str] = []
        with os.scandir(real) as entries:
            for entry in entries:
                if not is_clutter(entry.name) and entry.path not in skipped:
                    (folders if _is_folder(entry) else names).append(entry.name)
        if prefix and MARKER in names:
            return
        yield prefix, sorted(names)
        for folder in sorted(folders):
            yield from visit(f"{prefix}{folder}/", (*above, real))

    return visit("", ())


def _walk_objects(root: Location, ignored: Collection[Location]) -> Iterator[tuple[str, list[str]]]:
    """Walk object storage in the order of a local walk, so that a copy gets the same shards."""
    folders: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for path in root.objects():
        *parents, name = path.split("/")
        if not any(map(is_clutter, (*parents, name))):
            folders[tuple(parents)].append(name)
    ours = {root / "/".join(parents) for parents, names in folders.items() if MARKER in names}
    skipped = [folder for folder in {*ignored, *ours} - {root} if folder.is_inside(root)]
    for parts in sorted(folders):
        prefix = "".join(f"{part}/" for part in parts)
        if not any((root / prefix).is_inside(folder) for folder in skipped):
            yield prefix, sorted(folders[parts])


def _matching(root: Location, patterns: list[str]) -> list[str]:
    if not root.is_local:
        from fsspec.utils import glob_translate

        wild = [re.compile(glob_translate(p)) for p in patterns if is_pattern(p)]
        plain = set(patterns)
        return [n for n in root.objects() if n in plain or any(p.match(n) for p in wild)]
    found = (n for pattern in patterns for n in glob.glob(pattern, root_dir=root, recursive=True))
    return [name for name in found if (root / name).is_file()]


def find_files(
    path: Location,
    suffixes: tuple[str, ...],
    ignored: Collection[Location],
    warn: Callable[[str], None] = lambda message: None,
    leave_out: Callable[[str], bool] = lambda name: False,
) -> list[Location]:
    """Return the files that `path` names. In a folder, take the files that end in `suffixes`."""
    if path.is_file():
        if path.is_local:
            with path.open() as file:
                refuse_archive(file, path.name)
        return [path]
    root = root_of(path)
    if path.is_dir():
        names = [
            prefix + name
            for prefix, names in walk(path, ignored)
            for name in names
            if name.lower().endswith(suffixes)
        ]
        if not names:
            raise PipelineError(
                f"The folder {path} holds no file ending in {', '.join(suffixes)}. Check "
                "`source.kind` and `source.path`."
            )
    else:
        patterns = list(braceexpand(path.relative_to(root), escape=False))
        names = [
            name
            for name in _matching(root, patterns)
            if not any(map(is_clutter, Path(name).parts))
            and not any((root / name).is_inside(folder) for folder in ignored if folder != root)
        ]
        if not names:
            raise missing_source(path)
        if absent := sorted({p for p in patterns if not is_pattern(p)} - set(names), key=natural):
            warn(
                f"{len(absent)} file(s) that `source.path` names are missing, such as {absent[0]}."
            )
    if not (kept := {name for name in names if not leave_out(name)}):
        raise PipelineError(f"`source.ignore` leaves out every file of {path}. Narrow it.")
    return [root / name for name in sorted(kept, key=natural)]
