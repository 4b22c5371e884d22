"""Packs samples from all shards into an export's files. A sample keeps its file across runs.

Samples are identified by their row numbers in a census. A page in the store lists the keys of each
file.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from embedding_assets.core.digests import digest_of
from embedding_assets.core.hashes import by_range, hashes_of, joined, places_in
from embedding_assets.core.sample import Array
from embedding_assets.exports.base import Scope
from embedding_assets.exports.ordering import OrderedExport
from embedding_assets.store import tables
from embedding_assets.store.census import Census, Counted, digest_halves
from embedding_assets.store.ledger import Entry, page_in, page_parts
from embedding_assets.store.reader import KeptSample, ShardReader

_MARK = "\0"
"""Starts the first line of a page that belongs to a named packing. No key contains it."""
_KEYS_AT_ONCE = 1 << 18
_ROWS_FOR_EACH_SHARD = 4096


class Described(NamedTuple):
    """An export's description of one shard's samples, as `Packer` needs it."""

    digests: list[str]
    """For each sample, a digest of everything that the export writes for it."""
    groups: list[str]
    """Each sample's group, such as its split. Only samples of one group share a file."""
    facts: dict[str, Any]


class PackedFile(NamedTuple):
    """One file of a repacked export, and the samples that go into it."""

    number: int
    rows: Array
    """The samples' census rows, in the order in which they are written."""
    digests: msgspec.Raw
    """The samples' digests, as a JSON list."""
    parts: list[str]


def packing_of(ledger: Mapping[str, Entry]) -> list[list[str]]:
    """Return the `parts` of each repacked file, in the order of their numbers."""
    paths = sorted(ledger, key=lambda path: int(re.sub("[^0-9]", "", path) or 0))
    return [ledger[path].parts for path in paths]


