"""Reads precomputed vectors from .npy files, by their samples' keys."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from embedding_assets.core.decoding import open_text
from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.core.hashes import hashes_of, joined
from embedding_assets.core.options import Limits
from embedding_assets.core.sample import Array
from embedding_assets.sources import listing, tabular
from embedding_assets.sources.base import as_texts, printable
from embedding_assets.sources.tabular.rows import Dialect, Request
from embedding_assets.store.file_digests import digests_of
from embedding_assets.store.locations import Location
from embedding_assets.store.store import Store


class VectorFiles:
    """Looks up vectors by key in .npy files, each of which is paired with a file of keys.

    The arrays are memory-mapped. The index holds the keys as hashes, and takes 16 bytes a key.
    """

    def __init__(
        self, files: Location, keys: Location, key_column: str, option: str, store: Store
    ) -> None:
        """`option` names the encoder in messages."""
        self._key_column, self._option = key_column, option
        self._arrays = self._find(files, (".npy",), "files")
        self._keys = self._find(keys, (".txt", ".npy", *tabular.SUFFIXES), "keys")
        if len(self._arrays) != len(self._keys):
            raise PipelineError(
                f"{option}: `files` names {len(self._arrays)} file(s) and `keys` names "
                f"{len(self._keys)}. Each array needs one file of keys."
            )
        self._stamps = {str(path): path.stat().stamp for path in (*self._arrays, *self._keys)}
        record = f"models/vectors-{digest_of(option)}.json"
        digests = digests_of(listing.root_of(files), self._stamps, store, record)
        self.digest = digest_of(list(digests.values()), key_column)
        """A digest of all the files' content. Only changed files are read to compute it."""

    def _find(self, place: Location, suffixes: tuple[str, ...], name: str) -> list[Location]:
        try:
            return listing.find_files(place, suffixes, ())
        except PipelineError:
            raise PipelineError(
                f"{self._option}.{name}: there is no such file at {place}. The path is relative to "
                "the pipeline file."
            ) from None

    def _load(self, path: Location) -> Array:
        try:
            return np.lib.format.open_memmap(Path(path), "r")  # type: ignore[no-any-return,no-untyped-call,unused-ignore]
        except (ValueError, EOFError) as error:
            raise PipelineError(
                f"{path} is no array of numbers or texts ({error}). Save it with `numpy.save`."
            ) from None

    def _keys_in(self, path: Location) -> list[str]:
        if path.name.endswith(".npy"):
            cells = self._load(path).ravel().tolist()
        elif path.name.endswith(".txt"):
            with path.open() as file:
                text = open_text(file, None, newline=None)[0].read()
            cells = text.removeprefix("\ufeff").rstrip("\n").split("\n") if text else []
        else:
            request = Request(path.name, [self._key_column], Dialect(), Limits(), lambda _: None)
            cells = [row.values.get(self._key_column) for row in tabular.read_rows(path, request)]
        return [printable("".join(as_texts(cell)).strip()) for cell in cells]

    @cached_property
    def _index(self) -> tuple[Array, Array, Array]:
        """The sorted key hashes, each hash's row number across all files, and each file's first
        row."""
        hashes, widths = [], {}
        for path, keys in zip(self._arrays, self._keys, strict=True):
            array = self._load(path)
            hashes.append(hashes_of(self._keys_in(keys)))
            if array.ndim != 2 or array.dtype.kind not in "fiu" or len(array) != len(hashes[-1]):
                raise PipelineError(
                    f"{path} holds {array.dtype} in the shape {array.shape}, and {keys} has "
                    f"{len(hashes[-1]):,} key(s). It must have one row of numbers for each key."
                )
            widths[array.shape[1]] = path
        if len(widths) > 1:
            found = " and ".join(f"{width} in {path}" for width, path in widths.items())
            raise PipelineError(f"The vectors differ in width: {found}. Name one model's files.")
        order = np.argsort(every := joined(hashes, np.uint64), kind="stable")
        return every[order], order, np.cumsum([0, *map(len, hashes)])

    def vectors(self, keys: Sequence[str]) -> list[list[Array]]:
        """Return, for each key, the vector of every row that has it."""
        (hashes, rows, starts), wanted = self._index, hashes_of(keys)
        ranges = zip(hashes.searchsorted(wanted), hashes.searchsorted(wanted, "right"), strict=True)
        found: list[list[Array]] = [[] for _ in keys]
        places = sorted((row, n) for n, (a, b) in enumerate(ranges) for row in rows[a:b].tolist())
        for number, own in groupby(
            places, lambda place: starts.searchsorted(place[0], "right") - 1
        ):
            array = self._load(self._arrays[number])
            for row, position in own:
                found[position].append(np.array(array[row - starts[number]]))
        for path in (*self._arrays, *self._keys):
            if path.stat().stamp != self._stamps[str(path)]:
                raise EmbeddingAssetsError(f"{path} changed during the run. Run again.")
        return found
