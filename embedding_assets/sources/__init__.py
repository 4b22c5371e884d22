"""The kinds of source: each lists its samples and reads their images."""

from embedding_assets.sources.base import Source
from embedding_assets.sources.documents import DocumentSource
from embedding_assets.sources.folder import FolderSource
from embedding_assets.sources.hdf5 import Hdf5Source
from embedding_assets.sources.table import TableSource
from embedding_assets.sources.webdataset import WebDatasetSource

SOURCE_KINDS: dict[str, type[Source]] = {
    "table": TableSource,
    "folder": FolderSource,
    "webdataset": WebDatasetSource,
    "hdf5": Hdf5Source,
    "documents": DocumentSource,
}
