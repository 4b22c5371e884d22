"""What the sources share whose `path` names a set of files: tables, tars and HDF5 files."""

from collections.abc import Callable, Collection, Iterator
from typing import ClassVar

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.options import Limits
from embedding_assets.core.sample import Sample
from embedding_assets.sources import listing
from embedding_assets.sources.base import ScanContext, Source, printable
from embedding_assets.sources.names import Ignoring
from embedding_assets.store.locations import Location, Locator
from embedding_assets.store.samples import ScanFacts, read_samples, samples_table
from embedding_assets.store.tables import Header

Part = tuple[list[Sample], list[str]]
"""What one file holds, and the warnings about it."""


class FileSetSource(Source, Ignoring):
    suffixes: ClassVar[tuple[str, ...]]

    def files(self, scan: ScanContext) -> dict[str, Location]:
        """By their paths from the source's folder, in order."""
        location = scan.locate(self.path)
        root = listing.root_of(location)
        found = listing.find_files(location, self.suffixes, scan.ignored, scan.warn, self.ignores)
        return {path.relative_to(root): path for path in found}

    def signature(self, locate: Locator, ignored: Collection[Location]) -> str | None:
        scan = ScanContext(locate, ignored=frozenset(ignored))
        stamps = [(printable(name), path.stat().stamp) for name, path in self.files(scan).items()]
        return digest_of(stamps, scan.warnings)

    def parts(
        self, scan: ScanContext, read: Callable[[Location, str, Limits], Part]
    ) -> Iterator[tuple[str, list[Sample]]]:
        """Each file's samples, remembered for as long as its stamp and the options stay."""
        options = self.settings("path", "on_duplicate"), self.orders(), scan.limits.settings()
        for name, path in self.files(scan).items():
            inputs = digest_of(self.code_version, options, path.stat().stamp)
            cache = scan.store and scan.store.parts / f"{digest_of(name)}.parquet"
            if not cache or (part := _remembered(cache, inputs)) is None:
                part = read(path, name, scan.limits)
                if cache and scan.store and scan.store.writable:
                    facts = ScanFacts(len(part[0]), list(map(printable, part[1])))
                    header = Header(inputs, inputs, facts)
                    scan.store.write_table(cache, samples_table(part[0]), header)
            scan.parts_used += [cache.name] if cache else []
            for warning in part[1]:
                scan.warn(warning)
            yield name, part[0]


def _remembered(cache: Location, inputs: str) -> Part | None:
    try:
        samples, header = read_samples(cache, ScanFacts)
    except DamagedFileError:
        return None
    return (samples, header.facts.warnings) if header.inputs == inputs else None
