"""The base class of sources whose `path` names a set of files, such as tables or tars."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import ClassVar

from embedding_assets.core.digests import digest_of
from embedding_assets.core.options import Limits
from embedding_assets.core.sample import Sample
from embedding_assets.sources import layout, listing
from embedding_assets.sources.base import Found, Part, ScanContext, Source, printable, with_columns
from embedding_assets.sources.names import Ignoring
from embedding_assets.store.locations import Location, Locator
from embedding_assets.store.status import Status

Contents = tuple[list[Sample], list[str]]
"""The samples of one file, and the warnings about that file."""


class FileSetSource(Source, Ignoring):
    """The base of the sources whose `path` names a set of files, each of which is read by
    itself."""

    suffixes: ClassVar[tuple[str, ...]]

    def files(self, scan: ScanContext) -> dict[str, tuple[Location, Status]]:
        """Return each file's location and status in order, keyed by its path within the source."""
        location = scan.locate(self.path)
        root = listing.root_of(location)
        found = listing.find_files(location, self.suffixes, scan.ignored, scan.warn, self.ignores)
        # A request lists a thousand objects.
        listed = root.objects() if len(found) > 1 and not root.is_local else {}
        names = {path.relative_to(root): path for path in found}
        files = {name: (path, listed.get(name) or path.stat()) for name, path in names.items()}
        for name, (path, status) in files.items():
            other = self.companion_file(name)
            if other and (extra := listed.get(other) if listed else (root / other).status()):
                files[name] = path, status._replace(stamp=f"{status.stamp}+{extra.stamp}")
        return files

    def companion_file(self, name: str) -> str | None:
        """Return the name of a companion file that a scan reads with `name`, if it exists. A change
        to the companion counts as a change to `name`."""
        return None

    def signature(self, locate: Locator, ignored: Collection[Location]) -> str | None:
        scan = ScanContext(locate, ignored=frozenset(ignored))
        files = self.files(scan)
        stamps = [(printable(name), found.stamp) for name, (_, found) in files.items()]
        return digest_of(stamps, list(self.splits(scan, files).values()), scan.warnings)

    def splits(self, scan: ScanContext, files: Iterable[str]) -> dict[str, str]:
        """Return the split of each file whose name, folder or dataset card gives it one."""
        return layout.splits_of(listing.root_of(scan.locate(self.path)), list(files))

    def samples(self, scan: ScanContext) -> Iterator[Found]:
        found = (found for part in self.parts(scan) for found in part.read(scan))
        return self.with_final_keys(found, scan)

    def containers(
        self,
        scan: ScanContext,
        contents: Callable[[Location, str, Limits], Contents],
        place: Callable[[str, int, Sample], Found],
    ) -> list[Part]:
        """Return a `Part` for each file.

        `contents` reads one file. `place` makes a `Found` from the file's name, a sample's number
        and the sample.
        """
        files = self.files(scan)
        added = layout.split_columns(self.splits(scan, files), is_asked_for=scan.wants_split)

        def read(name: str, scan: ScanContext) -> Iterator[Found]:
            samples, warnings = contents(files[name][0], name, scan.limits)
            for warning in warnings:
                scan.warn(warning)
            for number, sample in enumerate(samples, start=1):
                yield place(name, number, with_columns(sample, added.get(name, {})))

        shared = scan.locate(self.path).is_file()
        return [
            Part(name, partial(read, name), digest_of(s.stamp, added.get(name), shared), s.size)
            for name, (_, s) in files.items()
        ]