class Packer:
    """Assigns the samples of a repacked export to files, keeping earlier assignments."""

    def __init__(
        self,
        export: OrderedExport,
        scope: Scope,
        describe: Callable[[ShardReader, list[KeptSample]], Described],
    ) -> None:
        self._export, self._scope, self._store = export, scope, scope.dataset.store

        def count(name: str) -> Counted:
            with scope.dataset.open(name) as shard:
                samples = scope.kept_in(shard)
                keys = [kept.key for kept in samples]
                digests, groups, facts = describe(shard, samples)
            places = [export.place_in_the_shuffle(key) for key in keys] if export.shuffle else []
            high, low = digest_halves(digests)
            columns = {"key": pa.array(keys, pa.string()), "hash": hashes_of(keys)}
            columns |= {"high": high, "low": low, "group": hashes_of(groups)}
            columns |= {"place": digest_halves(places)[0]} if export.shuffle else {}
            return pa.table(columns), facts | {"groups": Counter(groups)}

        inputs = {name: scope.shard_inputs.get(name, "") for name in scope.dataset.shards()}
        census = Census(self._store, export.ledger_name, inputs, count, lambda *_: scope.check())
        self.census = census
        self._keys = lru_cache(1)(lambda number: census.table(number, ["key"])["key"])
        self.groups: Counter[str] = Counter()
        """The number of samples in each group."""
        for facts in census.facts:
            self.groups.update(facts["groups"])
        names = ["hash", "high", "low", "group", *["place"] * export.shuffle]
        self._columns = dict(
            zip(names, census.columns(**dict.fromkeys(names, np.uint64)), strict=True)
        )
        self._earlier = self._earlier_files()

    def _earlier_files(self) -> dict[tuple[str, int], tuple[Array, str]]:
        """Return the hashed keys and the page of each file, by its packing's name and number."""
        found = {}
        for position, parts in enumerate(packing_of(self._scope.ledger)):
            page = page_in(parts)
            lines = (tables.read_json(self._store.page(page)) or []) if page else parts
            name, number = "", str(position)
            if lines and lines[0].startswith(_MARK):
                (name, _, number), lines = lines[0][1:].rpartition("/"), lines[1:]
            found[name, int(number)] = hashes_of(lines), page if lines else ""
        return found

    def _in_order(self, rows: Array) -> Array:
        rows, places = np.sort(rows), self._columns.get("place")
        return rows if places is None else rows[np.argsort(places[rows], kind="stable")]

    def _pack(self, group: str, name: str, size: int) -> tuple[list[Array], dict[int, str]]:
        """Return the census rows of each file, and the stored pages that are still valid.

        Existing keys stay in their file. New keys fill the last file and then start new files. Only
        an earlier packing with the same `name` is followed, so a new name repacks all samples.
        """
        hashes, is_waiting = self._columns["hash"], self._columns["group"] == hashes_of([group])[0]
        count = max((number for other, number in self._earlier if other == name), default=-1) + 1
        earlier = [self._earlier.pop((name, n), (hashes[:0], "")) for n in range(count)]
        listed = joined((keys for keys, _ in earlier), np.uint64)
        found = places_in(listed, hashes) if len(listed) else np.empty(0, int)
        files, pages = [], {}
        for number, rows in enumerate(
            np.split(found, np.cumsum([len(k) for k, _ in earlier]))[:-1]
        ):
            rows = rows[np.sort(np.unique(rows, return_index=True)[1])]  # Keys may share a hash.
            files.append((rows := rows[rows >= 0])[is_waiting[rows]][:size])
            is_waiting[files[-1]] = False
            pages[number] = earlier[number][1] if len(files[-1]) == len(earlier[number][0]) else ""
        while files and not len(files[-1]):
            pages.pop(len(files) - 1)
            files.pop()
        new = self._in_order(np.flatnonzero(is_waiting))
        if files and (room := min(size - len(files[-1]), len(new))):
            files[-1], new = np.concatenate([files[-1], new[:room]]), new[room:]
            pages[len(files) - 1] = ""
        return [*files, *(new[at : at + size] for at in range(0, len(new), size))], pages

    def files(self, group: str, name: str, size: int) -> Iterator[PackedFile]:
        """Yield the files of a group, of up to `size` samples. Some may have become empty."""
        files, pages = self._pack(group, name, size)
        # Fetching keys reads a table of every shard, so it is done for many files at once.
        at_once = max(_KEYS_AT_ONCE, _ROWS_FOR_EACH_SHARD * len(self.census.shards)) // size + 1
        lacking = [number for number in range(len(files)) if not pages.get(number)]
        for start in range(0, len(lacking), at_once):
            numbers = lacking[start : start + at_once]
            rows = np.concatenate([files[number] for number in numbers])
            keys = self.census.take(rows, "key")["key"] if len(rows) else pa.array([])
            for number in numbers:
                own, keys = keys[: len(files[number])], keys[len(files[number]) :]
                lines = [f"{_MARK}{name}/{number}"] * bool(name) + own.to_pylist()
                pages[number] = digest_of(lines)
                if self._store.writable and not tables.is_intact(self._store.page(pages[number])):
                    self._store.write_json(self._store.page(pages[number]), lines)
        for number, rows in enumerate(map(self._in_order, files)):
            yield PackedFile(number, rows, self._digests(rows), page_parts(pages[number]))

    def _digests(self, rows: Array) -> msgspec.Raw:
        halves = np.stack([self._columns["high"][rows], self._columns["low"][rows]], 1)
        text = halves.astype(">u8").tobytes().hex(",", 16).replace(",", '","')
        return msgspec.Raw(f'["{text}"]' if text else "[]")

    def facts_at(self, row: int) -> dict[str, Any]:
        """Return the export's `Described.facts` for the shard that holds this census row."""
        return self.census.facts[self.census.starts.searchsorted(row, "right") - 1]

    def samples_at(self, rows: Array) -> Iterator[KeptSample]:
        """Yield the samples at sorted rows. A shard that gives many of them stays open."""
        dataset = self._scope.dataset
        for number, own in by_range(rows, self.census.starts):
            name, keys = self.census.shards[number], self._keys(number)
            is_few = len(own) <= len(keys) // 32
            with dataset.open(name) if is_few else nullcontext(dataset.only(name)) as shard:
                shard.only_keys, shard.in_bulk = keys.take(own) if is_few else None, not is_few
                yield from map(shard.kept_sample, keys.take(own).to_pylist())
