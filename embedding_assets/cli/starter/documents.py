"""Recognises a folder of documents for `init`, and counts its files by type."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence

from embedding_assets.core.errors import PipelineError
from embedding_assets.images.decode import EXTENSIONS
from embedding_assets.sources import hdf5, listing, tabular, webdataset
from embedding_assets.sources.documents import formats, unread_kinds
from embedding_assets.sources.folder import split_name
from embedding_assets.store.locations import Location
from embedding_assets.video.formats import VIDEO_EXTENSIONS

_ABOUT_A_DATASET = re.compile(r"(?i)readme|licen[cs]e|changelog|notice|citation|copying")
_PICTURES_IN_A_DOCUMENT = 20
"""With more images than this for each document, the images are the dataset."""


def is_document(name: str) -> bool:
    """Whether a file is a document, judged by its name alone. A `.txt` file counts as a table."""
    return name.lower().endswith(formats.SUFFIXES) and not name.lower().endswith(".txt")


def is_a_folder_of_documents(names: Sequence[str]) -> bool:
    """Guess from a folder's file names whether its documents are the dataset.

    A text file beside an image is a caption, and a README beside other data only describes it.
    """
    parts = list(map(split_name, names))
    images = {
        stem for stem, extension in parts if extension in EXTENSIONS | VIDEO_EXTENSIONS - {"ts"}
    }
    suffixes = *tabular.SUFFIXES, *webdataset.SUFFIXES, *hdf5.SUFFIXES
    containers = sum(name.lower().endswith(suffixes) for name in names)
    found = [name for name in names if name.lower().endswith(formats.SUFFIXES)]
    if not images and not containers:
        return bool(found)
    own = [n for n in found if not _ABOUT_A_DATASET.match(posixpath.basename(n))]
    count = sum(map(is_document, own)) if images else len(own)
    captions = sum(extension == "txt" and stem in images for stem, extension in parts)
    return count > max(containers, captions, len(images) / _PICTURES_IN_A_DOCUMENT, 1)


def refuse_if_unread(*names: str) -> None:
    if kinds := unread_kinds(n for n in names if not n.lower().endswith((".xls", ".xlsx"))):
        raise PipelineError(
            f"These documents cannot be read: {kinds}. Save them as PDF, HTML or text."
        )


def inventory(source: Location, ignored: frozenset[Location]) -> list[str]:
    """Return lines that count the files of each kind that will be read, and that will not."""
    if not source.is_dir():
        return []
    names = (name for _, names in listing.walk(source, ignored) for name in names)
    kinds = Counter(posixpath.splitext(name)[1].lower() for name in names).most_common()
    counts = {kind: f"{count:,} {kind or 'with no extension'}" for kind, count in kinds}
    read = ", ".join(text for kind, text in counts.items() if kind in formats.SUFFIXES)
    others = ", ".join(text for kind, text in counts.items() if kind not in formats.SUFFIXES)
    return [
        f"documents: {read}",
        *[f"passed over, as they cannot be read: {others}"] * bool(others),
    ]
