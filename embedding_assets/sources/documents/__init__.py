"""Reads a folder of documents. Each file is a sample, keyed by its path, with the field `text`."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate, groupby
from operator import itemgetter

from embedding_assets.core.decoding import Encoded
from embedding_assets.core.digests import digest_of, digest_text
from embedding_assets.core.errors import SampleError
from embedding_assets.sources import listing
from embedding_assets.sources.base import Found, Part, ScanContext, file_too_large, printable
from embedding_assets.sources.documents import formats
from embedding_assets.sources.file_set import FileSetSource
from embedding_assets.store.locations import Location
from embedding_assets.store.status import Status

MOST_DOCUMENT_BYTES = 50_000_000
"""The default of `limits.max_text_bytes` for documents, as a book is longer than any caption."""
_WORK_FOR_A_BYTE = 32

_File = tuple[str, Location, Status]


class DocumentSource(FileSetSource, Encoded):
    """Reads a folder of text, Markdown, HTML and PDF files.

    Each file is a sample with the field `text`.
    """

    images_are_files = False
    suffixes = formats.SUFFIXES

    @property
    def text_columns(self) -> Mapping[str, tuple[str, ...]]:
        return {"text": ("text",)}

    @property
    def media_fields(self) -> tuple[str, ...]:
        return ()

    def splits(self, scan: ScanContext, files: Iterable[str]) -> dict[str, str]:
        """Return no splits: a page called `test.md` is about testing, and is not a test set."""
        return {}

    def parts(self, scan: ScanContext) -> list[Part]:
        """Return a part for each PDF or web page, and for each small group of plain files.

        The store caches each part's text, so only a changed PDF or page is parsed again. Plain
        files are grouped because they are as quick to read as their cached copy.
        """
        files, parts = [(name, *found) for name, found in self.files(scan).items()], []
        groups = accumulate(map(_starts_a_group, [None, *files], files))
        for _, members in groupby(zip(groups, files, strict=True), itemgetter(0)):
            own = [file for _, file in members]
            stamp = digest_of([(printable(name), status.stamp) for name, _, status in own])
            work = _WORK_FOR_A_BYTE * sum(status.size for *_, status in own)
            parts.append(Part(own[0][0], partial(self._read, own), stamp, work))
        if (folder := scan.locate(self.path)).is_dir():
            names = (p + name for p, own in listing.walk(folder, scan.ignored) for name in own)
            if others := unread_kinds(name for name in names if not self.ignores(name)):
                scan.warn(
                    f"These documents cannot be read, and are passed over: {others}. Save them as "
                    "PDF, HTML or text, or name them under `source.ignore`."
                )
        return parts

    def _read(self, files: list[_File], scan: ScanContext) -> Iterator[Found]:
        for name, path, status in files:
            text, problem = "", ""
            try:
                if status.size > scan.limits.max_file_bytes:
                    problem = file_too_large("the document", scan.limits)
                else:
                    with path.open(status.stamp) as file:
                        text = formats.text_of(file, name, self.encoding, scan)
            except SampleError as error:
                problem = str(error)
            except OSError as error:
                if error.errno not in listing.PERMANENT_ERRNOS:
                    raise
                problem = f"text_unreadable: {error.strerror}"
            folder, _, own = name.rpartition("/")
            row = {"path": name, "folder": folder, "extension": own.rpartition(".")[2].lower()}
            yield Found(self.sample(name, {"text": [text]}, {}, row, scan.limits, problem), name)


def _starts_a_group(before: _File | None, file: _File) -> bool:
    """Return whether a file starts a new part.

    Among plain files, one name in 16 does. The name's hash decides, so that a new file leaves the
    other groups unchanged.
    """
    names = [file[0], *(before[:1] if before else ())]
    return digest_text(printable(file[0]))[0] == "0" or not all(map(formats.is_plain, names))


def unread_kinds(names: Iterable[str]) -> str:
    """Count the documents of kinds that cannot be read, as in `3 .docx, 1 .epub`."""
    kinds = Counter(posixpath.splitext(name)[1].lower() for name in names)
    return ", ".join(f"{n:,} {kind}" for kind, n in kinds.most_common() if kind in formats.UNREAD)
