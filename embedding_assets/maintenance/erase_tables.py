"""Erases the texts and rows of excluded samples from the store's listings, manifests and decisions.

The tables keep their ids, so versions still find them and no shard goes stale.
"""

from typing import Any

import pyarrow as pa

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import reason_code
from embedding_assets.core.sample import Sample
from embedding_assets.execution.graph import Graph
from embedding_assets.scan.erased import erase_from_parts, remember_erased
from embedding_assets.scan.signature import LastScan, stored_digest
from embedding_assets.stages.base import Stage
from embedding_assets.store import tables
from embedding_assets.store.erasure import Erased, erased_mark, stub_of
from embedding_assets.store.locations import Location
from embedding_assets.store.samples import ScanFacts, read_samples, samples_if_any, samples_table
from embedding_assets.store.store import Store
from embedding_assets.store.tables import Header
from embedding_assets.versions.snapshot import Snapshot


def erase_tables(graph: Graph, snapshots: list[Snapshot], erased: Erased) -> None:
    store, listed = graph.store, list[tuple[Sample, str]]()
    marks = {s: erased.among(samples_if_any(store.manifest(s))) for s in store.shards()}
    for shard in filter(marks.get, marks):
        samples = samples_if_any(store.listing(shard))
        listed += [(s, marks[shard][s.key]) for s in samples if s.key in marks[shard]]
    remember_erased(store, listed)
    parts = tables.facts_of(store.order, ScanFacts).parts
    whole = [(s, mark) for s, mark in listed if not erased_mark(s)]
    erase_from_parts(store, parts, whole, are_rows=not graph.spec.source.parts_are_shards)
    last = LastScan.of(store)
    was_current = last.stored == stored_digest(store)
    labels = {entry.label for entry in graph.spec.exclusions}
    for shard, present in marks.items():
        for state in (store, *(s for s in snapshots if s.ids(shard))):
            find = state.find if isinstance(state, Snapshot) else lambda path: path
            found = erased.among(samples_if_any(manifest := find(store.manifest(shard))))
            decisions = filter(state.has, (store.selection(shard), store.dataset_selection(shard)))
            for path in map(find, decisions) if found else ():
                _erase_reasons(store, path, found, labels)
            _erase_samples(store, manifest, found, new_version=False)
        if _erase_samples(store, store.listing(shard), present, new_version=True):
            _follow_the_listing(graph, shard)
    last.erased = sorted({*last.erased, *(mark for _, mark in listed)})
    last.stored = stored_digest(store) if was_current else ""
    store.write_json(store.last_scan, last)


def _erase_samples(
    store: Store, path: Location, marks: dict[str, str], *, new_version: bool
) -> bool:
    """Replace the samples by their stubs, and return whether any was not a stub yet."""
    if not marks:
        return False
    samples, header = read_samples(path, dict)
    stubs = [
        stub_of(s, marks[s.key]) if s.key in marks and not erased_mark(s) else s for s in samples
    ]
    if stubs == samples:
        return False
    version = digest_of(header.version, marks)
    ids = (version, version) if new_version else (header.inputs, header.version)
    store.write_table(path, samples_table(stubs), Header(*ids, header.facts))
    return True


def _follow_the_listing(graph: Graph, shard: str) -> None:
    """Record that the downloads and the manifest were made from the listing as it is now.

    The listing has a new version, so that both are built again once an exclusion is lifted.
    """
    store, upstream = graph.store, list[str]()
    stages: list[tuple[Stage, Location]] = [(graph.manifest, store.manifest(shard))]
    stages[:0] = [(graph.downloads, store.downloads(shard))] if graph.downloads else []
    for stage, path in stages:
        inputs, (table, header) = stage.inputs(shard, upstream) or "", tables.read_table(path, dict)
        store.write_table(path, table, Header(inputs, header.version, header.facts))
        upstream = [stage.version(shard, inputs) or ""]


def _erase_reasons(store: Store, path: Location, marks: dict[str, str], labels: set[str]) -> None:
    """Cut the erased samples' reasons down to their codes, as a reason may quote a source cell."""

    def bare(key: str, reason: str) -> str:
        code = reason_code(reason)
        return f"{code}: erased" if key in marks and code not in (reason, *labels) else reason

    table, header = tables.read_table(path, dict)
    before = table["reason"].to_pylist()
    if (reasons := list(map(bare, table["key"].to_pylist(), before))) != before:
        facts: Any = header.facts | {
            "erased": sorted({*header.facts.get("erased", ()), *marks.values()})
        }
        for example in facts["reasons"].values():
            example["reason"] = bare(example["key"], example["reason"])
        table = table.set_column(2, "reason", pa.array(reasons, pa.string()))
        store.write_table(path, table, Header(header.inputs, header.version, facts))
