"""Stops a run that would fill a disk, before it computes anything."""

import shutil
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from embedding_assets.core.dtypes import item_bytes
from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.plan import Plan
from embedding_assets.scan.stored_scan import StoredScan
from embedding_assets.store import tables
from embedding_assets.store.locations import Location
from embedding_assets.store.samples import ListingFacts

_CANDIDATES = 8
"""A generous guess at the number of candidate texts in a field."""


def _generous_needs(graph: Graph, shards: list[str]) -> list[tuple[Location, int]]:
    """Return a high estimate of the bytes to write in each folder, from listing headers alone.

    It assumes that every sample is new and every text is long.
    """
    headers = (tables.read_header(graph.store.listing(shard), ListingFacts) for shard in shards)
    facts = [header.facts for header in headers if header]
    layout = graph.preprocess.layout(may_import=False).values()
    each = sum(made.nbytes or 0 for columns in layout for made in columns.pixels.values())
    for name, options in graph.spec.columns.items():
        elements = options.elements(graph.models.checkpoint(name.encoder), 1 << 20)
        items = _CANDIDATES if options.modality == "text" else 1
        each += items * elements * item_bytes(options.dtype)
    arrays, images = each * sum(f.samples for f in facts), sum(f.bytes for f in facts)
    exports = [(stage.destination.folder, arrays + images) for stage in graph.exports]
    return [(graph.store.root, arrays), *exports]


def refuse_if_no_room(graph: Graph, shards: Iterable[str]) -> None:
    """Raise an error if building the shards would fill a local disk.

    There are three estimates, each closer and slower than the last. The next one is made only if
    the last did not fit.
    """
    stale, store, shortage = list(shards), graph.store, ""
    if not stale or not _shortage(_generous_needs(graph, stale)):
        return
    for exact in (False, True):
        plan, scan = Plan(graph, exact=exact, guesses=False), StoredScan(store)
        for shard in stale:
            plan.add(shard, partial(scan.table, shard))
        needs = [(store.root, plan.certain_bytes)]
        if not graph.spec.filters:  # How much a filter will keep cannot be known.
            needs += [(s.destination.folder, plan.export_growth[s.name]) for s in graph.exports]
        if not (shortage := _shortage(needs)):
            return
    raise EmbeddingAssetsError(
        f"{shortage} Nothing was computed. Free some space, move `store:` or the exports, or "
        "store less (`dtype: float16`, `padding: trim`, `preprocess: {cache_pixels: false}`)."
    )


def _shortage(needs: list[tuple[Location, int]]) -> str:
    by_disk: Counter[int] = Counter()
    for folder, size in needs:
        if not folder.is_local:
            continue
        existing = next(path for path in (Path(folder), *Path(folder).parents) if path.exists())
        by_disk[existing.stat().st_dev] += size
        needed, free = by_disk[existing.stat().st_dev], shutil.disk_usage(existing).free
        if needed > free:
            return (
                f"This run would write about {needed / 1e6:,.0f} MB to the disk of {folder}, "
                f"which has {free / 1e6:,.0f} MB free."
            )
    return ""
