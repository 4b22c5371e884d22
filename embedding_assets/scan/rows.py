"""Holds every row of a source as a few numbers, and reads a whole row only on request."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import lru_cache, partial
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa

from embedding_assets.compute.child_process import ChildProcess
from embedding_assets.core.hashes import by_range, joined
from embedding_assets.core.sample import Array
from embedding_assets.core.threads import in_order
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.scan.parts import ROW, Outline, PartReader, reader_in_a_child
from embedding_assets.sources.base import Found
from embedding_assets.store.samples import samples_of
from embedding_assets.store.store import Store

OnPart = Callable[[PartReader, str, Outline], None]

_WORK_WORTH_PROCESSES = 128 << 20
_REMOTE_READERS = 8
_BLOCK = 1024


class SourceRows:
    """The outlines of all rows of a source. A row is identified by its position in source order."""

    def __init__(
        self,
        pipeline: Pipeline,
        store: Store,
        scratch: Path,
        threads: int,
        check: Callable[[], None],
        on_part: OnPart | None = None,
    ) -> None:
        """Read the parts that are not cached.

        `check` raises once the scan is to stop. `on_part` is called for each part, in order.
        """
        self._pipeline, self._store, self._scratch = pipeline, store, scratch
        reader = self._reader = PartReader(pipeline, store, scratch)
        self.context, names = reader.context, list(reader.parts)
        is_remote = not pipeline.locate(pipeline.spec.source.path).is_local
        known = dict(zip(names, map(reader.known, names), strict=True))
        new = [name for name in names if known[name] is None]
        outlines = {}
        with closing(self._read(new, threads, is_remote, check)) as read:
            for name in names:
                outlines[name] = known.pop(name) or next(read)
                if on_part is not None:
                    on_part(reader, name, outlines[name])
        self._facts = {name: outline.facts for name, outline in outlines.items()}
        self.keys, self.digests, self.flags, self.blank = (
            joined((outline.rows[column] for outline in outlines.values()), ROW[column].type)
            for column in ("key", "digest", "flags", "blank")
        )
        self._chunks = [(n, c) for n, f in self._facts.items() for c in range(len(f.chunks))]
        self.chunk_starts = np.cumsum([0, *(self._facts[n].chunks[c][0] for n, c in self._chunks)])
        self.part_starts = np.cumsum([0, *(len(outline.rows) for outline in outlines.values())])
        self._chunk = lru_cache(2)(self._read_chunk)
        for warning in (warning for facts in self._facts.values() for warning in facts.warnings):
            self.context.warn(warning)

    def _read(
        self, names: list[str], threads: int, is_remote: bool, check: Callable[[], None]
    ) -> Generator[Outline, None, None]:
        """Read the named parts, and yield their outlines.

        Many local files are read in processes, and remote tars on threads.
        """
        reader, store, own = self._reader, self._store, threading.local()
        work = sum(reader.parts[name].work for name in names)
        apart = len(names) > 1 and threads > 1 and work > _WORK_WORTH_PROCESSES and not is_remote
        if not apart:
            overlaps = is_remote and not self._pipeline.spec.source.images_are_files
            threads = min(threads, _REMOTE_READERS) * overlaps

        def read(name: str) -> Outline:
            if not apart:
                return reader.read(name, check)
            check()
            if not hasattr(own, "process"):
                job = store.scratch if store.writable else None
                make = partial(
                    reader_in_a_child, self._pipeline, job, self._scratch, [*store.erased]
                )
                own.process = ChildProcess(make, "A process that scans the source")
                processes.enter_context(closing(own.process))
            outline, warnings = own.process.remote.read_for_another(name)
            for warning in warnings:
                self.context.warn(warning)
            return cast(Outline, outline)

        with ExitStack() as processes, closing(in_order(read, names, threads)) as outlines:
            yield from outlines

    def _read_chunk(self, number: int) -> pa.Table:
        name, chunk = self._chunks[number]
        return self._reader.chunk(name, chunk, self._facts[name])

    @property
    def lists(self) -> list[str]:
        """The image fields in which a sample has several images."""
        return sorted({field for facts in self._facts.values() for field in facts.lists})

    def stored_files(self) -> list[str]:
        """Return the names of the outlines and chunks that the store holds of this source."""
        kept = {name: facts for name, facts in self._facts.items() if facts.is_kept}
        return [
            self._reader.file_name(name, chunk)
            for name, facts in kept.items()
            for chunk in (None, *range(len(facts.chunks)))
        ]

    def stored_chunks(self, positions: Array) -> list[str]:
        """Return the names under which the store would hold the chunks of these rows."""
        numbers = (number for number, _ in by_range(positions, self.chunk_starts))
        return [self._reader.file_name(*self._chunks[number]) for number in numbers]

    def tables(self, positions: Array) -> Iterator[pa.Table]:
        """Yield the rows at sorted positions, in a table for each chunk."""
        for number, rows in by_range(positions, self.chunk_starts):
            yield self._chunk(number).take(rows)

    def found(self, positions: Array) -> Iterator[Found]:
        """Yield the rows at sorted positions, as their parts gave them."""
        for number, rows in by_range(positions, self.chunk_starts):
            for start in range(0, len(rows), _BLOCK):
                table = self._chunk(number).take(rows[start : start + _BLOCK])
                for sample, origin in zip(
                    samples_of(table), table["origin"].to_pylist(), strict=True
                ):
                    yield Found(sample, origin, self._chunks[number][0])
