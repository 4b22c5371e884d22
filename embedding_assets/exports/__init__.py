"""The kinds of export. Each kind lists the files that should exist, and how to write them."""

from embedding_assets.exports.base import Export
from embedding_assets.exports.caption_files import CaptionFiles
from embedding_assets.exports.destination import Destination
from embedding_assets.exports.embeddings_h5 import EmbeddingsH5
from embedding_assets.exports.huggingface import HuggingFaceExport
from embedding_assets.exports.kohya_cache import KohyaCache
from embedding_assets.exports.lance import LanceExport
from embedding_assets.exports.lance_table import LanceTable
from embedding_assets.exports.musubi_cache import MusubiCache
from embedding_assets.exports.parquet import ParquetExport
from embedding_assets.exports.per_sample import PerSampleExport
from embedding_assets.exports.sample_arrays import SampleArrays
from embedding_assets.exports.sample_h5 import SampleH5
from embedding_assets.exports.sample_list import CsvExport
from embedding_assets.exports.webdataset import WebDatasetExport

EXPORT_KINDS: dict[str, type[Export]] = {
    "webdataset": WebDatasetExport,
    "parquet": ParquetExport,
    "huggingface": HuggingFaceExport,
    "lance": LanceExport,
    "embeddings_h5": EmbeddingsH5,
    "sample_h5": SampleH5,
    "sample_arrays": SampleArrays,
    "kohya_cache": KohyaCache,
    "musubi_cache": MusubiCache,
    "caption_files": CaptionFiles,
    "csv": CsvExport,
}


def destination_type(export: Export) -> type[Destination]:
    return LanceTable if isinstance(export, LanceExport) else Destination


def other_kinds_at(export: Export) -> list[Export]:
    """Return a stand-in export of each other kind at the same path, to remove its old files."""
    if export.folder is None:
        return []
    others, path = EXPORT_KINDS | {"plugin": ParquetExport}, str(export.identity[1])
    never_replaced = "kohya_cache", "musubi_cache", "caption_files", "lance"
    names = (name for name in others if name not in (export.kind, *never_replaced))
    return [_stand_in(others[name], name, path) for name in names]


def _stand_in(kind: type[Export], name: str, folder: str) -> Export:
    path = f"{folder}/{{key}}" if issubclass(kind, PerSampleExport) else folder
    return kind.model_construct(kind=name).model_copy(update={"path": path})
