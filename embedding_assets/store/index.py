"""The index, which finds the shards whose present or earlier receipts name a digest.

Each fingerprint has its own index, and the index is a cache. Each page lists the receipts that it
covers, with their stamps. All other receipts are read when the index is opened.
"""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.core.digests import digest_bytes, digest_of
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.sample import Array
from embedding_assets.core.threads import in_order
from embedding_assets.store import digest_map, tables
from embedding_assets.store.digest_map import DigestMap, Page, prefixes
from embedding_assets.store.locations import Location
from embedding_assets.store.store import Store

_RECEIPTS_WORTH_SAVING = 64
_PAGE = re.compile(r"[0-9a-f]{32}\.arrow")


class Index:
    """Finds the receipts that may hold a digest, in one store and under one fingerprint."""

    def __init__(self, root: Location, fingerprint: str, store: Store) -> None:
        """Open the index of the store at `root`. New pages go into `store`, if it is writable."""
        self.folder, self._store = root / "embeddings", store
        self._theirs = root / "index" / fingerprint
        name = fingerprint if root == store.root else digest_of(root.text, fingerprint)[:16]
        self._home = store.root / "index" / name
        self._receipt = re.compile(
            rf"([^/]+/[^/]+/{fingerprint}/)(?:earlier/)?([0-9]{{5,}})(?:/[0-9a-f]{{32}})?\.parquet"
        )
        if len(lacking := self._load()) >= _RECEIPTS_WORTH_SAVING and store.writable:
            with store.lock("pages"):  # Of many jobs that start together, one does the reading.
                self._read(self._load())
                self.save()
        else:
            self._read(lacking)

    def __bool__(self) -> bool:
        return bool(self._map)

    def may_hold(self, keys: Array) -> bool:
        return bool(self._map.holds(keys).any())

    def _load(self) -> dict[str, str]:
        """Read the pages. Returns the receipts that they do not cover, with their stamps."""
        self._map, self._unsaved = DigestMap(), 0
        self._covered: dict[str, str] = {}
        """The stamps of the receipts that the entries in memory cover."""
        self._replaced: list[Location] = []
        present = self.folder.stamps_below(self._receipt)
        lacking = dict(present)
        for home in dict.fromkeys([self._theirs, self._home]):
            for name, stamp in home.stamps_below(_PAGE).items():
                page, covered = _read_page(home / name, stamp)
                covered = {path: s for path, s in covered.items() if present.get(path) == s}
                lacking = {path: s for path, s in lacking.items() if path not in covered}
                if page is not None:
                    self._map.add_page(page)
                if page is None or len(page.keys) < digest_map.PAGE_ROWS:
                    self._covered |= covered
                    self._replaced += [home / name] * (home == self._home)
        return lacking

    def _read(self, receipts: dict[str, str]) -> None:
        def keys_of(path: str) -> Array:
            with suppress(DamagedFileError):
                wanted = ["digest", "state", "segment"]
                table = tables.read_table(self.folder / path, tables.NoFacts, wanted)[0]
                held = pc.or_(
                    pc.equal(table["state"], "failed"), pc.not_equal(table["segment"], "")
                )
                return prefixes(table["digest"].filter(held).to_pylist())
            return prefixes([])

        paths = sorted(receipts)
        for path, keys in zip(paths, in_order(keys_of, paths, self.folder.readers), strict=True):
            self.add(path, receipts[path], keys)

    def add(self, path: str, stamp: str, keys: Array) -> None:
        """Add the keys of the receipt at `path`, which is relative to `embeddings/`."""
        self._map.add(keys, self._receipt.sub(r"\1\2", path))
        self._covered[path] = stamp
        self._unsaved += 1
        if self._map.is_full and len(self._map.recent().keys) >= digest_map.PAGE_ROWS:
            self._write()
            self._map.turn_page()
            self._covered, self._replaced = {}, []

    def save(self) -> None:
        if self._unsaved >= _RECEIPTS_WORTH_SAVING:
            self._write()

    def _write(self) -> None:
        """Write the entries in memory as one page, which replaces the pages that were not full."""
        if self._store.writable:
            data = self._map.recent().encode(self._covered)
            self._store.write(path := self._home / f"{digest_bytes(data)}.arrow", data)
            for replaced in set(self._replaced) - {path}:
                replaced.unlink()
            self._replaced, self._unsaved = [path], 0

    def places(self, keys: Array) -> dict[str, list[int]]:
        """Map each `encoder/field/fingerprint/shard` to the positions of the keys it may hold."""
        return self._map.places(keys) if self._map else {}


def _read_page(path: Location, stamp: str) -> tuple[Page | None, dict[str, str]]:
    """Return a page and the stamps of the receipts that it covers.

    A page that is damaged, or that another job has just replaced, covers nothing.
    """
    with suppress(FileNotFoundError, ValueError, pa.ArrowException), path.on_disk(stamp) as file:
        full = file.stat().st_size >= 12 * digest_map.PAGE_ROWS
        data = np.memmap(file, mode="r") if full else np.fromfile(file, np.uint8)
        if path.name.startswith(path.digest(stamp)):
            return Page.decode(data)
    return None, {}
