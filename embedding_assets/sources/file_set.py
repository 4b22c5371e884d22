"""What the sources share whose `path` names a set of files: tables, tars and HDF5 files."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import ClassVar

from embedding_assets.compute.child_process import ChildProcess
from embedding_assets.core.digests import digest_of
from embedding_assets.core.options import Limits
from embedding_assets.core.sample import Sample
from embedding_assets.core.threads import in_order
from embedding_assets.sources import layout, listing
from embedding_assets.sources.base import ScanContext, Source, printable, with_columns
from embedding_assets.sources.names import Ignoring
from embedding_assets.sources.parts import PartCache
from embedding_assets.store.locations import Location, Locator, local
from embedding_assets.store.samples import samples_of
from embedding_assets.store.status import Status

Part = tuple[list[Sample], list[str]]
"""What one file holds, and the warnings about it."""
Read = Callable[[Location, str, Limits], Part]

_BYTES_WORTH_PROCESSES = 128 << 20
_MOST_AT_ONCE = 8


class FileSetSource(Source, Ignoring):
    suffixes: ClassVar[tuple[str, ...]]

    def files(self, scan: ScanContext) -> dict[str, tuple[Location, Status]]:
        """By their paths from the source's folder, in order."""
        location = scan.locate(self.path)
        root = listing.root_of(location)
        found = listing.find_files(location, self.suffixes, scan.ignored, scan.warn, self.ignores)
        # A request lists a thousand objects.
        listed = root.objects() if len(found) > 1 and not root.is_local else {}
        names = {path.relative_to(root): path for path in found}
        files = {name: (path, listed.get(name) or path.stat()) for name, path in names.items()}
        for name, (path, status) in files.items():
            other = self.read_with(name)
            if other and (extra := listed.get(other) if listed else (root / other).status()):
                files[name] = path, status._replace(stamp=f"{status.stamp}+{extra.stamp}")
        return files

    def read_with(self, name: str) -> str | None:
        """A file that a scan reads with this one, if it is there. Its stamp counts too."""
        return None

    def signature(self, locate: Locator, ignored: Collection[Location]) -> str | None:
        scan = ScanContext(locate, ignored=frozenset(ignored))
        files = self.files(scan)
        stamps = [(printable(name), found.stamp) for name, (_, found) in files.items()]
        return digest_of(stamps, list(self.splits(scan, files).values()), scan.warnings)

    def splits(self, scan: ScanContext, files: Iterable[str]) -> dict[str, str]:
        """Return the split of each file whose name, folder or dataset card gives it one."""
        return layout.splits_of(listing.root_of(scan.locate(self.path)), list(files))

    def parts(self, scan: ScanContext, read: Read) -> Iterator[tuple[str, list[Sample]]]:
        """Each file's samples. Many new files are read in processes, so `read` must pickle."""
        files = self.files(scan)
        caches = {n: PartCache(self, scan, n, found.stamp) for n, (_, found) in files.items()}
        is_local = all(path.is_local for path, _ in files.values())
        new = [files[n][1].size for n in files if is_local and not caches[n].seems_valid()]
        apart = len(new) > 1 and sum(new) > _BYTES_WORTH_PROCESSES and scan.threads > 1
        threads = min(scan.threads, _MOST_AT_ONCE) if apart or not is_local else 0

        own = threading.local()
        added = layout.split_columns(self.splits(scan, files), is_asked_for=scan.wants_split)

        def part_of(name: str) -> Part:
            path, cache = files[name][0], caches[name]
            if (known := cache.read()) is not None:
                return samples_of(known[0]), known[1]
            part: Part
            if apart:
                if not hasattr(own, "process"):
                    make = partial(partial, _read_apart, read, scan.limits)
                    own.process = ChildProcess(make, "A process that scans the source")
                    processes.enter_context(closing(own.process))
                part = own.process.remote.__call__(Path(path), name)
            else:
                part = read(path, name, scan.limits)
            cache.add(part[0])
            cache.commit(part[1])
            return part

        with ExitStack() as processes, closing(in_order(part_of, files, threads, threads)) as parts:
            for name, (samples, warnings) in zip(files, parts, strict=True):
                scan.parts_used.append(caches[name].name)
                for warning in warnings:
                    scan.warn(warning)
                yield name, [with_columns(sample, added.get(name, {})) for sample in samples]


def _read_apart(read: Read, limits: Limits, path: Path, name: str) -> Part:
    return read(local(path), name, limits)
