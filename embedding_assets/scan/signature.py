"""Detects from file stamps alone that the source has not changed since the last scan."""

import uuid
from contextlib import suppress
from typing import Self

import msgspec

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.sources.folder import FolderSource
from embedding_assets.sources.image_files import ImageFiles
from embedding_assets.store import tables
from embedding_assets.store.caption_files import WrittenCaptions
from embedding_assets.store.order import page_files
from embedding_assets.store.store import Store


class LastScan(msgspec.Struct):
    """The record of the last scan, in `scan/last.json`, by which the next scan may be skipped."""

    signature: str | None = msgspec.field(default=None, name="glance")
    stored: str = ""
    """The digest of the listings that the scan left."""
    id: str = ""
    pipeline: str = ""
    """The digest of the pipeline file."""
    file: str = ""
    """The pipeline file's `Pipeline.place`. Empty before the first scan, or if it recorded none."""
    erased: list[str] = []
    """The marks of the samples whose content the listings lack."""

    @classmethod
    def of(cls, store: Store) -> Self:
        return msgspec.convert(tables.read_json(store.last_scan) or {}, cls)


def source_signature(pipeline: Pipeline) -> str | None:
    """Return a digest of the pipeline file and of the stamps of the files that list the samples.

    Return None if the source has no such signature.
    """
    source, where = pipeline.spec.source, (pipeline.locate, pipeline.own_folders())
    if isinstance(source, FolderSource):
        stamps = source.signature(*where, WrittenCaptions(pipeline.store()))
    else:
        stamps = source.signature(*where)
    return stamps and digest_of(source.code_version, pipeline.digest, stamps)


def stored_digest(store: Store) -> str:
    paths = [store.order, *map(store.listing, store.shards())]
    with suppress(DamagedFileError):
        paths += page_files(store)
    return digest_of([tables.version_of(path) for path in paths])


def remember(pipeline: Pipeline, store: Store, signature: str | None, erased: list[str]) -> None:
    """Record a finished scan. Take `signature` before the scan, so an edit during it counts."""
    last = LastScan(
        signature, stored_digest(store), uuid.uuid4().hex, pipeline.digest, pipeline.place, erased
    )
    store.write_json(store.last_scan, last)


def is_unchanged(pipeline: Pipeline, store: Store, signature: str | None) -> bool:
    """Return whether a new scan would store what the last one did."""
    last = LastScan.of(store)
    if signature is None or last.signature != signature or last.stored != stored_digest(store):
        return False
    try:
        return store.erased.covers(last.erased) and _images_are_as_listed(pipeline, store)
    except DamagedFileError:
        return False


def _images_are_as_listed(pipeline: Pipeline, store: Store) -> bool:
    source = pipeline.spec.source
    if not source.media_fields or not source.images_are_files:
        return True
    images = ImageFiles(source.root(pipeline.locate), pipeline.spec.limits)
    listings = (tables.open_table(store.listing(s), tables.NoFacts)[0] for s in store.shards())
    return all(
        images.are_as_listed(table.read([n for n in table.column_names if n.startswith("image:")]))
        for table in listings
    )
