"""Seeing that the source is as the last scan found it, from file stamps alone."""

import uuid
from typing import Any

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.pipeline.pipeline import Workspace
from embedding_assets.sources.base import ImageFiles
from embedding_assets.store import tables
from embedding_assets.store.store import Store
from embedding_assets.store.tables import Header

_CODE_VERSION = 1
"""Raised by hand when a change to the code changes what a scan finds."""


def source_signature(workspace: Workspace) -> str | None:
    """Stands for the pipeline file and the files that list the samples. None if it cannot."""
    pipeline = workspace.pipeline
    stamps = pipeline.spec.source.signature(pipeline.locate, pipeline.own_folders())
    return stamps and digest_of(_CODE_VERSION, pipeline.digest, stamps)


def _stored(store: Store) -> str:
    paths = [store.order, *map(store.listing, store.shards())]
    return digest_of(
        [header.version if header else None for header in map(tables.read_header, paths)]
    )


def remember(workspace: Workspace, seen: str | None) -> None:
    """After a scan. `seen` is the signature from before it, so that an edit during it counts."""
    note = {"glance": seen, "stored": _stored(workspace.store), "id": uuid.uuid4().hex}
    workspace.store.write_json(
        workspace.store.last_scan, note | {"pipeline": workspace.pipeline.digest}
    )


def last_scan(store: Store) -> dict[str, Any]:
    return dict(tables.read_json(store.last_scan) or {})


def unchanged_scan(workspace: Workspace, seen: str | None) -> Header | None:
    """The last scan's summary, if a new scan would store the same."""
    store, last = workspace.store, last_scan(workspace.store)
    if seen is None or last.get("glance") != seen or last["stored"] != _stored(store):
        return None
    try:
        return tables.read_header(store.order) if _images_are_as_listed(workspace) else None
    except DamagedFileError:
        return None


def _images_are_as_listed(workspace: Workspace) -> bool:
    source, store = workspace.spec.source, workspace.store
    if not source.image_fields or not source.images_are_files:
        return True
    images = ImageFiles(source.root(workspace.pipeline.locate), workspace.spec.limits)
    for shard in store.shards():
        table, _ = tables.read_table(
            store.listing(shard), [f"image:{f}" for f in source.image_fields]
        )
        for column in table.columns:
            refs = column.combine_chunks()
            listed = (refs.field(name).to_pylist() for name in ("path", "stamp", "problem"))
            for path, stamp, problem in zip(*listed, strict=True):
                if stamp and images.stamp(path) != stamp:
                    return False
                if path and not stamp and images.ref(path).problem != problem:
                    return False
    return True
