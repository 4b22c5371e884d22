"""Brings an export's folder up to date, without touching files that we did not write.

A path is claimed in the ledger before its file is written, so a crash never leaves a file of ours
that looks like someone else's. Files are written under temporary names and renamed together.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from msgspec.structs import replace

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import PipelineError
from embedding_assets.exports.base import Existing, Export, Output
from embedding_assets.exports.counts import Counts
from embedding_assets.store import files, tables
from embedding_assets.store.ledger import Entry, LedgerFacts, ledger_table, read_ledger
from embedding_assets.store.locations import Location, local
from embedding_assets.store.store import Store
from embedding_assets.store.tables import Header

_LEDGER = re.compile(r"\w+\.parquet")
_STAGED_BYTES = 4 << 30
"""Finished files are renamed once they total this size, so that a long export can resume."""


class Destination:
    """Writes, checks and removes the files in one export's folder.

    Ledgers in the store record which files the export wrote. There is a ledger for each shard, or
    one for the whole dataset.
    """

    def __init__(
        self,
        export: Export,
        folder: Location,
        store: Store,
        upgraded: Callable[[Export, Location, Entry], Entry] = lambda export, path, entry: entry,
    ) -> None:
        """`upgraded` converts a ledger entry from an earlier release to the current form."""
        self._upgraded = upgraded
        self.export, self.folder, self._store = export, folder, store
        self._ledgers = store.ledgers / export.ledger_name
        self._claims: dict[str, tuple[str, dict[str, Entry]]] = {}
        """Each ledger as it was last read, with its stamp."""
        self._has_ledgers = False
        self._index: Counts | None = None
        if export.index:
            self._index = Counts(folder / export.index, store, self._temporary, self._counts)

    def _temporary(self, path: Location) -> Path:
        """Return a file's hidden temporary path, on the same file system if that is local.

        The path is the same each time, so that a rerun cleans it up.
        """
        if not path.is_local:
            return self._store.scratch / f"{digest_of(path.text)}.tmp"
        return Path(path.parent, f".{digest_of(path.name)[:16]}.embedding-assets.tmp")

    def ledger(self, partition: str) -> Location:
        return self._ledgers / f"{partition}.parquet"

    def partitions(self) -> list[str]:
        return sorted(
            name.removesuffix(".parquet")
            for name in self._ledgers.names()
            if name.endswith(".parquet")
        )

    def has_ledgers(self) -> bool:
        """Whether any ledger exists. Every shard asks, so a positive answer is cached."""
        self._has_ledgers = self._has_ledgers or bool(self.partitions())
        return self._has_ledgers

    def version(self, partition: str, inputs: str) -> str | None:
        """Return the ledger's version, or None if `inputs` differ or its files have changed."""
        header = tables.read_header(self.ledger(partition), LedgerFacts)
        if header is None or header.inputs != inputs:
            return None
        entries = read_ledger(self.ledger(partition)).values()
        whole = len(entries) == header.facts.files and all(map(self._is_untouched, entries))
        whole = whole and not any(self.export.is_shadowed(self.folder / e.path) for e in entries)
        whole = whole and {e.path for e in entries}.issuperset(
            self.export.trainer_reads(self.folder)
        )
        whole = whole and (self._index is None or self._index.has(entries))
        return header.version if whole else None

    def _is_untouched(self, entry: Entry) -> bool:
        status = (self.folder / entry.path).status()
        return status is not None and status.stamp == entry.stamp

    def check(self, partition: str) -> dict[str, bool]:
        """Return whether each file of a partition is intact, and mark the others for rewriting."""
        entries = read_ledger(self.ledger(partition))
        ours = (entry for entry in entries.values() if entry.digest and not self._is_theirs(entry))
        sound = {entry.path: self._holds(entry) for entry in ours}
        if not all(sound.values()) and self._store.writable:
            for path in (path for path in sound if not sound[path]):
                entries[path] = replace(entries[path], content="", basis="")
            self._save(partition, entries)
        return sound

    def _is_theirs(self, entry: Entry) -> bool:
        """Whether the user has made one of our files their own."""
        path = self.folder / entry.path
        return not self.export.may_remove(Existing(path, entry)) and path.exists()

    def _holds(self, entry: Entry) -> bool:
        path = self.folder / entry.path
        return path.is_file() and self.export.digest(path, entry.parts) == entry.digest

    def update(
        self,
        partition: str,
        outputs: Iterable[Output],
        inputs: str,
        progress: Callable[[int, int], None] = lambda done, total: None,
        warn: Callable[[str], None] = lambda message: None,
    ) -> int:
        """Write changed outputs and remove obsolete files. Return how many files that was."""
        entries = read_ledger(self.ledger(partition))
        for entry in entries.values():
            if not entry.stamp:
                entries[entry.path] = self._upgraded(self.export, self.folder / entry.path, entry)
            if not entry.content:
                self._temporary(self.folder / entry.path).unlink(missing_ok=True)
        wanted = {output.path: output for output in outputs}
        for path in self.export.trainer_reads(self.folder) if inputs else ():
            if path not in entries and path not in wanted:
                self._refuse(self.folder / path)
                entries[path] = Entry(path)
        for path in [path for path, output in wanted.items() if not output.content]:
            entries[path] = Entry(path, parts=list(wanted.pop(path).parts))
        theirs = [path for path, o in wanted.items() if not o.may_replace(self.folder / path)]
        for path in theirs:
            del wanted[path]
            entries.pop(path, None)
        changed = [output for output in wanted.values() if not self._is_current(output, entries)]
        for output in changed:
            if self._was_altered(output, entries.get(output.path)):
                warn(
                    f"Something else has changed files in {self.folder}, so they are written "
                    "again. If another pipeline exports there too, give each its own path."
                )
                break
        shadowed = (o for o in wanted.values() if self.export.is_shadowed(self.folder / o.path))
        changed = list({output.path: output for output in (*changed, *shadowed)}.values())
        files_may_move = any(path not in wanted for path in entries) or any(
            output.rivals or (output.path not in entries and (self.folder / output.path).exists())
            for output in changed
        )
        with self._other_ledgers() if files_may_move else nullcontext():
            return self._apply(partition, wanted, changed, theirs, entries, inputs, progress, warn)

    @contextmanager
    def _other_ledgers(self) -> Iterator[None]:
        """Hold the lock on claims, with the other shards' ledgers freshly read.

        A file can pass from one shard to another. So shards that remove files, or find one in their
        way, take turns, and each sees what the others have claimed so far.
        """
        with self._store.lock("claims"):
            for name, stamp in self._ledgers.stamps_below(_LEDGER).items():
                if self._claims.get(other := name.removesuffix(".parquet"), ("",))[0] != stamp:
                    self._claims[other] = stamp, read_ledger(self.ledger(other))
            yield

    def _apply(
        self,
        partition: str,
        wanted: dict[str, Output],
        changed: list[Output],
        theirs: list[str],
        entries: dict[str, Entry],
        inputs: str,
        progress: Callable[[int, int], None],
        warn: Callable[[str], None],
    ) -> int:
        self._expect(changed)  # A claim may write a file on trial.
        self._claim(partition, changed, entries)
        self._expect(changed)
        for path in [path for path in entries if path not in wanted]:
            if not self.export.may_remove(Existing(self.folder / path, entries[path])):
                del entries[path]
        gone = [path for path in entries if path not in wanted]
        for path in gone:
            entries[path] = replace(entries[path], content="")
        self._save(partition, entries)
        for done, _ in enumerate(self._write(partition, changed, entries), start=1):
            progress(done, len(changed))
        for path in gone:
            self._remove(partition, entries.pop(path))
        if self._index and gone:
            self._index.write({name: entry.samples for name, entry in entries.items()}, gone)
        self._leave([*theirs, *(path for path in wanted if path not in entries)], entries, warn)
        self._save(partition, entries, inputs)
        return len(changed) + len(gone)

    def _leave(
        self, paths: list[str], entries: dict[str, Entry], warn: Callable[[str], None]
    ) -> None:
        """Leave the user's own files alone, and warn about them.

        The ledger records only their stamps, so that a run notices when one changes or is deleted.
        """
        for path in paths:
            status = (self.folder / path).status()
            entries[path] = Entry(path, stamp=status.stamp if status else "")
        if paths:
            warn(
                f"{len(paths)} file(s) of yours, such as {self.folder / paths[0]}, differ from "
                f"what the {self.export.kind} export would write, and stay as they are. Delete "
                "one to have it written."
            )

    def _expect(self, outputs: list[Output]) -> None:
        for output in outputs:
            output.expect(self._store.scratch)

    def retire(self, partition: str) -> int:
        """Remove a partition's files. Its empty ledger stays, to show that the index is ours."""
        return self.update(partition, (), "") if read_ledger(self.ledger(partition)) else 0

    def remove(self) -> int:
        """Remove all of the export's files, and then its ledgers."""
        partitions = self.partitions()
        removed = sum(map(self.retire, partitions))
        if partitions and self._index:
            self._index.path.unlink()
        for partition in partitions:
            self.ledger(partition).unlink()
        return removed

    def _is_current(self, output: Output, entries: dict[str, Entry]) -> bool:
        entry = entries.get(output.path)
        if (
            entry is None
            or entry.content != output.content
            or entry.basis not in ("", output.basis)
        ):
            return False
        if not self._is_untouched(entry):  # It was copied, or another tool added its own data.
            path = self.folder / entry.path
            if (status := path.status()) is None or not self._holds(entry):
                return False
            entry = replace(entry, size=status.size, stamp=status.stamp)
        parts = list(output.parts) if self.export.is_packed else entry.parts
        entries[output.path] = replace(entry, basis=output.basis, parts=parts)
        return True

    def _was_altered(self, output: Output, entry: Entry | None) -> bool:
        as_planned = (
            entry and entry.stamp and (entry.content, entry.basis) == (output.content, output.basis)
        )
        return bool(as_planned) and (self.folder / output.path).exists()

    def _claim(self, partition: str, changed: list[Output], entries: dict[str, Entry]) -> None:
        """Refuse any clash, before a single file is touched; then mark the paths as pending."""
        by_digest = {entry.digest: entry for entry in entries.values()}
        adopted: dict[str, int] = {}
        for output in changed:
            path, entry = self.folder / output.path, entries.get(output.path)
            if path.exists() or (path.is_local and os.path.islink(path)):
                entry = entry or self._recognise(partition, output.path, by_digest)
                if self.export.clashes(Existing(path, entry), output):
                    if self._would_be_the_same(path, output):
                        adopted[output.path] = output.samples
                    else:
                        self._refuse(path)
            for rival in output.rivals:
                if rival not in entries:
                    if self._recognise(partition, rival, by_digest) is None:
                        self._refuse(self.folder / rival)
                    entries[rival] = Entry(rival)
            basis = output.basis if entry and entry.basis == output.basis else ""
            parts = self.export.claimed(entry.parts if entry else (), output.parts)
            entries[output.path] = Entry(output.path, basis=basis, parts=parts)
        if (index := self._index) and index.path.exists() and not self.has_ledgers():
            counts = index.read()
            if not adopted or any(counts.get(path) != count for path, count in adopted.items()):
                self._refuse(index.path)
            if not adopted:
                index.path.unlink()

    def _recognise(self, partition: str, path: str, by_digest: dict[str, Entry]) -> Entry | None:
        """Return our ledger entry for a file that another shard wrote, or whose folder moved."""
        if elsewhere := self._claimed_elsewhere(partition, path):
            return elsewhere
        file = self.folder / path
        return by_digest.get(file.digest()) if by_digest and file.is_file() else None

    def _claimed_elsewhere(self, partition: str, path: str) -> Entry | None:
        others = (claims for other, (_, claims) in self._claims.items() if other != partition)
        return next((claims[path] for claims in others if path in claims), None)

    def _would_be_the_same(self, path: Location, output: Output) -> bool:
        """Whether an existing file already equals the output, found by writing a trial copy.

        Taking over such a file loses nothing, and repairs a lost ledger.
        """
        if self.export.existing == "replace" or not path.is_file():
            return False
        trial = self._store.temporary()
        try:
            with files.create(trial) as file:
                output.write(file, None)
            return self.export.digest(local(trial), output.parts) == self.export.digest(
                path, output.parts
            )
        finally:
            trial.unlink(missing_ok=True)

    def _refuse(self, path: Location) -> None:
        if self.export.existing != "replace":
            raise PipelineError(
                f"{path} is in the way of the {self.export.kind} export, and this pipeline did not "
                "write it. Move it, or set `existing: replace` on the export to replace such files."
            )

    def _write(
        self, partition: str, changed: list[Output], entries: dict[str, Entry]
    ) -> Iterator[None]:
        staged: list[Entry] = []
        size, guards = 0, {output.path: output.may_replace for output in changed}
        try:
            for number, output in enumerate(changed, start=1):
                staged.append(self._stage(output, entries[output.path]))
                size += staged[-1].size
                if size >= _STAGED_BYTES or number == len(changed):
                    for entry in staged:
                        if guards[entry.path](path := self.folder / entry.path):
                            status = path.publish(self._temporary(path))
                            entries[entry.path] = replace(entry, stamp=status.stamp)
                        else:
                            self._temporary(path).unlink()
                            del entries[entry.path]
                    staged, size = [], 0
                    if number < len(changed):
                        self._save(partition, entries)
                yield
        finally:
            for entry in staged:
                self._temporary(self.folder / entry.path).unlink(missing_ok=True)

    def _stage(self, output: Output, claim: Entry) -> Entry:
        path = self.folder / output.path
        temporary = self._temporary(path)
        with files.create(temporary) as file:
            output.write(file, Existing(path, claim) if path.exists() else None)
        size, digest = temporary.stat().st_size, self.export.digest(local(temporary), output.parts)
        facts = output.samples, output.basis, list(output.parts)
        return Entry(output.path, output.content, size, digest, *facts)

    def _remove(self, partition: str, entry: Entry) -> None:
        path = self.folder / entry.path
        is_ours = path.is_file() and self.export.may_remove(Existing(path, entry))
        if is_ours and not self._claimed_elsewhere(partition, entry.path):
            if write := self.export.leftover(Existing(path, entry)):
                with files.create(self._temporary(path)) as file:
                    write(file)
                path.publish(self._temporary(path))
            else:
                path.unlink()
        if self.export.folder is not None:  # Also when a killed run removed the file.
            path.prune(self.folder)

    def _save(self, partition: str, entries: dict[str, Entry], inputs: str = "") -> None:
        """Write a partition's ledger. Without `inputs`, it is stale until an update completes."""
        ordered = [entries[path] for path in sorted(entries)]
        facts = LedgerFacts(len(ordered), sum(max(entry.size, 0) for entry in ordered))
        version = digest_of([(entry.path, entry.content) for entry in ordered])
        header = Header(inputs, version, facts)
        self._store.write_table(self.ledger(partition), ledger_table(ordered), header)

    def _counts(self) -> dict[str, int]:
        ledgers = (read_ledger(self.ledger(partition)).values() for partition in self.partitions())
        return {entry.path: entry.samples for ledger in ledgers for entry in ledger if entry.digest}

    def add_to_index(self, partition: str) -> None:
        """Add a partition's counts to the index after `update`. They may wait for `write_index`."""
        if self._index:
            self._index.add(read_ledger(self.ledger(partition)).values())

    def write_index(self) -> None:
        if self._index:
            self._index.flush()

    def remove_damaged_index(self, remove: Callable[[Location], None]) -> bool:
        """Remove an index that disagrees with the ledgers, and return whether one did.

        The next run writes the index again.
        """
        if not self._index or not self.partitions() or self._index.read() == self._counts():
            return False
        remove(self._index.path)
        return True
