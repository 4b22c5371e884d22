"""A map from digests to the places that hold them, for more digests than fit in memory."""

import io
import tempfile
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from embedding_assets.core.sample import Array

PAGE_ROWS = 1 << 21
"""The rows of a full page, at 12 bytes each. A full page is memory-mapped from a file."""
_MOST_PLACES = 4
"""The most places to return for one digest from one page. A common caption is in every shard."""


def prefixes(digests: Collection[str]) -> Array:
    """Return the first 64 bits of each digest. Prefixes can collide, so a match is only a hint."""
    return np.frombuffer(bytes.fromhex("".join(digests)), ">u8")[::2].astype(np.uint64)


def text_prefixes(texts: pa.Array) -> Array:
    """Return the first 64 bits of each text's digest."""
    digests = map(xxhash.xxh3_128_digest, texts.cast(pa.binary()).to_numpy(zero_copy_only=False))
    return np.frombuffer(b"".join(digests), ">u8")[::2].astype(np.uint64)


class Page(NamedTuple):
    """One part of a `DigestMap`: sorted digest prefixes, each with the number of its place."""

    keys: Array
    """Sorted prefixes."""
    numbers: Array
    places: list[str]
    """The names of the places, which `numbers` index."""

    def encode(self, note: object) -> bytes:
        """Return the page as an Arrow file, with `note` as JSON in its metadata."""
        metadata = {"about": msgspec.json.encode([self.places, note])}
        table = pa.table({"key": self.keys, "place": self.numbers}, metadata=metadata)
        with pa.ipc.new_file(file := io.BytesIO(), table.schema) as writer:
            writer.write_table(table)
        return file.getvalue()

    @classmethod
    def decode(cls, data: Array) -> tuple["Page", Any]:
        """Return the page and the note in an `encode`d file, without copying the arrays."""
        table = pa.ipc.open_file(pa.py_buffer(data)).read_all()
        places, note = msgspec.json.decode(table.schema.metadata[b"about"])
        return cls(table["key"].to_numpy(), table["place"].to_numpy(), places), note

    def on_disk(self) -> "Page":
        with tempfile.TemporaryFile() as file:
            file.write(self.encode(None))
            file.flush()
            return self.decode(np.memmap(file, mode="r"))[0]


class DigestMap:
    """Maps digest prefixes to places, such as shards. Only the latest page is held in memory."""

    def __init__(self) -> None:
        self._full: list[Page] = []
        self._recent: list[Page] = []
        """The pages in memory. Each is at least twice as long as the next, so there are few."""
        self._numbers: dict[str, int] = {}
        self._places: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._full or self._recent)

    @property
    def is_full(self) -> bool:
        return sum(len(page.keys) for page in self._recent) >= PAGE_ROWS

    def add(self, keys: Array, place: str) -> None:
        self.add_page(Page(np.sort(keys), np.zeros(len(keys), np.int32), [place]))

    def add_page(self, page: Page) -> None:
        if len(page.keys) >= PAGE_ROWS:
            self._full.append(page)
        elif len(page.keys):
            for place in page.places:
                if self._numbers.setdefault(place, len(self._places)) == len(self._places):
                    self._places.append(place)
            ours = np.array([self._numbers[place] for place in page.places], np.int32)
            recent = self._recent
            recent.append(Page(page.keys.copy(), ours[page.numbers], self._places))
            while len(recent) > 1 and len(recent[-2].keys) < 2 * len(recent[-1].keys):
                recent[-2:] = [self._joined(recent[-2:])]

    def _joined(self, pages: list[Page]) -> Page:
        keys = np.concatenate([np.empty(0, np.uint64), *(page.keys for page in pages)])
        numbers = np.concatenate([np.empty(0, np.int32), *(page.numbers for page in pages)])
        order = np.argsort(keys, kind="stable")
        keys, numbers, new = keys[order], numbers[order], np.ones(len(keys), bool)
        new[1:] = (keys[1:] != keys[:-1]) | (numbers[1:] != numbers[:-1])
        return Page(keys[new], numbers[new], self._places)

    def recent(self) -> Page:
        """Return all entries that are in memory, as one page."""
        return self._joined(self._recent)

    def turn_page(self) -> None:
        """Move the entries that are in memory to a temporary file."""
        self._full.append(self.recent().on_disk())
        self._recent, self._numbers, self._places = [], {}, []

    def _matches(self, keys: Array) -> Iterator[tuple[Page, Array, Array]]:
        """Yield each page that holds some of `keys`, with their positions and the page's rows."""
        order = np.argsort(keys)  # Sorted keys go through a page once.
        for page in (*self._full, *self._recent):
            positions, rows = order, np.searchsorted(page.keys, keys[order])
            for _ in range(_MOST_PLACES):
                found = (rows < len(page.keys)) & (
                    page.keys.take(rows, mode="clip") == keys[positions]
                )
                if not found.any():
                    break
                yield page, (positions := positions[found]), (rows := rows[found])
                rows = rows + 1

    def holds(self, keys: Array) -> Array:
        found = np.zeros(len(keys), bool)
        for _, positions, _ in self._matches(keys):
            found[positions] = True
        return found

    def places(self, keys: Array) -> dict[str, list[int]]:
        """Return, for each place, the positions in `keys` of the keys that it holds."""
        found: dict[str, list[int]] = {}
        for page, positions, rows in self._matches(keys):
            for position, number in zip(
                positions.tolist(), page.numbers[rows].tolist(), strict=True
            ):
                found.setdefault(page.places[number], []).append(position)
        return found
