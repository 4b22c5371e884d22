"""The kinds of export: each says which files there should be, and how to write one."""

from embedding_assets.exports.base import Export
from embedding_assets.exports.caption_files import CaptionFiles
from embedding_assets.exports.embeddings_h5 import EmbeddingsH5
from embedding_assets.exports.huggingface import HuggingFaceExport
from embedding_assets.exports.kohya_cache import KohyaCache
from embedding_assets.exports.parquet import ParquetExport
from embedding_assets.exports.per_sample import PerSampleExport
from embedding_assets.exports.sample_arrays import SampleArrays
from embedding_assets.exports.sample_h5 import SampleH5
from embedding_assets.exports.webdataset import WebDatasetExport

EXPORT_KINDS: dict[str, type[Export]] = {
    "webdataset": WebDatasetExport,
    "parquet": ParquetExport,
    "huggingface": HuggingFaceExport,
    "embeddings_h5": EmbeddingsH5,
    "sample_h5": SampleH5,
    "sample_arrays": SampleArrays,
    "kohya_cache": KohyaCache,
    "caption_files": CaptionFiles,
}


def other_kinds_at(export: Export) -> list[Export]:
    """An export of each other kind with the same path, complete enough to remove its files."""
    if export.folder is None:
        return []
    others, path = EXPORT_KINDS | {"plugin": ParquetExport}, str(export.identity[1])
    del others[export.kind], others["kohya_cache"], others["caption_files"]
    return [_stand_in(kind, name, path) for name, kind in others.items()]


def _stand_in(kind: type[Export], name: str, folder: str) -> Export:
    path = f"{folder}/{{key}}" if issubclass(kind, PerSampleExport) else folder
    return kind.model_construct(kind=name).model_copy(update={"path": path})
