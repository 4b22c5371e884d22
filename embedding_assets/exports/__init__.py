"""The kinds of export: each says which files there should be, and how to write one."""

from embedding_assets.exports.base import Export
from embedding_assets.exports.embeddings_h5 import EmbeddingsH5
from embedding_assets.exports.kohya_cache import KohyaCache
from embedding_assets.exports.parquet import ParquetExport
from embedding_assets.exports.sample_h5 import SampleH5
from embedding_assets.exports.webdataset import WebDatasetExport

EXPORT_KINDS: dict[str, type[Export]] = {
    "webdataset": WebDatasetExport,
    "parquet": ParquetExport,
    "embeddings_h5": EmbeddingsH5,
    "sample_h5": SampleH5,
    "kohya_cache": KohyaCache,
}
