"""What a run would compute and write, found without loading a model or changing the store."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.core.references import ColumnName
from embedding_assets.core.sample import ImageRef, Sample
from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph
from embedding_assets.scan.scan import look_at_source
from embedding_assets.stages.base import WHOLE, BuildStats
from embedding_assets.stages.embed import EmbedStage
from embedding_assets.stages.export import ExportStage
from embedding_assets.store import tables
from embedding_assets.store.column_update import ColumnUpdate
from embedding_assets.store.columns import Column, ColumnReader
from embedding_assets.store.fields import Field
from embedding_assets.store.ledger import LedgerFacts
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import ShardReader
from embedding_assets.store.samples import samples_if_any

_MOST_PARTITIONS = 10_000


@dataclass
class ColumnPlan:
    computed: int = 0
    reused: int = 0
    bytes: int = 0
    causes: Counter[str] = field(default_factory=Counter)

    @property
    def why(self) -> str:
        return ", ".join(f"{count} {cause}" for cause, count in self.causes.items()) or "up to date"


class _PlannedShard(ShardReader):
    """A shard as a scan that is not stored lists it. What has not been built reads as empty."""

    def __init__(self, graph: Graph, name: str, samples: list[Sample], exact: bool) -> None:
        super().__init__(graph.dataset, name)
        self.layout = graph.preprocess.layout(may_import=False)
        self.samples, self._exact = self._filled(samples), exact
        self.corrected: dict[str, str] = {}
        """The images that preprocessing will try again, and why."""

    def inputs_of(self, field: Field) -> Callable[[str, int], Any] | None:
        return super().inputs_of(field) if self._exact else None

    def undecodable(self, field: str) -> set[str]:
        return super().undecodable(field) - self.corrected.keys()

    def headers(self, field: str) -> ColumnReader:
        home = self._store.headers(field)
        column = self.layout[self.fields[field]].main if self.layout else Column.current(home)
        return self.reader(column or Column(home, "none"), missing_ok=True)


class Plan:
    """Bytes are estimates. Row counts are exact, but for the images that will prove undecodable or
    too small, and the samples that filters will keep from an `only: kept` encoder."""

    def __init__(self, graph: Graph, *, exact: bool = True) -> None:
        """Unless `exact`, it reads no image, and takes each with a new stamp for changed."""
        self._graph, self._exact = graph, exact
        self.freshness = Freshness(graph.store)
        self.samples = 0
        self.shards: list[str] = []
        self.stale: list[str] = []
        self.warnings: list[str] = []
        self.columns = {name: ColumnPlan() for name in graph.spec.columns}
        self.pixel_bytes = 0
        self.export_bytes: Counter[str] = Counter()
        self.export_growth: Counter[str] = Counter()
        self._elements: dict[tuple[str, int], int] = {}

    @property
    def store_bytes(self) -> int:
        return self.pixel_bytes + sum(column.bytes for column in self.columns.values())

    @property
    def certain_bytes(self) -> int:
        """`store_bytes`, but for the encoders that a filter may spare most of their work."""
        return self.store_bytes - sum(self.columns[n].bytes for n in self._graph.spec.late_columns)

    def add(self, name: str, samples: Callable[[], list[Sample]]) -> None:
        graph, state = self._graph, self.freshness
        self.shards.append(name)
        if all(state.version(s, name) for s in graph.stages if not s.spans_shards):
            for stage in graph.encoders.values():
                for column in stage.columns:
                    self.columns[column].reused += stage.column(column).facts(name).samples
            return
        self.stale.append(name)
        listed = samples()
        hashed = graph.manifest.hashed if self._exact else _as_if_changed
        graph.manifest.add_digests(name, listed, BuildStats(), hashed)
        with _PlannedShard(graph, name, listed, self._exact) as shard:
            for entry in (entry for entry in shard.layout.items() if entry[0].modality == "image"):
                headers, pixels = graph.preprocess.updates(shard, *entry)
                shard.corrected |= headers.corrected
                for update, make in pixels.items():
                    self.pixel_bytes += len(update.missing) * (make.nbytes or 0)
            for stage in graph.encoders.values():
                # Until the filters have run, all that they may keep is counted.
                known = stage.is_late and state.shard_version(graph.last_filter, name)
                decisions = shard.filtered if known else stage.admitted(shard)
                for column in stage.columns:
                    self._add_column(stage, column, shard, stage.update(shard, column, decisions))
        for export in graph.exports:
            if export.spans_shards or not state.version(export, name):
                self._add_export(export, name, listed)

    def _bytes_of(self, column: ColumnName, sample: Sample, number: int = 0) -> int:
        name, options = column.encoder, self._graph.spec.columns[column]
        characters = len((sample.texts.get(column.field) or [""])[number]) // 16 * 16 + 8
        if (name, characters) not in self._elements:
            checkpoint = self._graph.models.checkpoint(name)
            self._elements[name, characters] = options.elements(checkpoint, characters)
        return self._elements[name, characters] * np.dtype(options.dtype).itemsize

    def _add_column(
        self, stage: EmbedStage, name: ColumnName, shard: _PlannedShard, update: ColumnUpdate
    ) -> None:
        plan, column, (computed, reused) = self.columns[name], stage.column(name), update.rows()
        plan.computed += computed
        plan.reused += reused
        replaces_another = Column.current(column.home) not in (None, column)
        causes = {}
        for key, number, digest, _ in update.missing.values():
            plan.bytes += self._bytes_of(name, shard.samples[key], number)
            before = update.previous.items.get(key, [])
            item = before[number] if number < len(before) else None
            if item is not None and item.digest == digest and not update.previous.header.inputs:
                causes[key] = "left by an interrupted run"
            elif why := update.corrected.get(digest) or shard.corrected.get(digest):
                causes[key] = why
            elif item is None and replaces_another:
                causes[key] = "under a changed model or option"
            elif not before:
                causes[key] = "new"
            elif item is None or (item.digest and item.digest != digest):
                causes[key] = "changed"
            else:
                causes[key] = "newly usable" if item.state == "skipped" else "lost from the store"
        plan.causes.update(causes.values())

    def _add_export(self, stage: ExportStage, shard: str, samples: list[Sample]) -> None:
        columns, size = [reference.target.column for reference in stage.export.references()], 0
        for sample in samples:
            if sample.status == "kept" and not any(r.problem for r in sample.images.values()):
                size += sum(self._bytes_of(column, sample) for column in columns)
                if stage.export.holds_images:
                    size += sum(image.size for image in sample.images.values())
        self.export_bytes[stage.name] += size
        before = tables.read_header(stage.destination.ledger(shard), LedgerFacts)
        self.export_growth[stage.name] += max(0, size - (before.facts.bytes if before else 0))


def _as_if_changed(ref: ImageRef) -> ImageRef:
    return msgspec.structs.replace(ref, digest=f"{ref.path}:{ref.stamp}")


def make_plan(graph: Graph) -> Plan:
    """Scans the source and hashes the files whose stamps changed, but stores nothing."""
    plan = Plan(graph)
    with look_at_source(graph.pipeline, graph.store) as scan:
        graph.preprocess.dataset_size = len(scan)
        plan.samples, plan.warnings = len(scan), [*scan.warnings, *scan.troubles()]
        if len(scan.shards) > _MOST_PARTITIONS:
            plan.warnings.append(
                f"{len(scan.shards):,} shards make Dagster slow, as it records each one for each "
                f"asset. Raise `shard_size` to stay under {_MOST_PARTITIONS:,}; shards that are "
                "stored already keep their size."
            )
        for shard in scan.shards:
            if scan.version(shard) != graph.manifest.inputs(shard, ()):
                plan.freshness.mark(graph.manifest, shard, None)
        if len(scan.shards) != len(graph.store.shards()):
            plan.freshness.mark(graph.last_filter, WHOLE, None)
        for shard in scan.shards:
            plan.add(shard, partial(scan.samples, shard))
        if tables.version_of(graph.store.order) != scan.order_version():
            for stage in graph.exports:
                plan.freshness.mark(stage, WHOLE, None)
    return plan


def refuse_if_no_room(graph: Graph, shards: Iterable[str]) -> None:
    """Stop a run that would fill a disk. Files are hashed only if a rough count does not fit."""
    stale, store, shortage = list(shards), graph.store, ""
    for exact in (False, True):
        plan = Plan(graph, exact=exact)
        for shard in stale:
            plan.add(shard, partial(samples_if_any, store.listing(shard)))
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
