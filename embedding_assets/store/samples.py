"""Converts samples to and from the Parquet table that listings and manifests both use."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.sample import ChunkedSample, ImageRef, Sample
from embedding_assets.store import tables
from embedding_assets.store.locations import Location
from embedding_assets.store.tables import F, Header, NoFacts

_IMAGE = pa.struct(tables.schema_of(ImageRef))
_SPANS = pa.list_(pa.list_(pa.int64()))


class ListingFacts(msgspec.Struct):
    """The summary in the header of a shard's listing."""

    samples: int
    good: int = 0
    """The number of samples in which the scan found no fault."""
    bytes: int = 0
    """The total size of the samples' images."""
    blank: int = 0
    """The number of missing texts, counting one for each sample and field."""


class ManifestFacts(msgspec.Struct):
    """The summary in the header of a shard's manifest."""

    samples: int
    unreadable: list[str] = []
    """The images that could not be opened, which a new permission may change."""
    chunks: dict[str, str] = {}
    """For each field of chunks or clips, the digest of the rules by which it was cut."""


class SourceFacts(msgspec.Struct):
    """Facts about the source as a whole, on which all files of an export must agree."""

    features: dict[str, Any] = {}
    """The types of source columns, as the datasets library writes them."""
    extensions: dict[str, str] = {}
    """For each image field, the extension of its members in a tar."""
    lists: list[str] = []
    """The image fields in which some sample has several images."""


class ScanFacts(msgspec.Struct):
    """The summary of a whole scan, in the header of `order.parquet`."""

    samples: int = 0
    warnings: list[str] = []
    parts: list[str] = []
    """The names of the cached listings of source files that are in use."""
    shard_size: int = 1000
    """The default shard size that the store began with, and keeps. Early stores do not record
    it."""
    source: SourceFacts = msgspec.field(default_factory=SourceFacts)
    erased: list[str] = []
    """In the cached listing of a file, the marks of the samples whose content it lacks."""


def samples_table(samples: Sequence[Sample]) -> pa.Table:
    columns = {
        "key": pa.array([sample.key for sample in samples], pa.string()),
        "row": pa.array([sample.row_json for sample in samples], pa.large_string()),
        "status": pa.array([sample.status for sample in samples], pa.string()),
        "reason": pa.array([sample.reason for sample in samples], pa.string()),
    }
    for field in samples[0].texts if samples else ():
        texts = [sample.texts[field] for sample in samples]
        columns[f"text:{field}"] = pa.array(texts, pa.list_(pa.string()))
    spans = [sample.spans if isinstance(sample, ChunkedSample) else {} for sample in samples]
    for field in next(filter(None, spans), ()):
        columns[f"spans:{field}"] = pa.array([own.get(field, []) for own in spans], _SPANS)
    for name in dict.fromkeys(name for sample in samples for name in sample.images):
        refs = (sample.images.get(name) for sample in samples)
        columns[f"image:{name}"] = pa.array(
            [r and msgspec.structs.astuple(r) for r in refs], _IMAGE
        )
    return pa.table(columns)


def samples_of(table: pa.Table) -> list[Sample]:
    basics = (table[name].to_pylist() for name in ("key", "row", "status", "reason"))
    has_chunks = any(name.startswith("spans:") for name in table.column_names)
    new = ChunkedSample if has_chunks else Sample
    samples = [new(key, {}, {}, *rest) for key, *rest in zip(*basics, strict=True)]
    for name in table.column_names:
        kind, _, field = name.partition(":")
        if kind == "text":
            for sample, texts in zip(samples, table[name].to_pylist(), strict=True):
                sample.texts[field] = texts
        elif kind == "spans":
            for sample, spans in zip(samples, table[name].to_pylist(), strict=True):
                ChunkedSample.of(sample).spans[field] = [(start, end) for start, end in spans]
        elif kind == "image":
            parts = (part.to_pylist() for part in table[name].flatten())
            for sample, *values in zip(samples, *parts, strict=True):
                if values[0] is not None:
                    sample.images[field] = ImageRef(*values)
    return samples


def read_samples(path: Location, facts: type[F]) -> tuple[list[Sample], Header[F]]:
    table, header = tables.read_table(path, facts)
    return samples_of(table), header


def samples_if_any(
    path: Location,
    read_table: Callable[[Location, type[NoFacts]], tuple[pa.Table, object]] = tables.read_table,
) -> list[Sample]:
    """Return the samples of an earlier run, or none if their file is missing or damaged."""
    try:
        return samples_of(read_table(path, NoFacts)[0])
    except DamagedFileError:
        return []
