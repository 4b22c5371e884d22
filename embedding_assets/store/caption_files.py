"""Tells the caption files that an export wrote from the user's own, by their content."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from embedding_assets.core.digests import digest_bytes
from embedding_assets.core.errors import is_transient
from embedding_assets.store.ledger import Entry, read_ledger
from embedding_assets.store.locations import Location
from embedding_assets.store.store import Store

_LARGEST = 16 << 20


def mark_of(content: bytes, image_digest: str) -> str:
    """Return the mark of a caption file, which its ledger entry keeps in `parts`.

    The entry of a file that is being replaced has two marks.
    """
    return f"{digest_bytes(content)}:{image_digest}"


def content_of(file: Location) -> bytes | None:
    """Return a caption file's bytes, or None if there is no such file to read."""
    try:
        return file.read_bytes(last=_LARGEST)
    except OSError as error:
        if is_transient(error):
            raise
        return None


def images_described(entry: Entry, content: bytes) -> list[str]:
    """Return the digests of the images for which the entry's file was given this content."""
    start = mark_of(content, "")
    return [mark.removeprefix(start) for mark in entry.parts if mark.startswith(start)]


class WrittenCaptions:
    """The caption files that exports have written, according to the ledgers.

    The ledgers of exports that the pipeline file no longer has count too.
    """

    def __init__(self, store: Store | None) -> None:
        self._store = store

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        home = self._store.ledgers if self._store else None
        folders = [home / n for n in home.names() if n.startswith("caption_files-")] if home else []
        ledgers = (f / name for f in folders for name in f.names() if name.endswith(".parquet"))
        entries = (entry for ledger in ledgers for entry in read_ledger(ledger).values())
        return {entry.path: entry for entry in entries if entry.parts}

    @cached_property
    def _images(self) -> dict[str, set[str]]:
        """For each caption's digest, the digests of the images that it was written for."""
        images: dict[str, set[str]] = {}
        for mark in (mark for entry in self._entries.values() for mark in entry.parts):
            content, _, image = mark.partition(":")
            images.setdefault(content, set()).add(image)
        return images

    def __bool__(self) -> bool:
        return bool(self._entries)

    def lists(self, path: str) -> bool:
        return path in self._entries

    def is_untouched(self, path: str, stamp: str) -> bool:
        return bool(stamp) and path in self._entries and self._entries[path].stamp == stamp

    def has(self, path: str, content: bytes, image_digest: Callable[[], str]) -> bool:
        """Return whether an export wrote this file, even if it has since moved with its image."""
        if path in self._entries and images_described(self._entries[path], content):
            return True
        images = self._images.get(digest_bytes(content))
        with suppress(FileNotFoundError, PermissionError):
            return images is not None and image_digest() in images
        return False
