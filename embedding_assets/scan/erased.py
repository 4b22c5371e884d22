"""Keeps the texts and rows of erased samples out of the store, though the source still has them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import msgspec

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.sample import ImageRef, Sample
from embedding_assets.sources.base import Found
from embedding_assets.sources.source_images import SourceImages
from embedding_assets.store import tables
from embedding_assets.store.erasure import erased_mark, key_mark, stub_of
from embedding_assets.store.samples import ScanFacts, samples_of, samples_table
from embedding_assets.store.store import Store
from embedding_assets.store.tables import Header


def _addresses(sample: Sample) -> str:
    return digest_of([ref.address for ref in sample.images.values()])


def remember_erased(store: Store, samples: Iterable[tuple[Sample, str]]) -> None:
    """Record these samples of the listings, each with its mark, for later scans."""
    known = tables.read_json(store.erased_samples) or {}
    entries = {
        sample.key: known.get(sample.key) if erased_mark(sample) else [mark, _addresses(sample)]
        for sample, mark in samples
    }
    store.write_json(store.erased_samples, {key: e for key, e in entries.items() if e})


class ErasedSamples:
    """Replaces each sample that `gc` has erased by its stub, for as long as it is excluded."""

    def __init__(self, store: Store, images: SourceImages) -> None:
        self._store, self._images = store, images
        known = tables.read_json(store.erased_samples) or {}
        self._known = {key: entry for key, entry in known.items() if entry[0] in store.erased}
        self.replaced: list[tuple[Sample, str]] = []
        """The erased samples that arrived with their content, which cached listings hold too."""

    @property
    def marks(self) -> list[str]:
        return sorted({mark for mark, _ in self._known.values()})

    @property
    def keys(self) -> list[str]:
        return list(self._known)

    def applied(self, found: Found) -> Found:
        sample = found.sample
        if sample.key not in self._known or erased_mark(sample) or not (mark := self._mark(sample)):
            return found
        self.replaced.append((sample, mark))
        return found._replace(sample=stub_of(sample, mark))

    def _mark(self, sample: Sample) -> str:
        """Return the sample's mark, or empty if its content has changed and it is no copy now."""
        mark, addresses = self._known[sample.key]
        is_download = any(ref.address for ref in sample.images.values())
        if mark == key_mark(sample.key) or (is_download and addresses == _addresses(sample)):
            return str(mark)
        images = {name: self._hashed(ref) for name, ref in sample.images.items()}
        hashed = msgspec.structs.replace(sample, images=images)
        return self._store.erased.among([hashed]).get(sample.key, "")

    def _hashed(self, ref: ImageRef) -> ImageRef:
        with suppress(FileNotFoundError, PermissionError):
            if not (ref.problem or ref.address):
                return msgspec.structs.replace(ref, digest=self._images.reader.digest(ref))
        return ref


def erase_from_parts(
    store: Store, parts: Iterable[str], erased: Sequence[tuple[Sample, str]], *, are_rows: bool
) -> None:
    """Replace these samples by their stubs in the cached listings of the source's files.

    A sample is found by its content, as the scan may have changed its key and added its split. A
    table's rows are also found by their key, since several of them may have been merged.
    """

    def content(sample: Sample) -> str:
        row = {column: value for column, value in sample.row.items() if column != "split"}
        return digest_of(sample.texts, sample.images, row)

    by_content = {content(sample): mark for sample, mark in erased}
    by_key = {sample.key: mark for sample, mark in erased}
    for path in (store.parts / name for name in (parts if erased else ())):
        with suppress(DamagedFileError):
            table, header = tables.read_table(path, ScanFacts)
            samples = samples_of(table) if "row" in table.column_names else []  # Or an outline.
            keyed = by_key if are_rows else {}
            marks = [by_content.get(content(s)) or keyed.get(s.key) for s in samples]
            if any(marks):
                pairs = zip(samples, marks, strict=True)
                new = samples_table([stub_of(s, mark) if mark else s for s, mark in pairs])
                if "origin" in table.column_names:
                    new = new.append_column("origin", table["origin"])
                header.facts.erased = sorted({*header.facts.erased, *filter(None, marks)})
                store.write_table(path, new, Header(header.inputs, header.version, header.facts))
