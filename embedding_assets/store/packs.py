"""Packs: tars in the store, of image bytes that no file of the source holds.

A member is named by its digest and never moves, so a manifest's offsets hold for good. `gc` removes
one by writing zeros in its place.
"""

import tarfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cache
from itertools import pairwise

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.sample import PACKED, ImageRef
from embedding_assets.store import files
from embedding_assets.store.locations import Location
from embedding_assets.store.store import Store

_BLOCK = tarfile.BLOCKSIZE
_END = bytes(2 * _BLOCK)
_READ_BYTES = 1 << 20


def pack_of(ref: ImageRef) -> str:
    return ref.path.removeprefix(PACKED)


class PackWriter:
    """Writes images into a new pack. They can be read once `publish` has been called."""

    def __init__(self, store: Store) -> None:
        self._store, self.name, self._open = store, f"{uuid.uuid4().hex}.tar", ExitStack()
        self._temporary = store.temporary()
        self._file = self._open.enter_context(files.create(self._temporary))
        self._refs: dict[str, ImageRef] = {}
        self.size = 0

    def add(self, data: bytes) -> ImageRef:
        if (digest := digest_bytes(data)) not in self._refs:
            member = tarfile.TarInfo(digest)
            member.size, start = len(data), self._file.tell() + _BLOCK
            for part in (member.tobuf(tarfile.GNU_FORMAT), data, bytes(-len(data) % _BLOCK)):
                self.size += self._file.write(part)
            self._refs[digest] = ImageRef(PACKED + self.name, len(data), "", start, "", digest)
        return self._refs[digest]

    def publish(self) -> None:
        with self._open:
            self.size += self._file.write(_END)
        (self._store.packs / self.name).publish(self._temporary, read_soon=True)


class PackReader:
    """Reads images from the packs in a folder."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._stamp = cache(lambda name: "" if folder.is_local else (folder / name).stat().stamp)

    def read(self, ref: ImageRef) -> bytes | None:
        """Return an image's bytes, or None if the pack is gone or they do not match the digest."""
        try:
            with (self.folder / (name := pack_of(ref))).open(self._stamp(name)) as file:
                file.seek(ref.offset)
                data = file.read(ref.size)
        except FileNotFoundError:
            return None
        return data if digest_bytes(data) == ref.digest else None


def _spans(members: Mapping[int, int]) -> list[tuple[int, int]]:
    """Return each member's start and end, header included. `members` maps offsets to sizes."""
    return [(at - _BLOCK, at + size + -size % _BLOCK) for at, size in sorted(members.items())]


def _pieces(start: int, end: int) -> Iterator[tuple[int, int]]:
    return ((at, min(_READ_BYTES, end - at)) for at in range(start, end, _READ_BYTES))


def spare_bytes(path: Location, members: Mapping[int, int]) -> int:
    """Estimate the bytes of a pack that belong to none of `members` and are not yet cleared."""
    edges = [(0, 0), *_spans(members), (path.stat().size - len(_END), 0)]
    gaps = [piece for (_, start), (end, _) in pairwise(edges) for piece in _pieces(start, end)]
    if not gaps:
        return 0
    with path.open() as file:
        blocks = ((file.seek(at), file.read(size))[1] for at, size in gaps)
        return sum(len(block) - block.count(0) for block in blocks)


def keep_only(store: Store, path: Location, members: Mapping[int, int]) -> None:
    """Rewrite a pack with only `members`, each at its old offset.

    The other members become holes, which take no room on a disk. `tar --ignore-zeros` reads past
    them.
    """
    with path.open() as old, files.create(temporary := store.temporary()) as new:
        for at, size in (piece for span in _spans(members) for piece in _pieces(*span)):
            old.seek(at)
            new.seek(at)
            new.write(old.read(size))
        new.truncate(path.stat().size)
    path.publish(temporary)
