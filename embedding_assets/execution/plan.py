"""What a run would compute and write, found without loading a model or changing the store."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.core.options import ArrayRef
from embedding_assets.core.sample import ImageRef, Sample
from embedding_assets.execution.graph import Freshness, Graph
from embedding_assets.scan.scan import look_at_source
from embedding_assets.stages.base import WHOLE, BuildStats, header_of
from embedding_assets.stages.embed import EmbedStage
from embedding_assets.stages.export import ExportStage
from embedding_assets.store import tables
from embedding_assets.store.columns import Column, ColumnUpdate
from embedding_assets.store.locations import Location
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


class Plan:
    """Bytes are estimates. Row counts are exact, but for the images that will prove undecodable or
    too small, and the samples that filters will keep from an `only: kept` encoder."""

    def __init__(self, graph: Graph, hashed: Callable[[ImageRef], ImageRef]) -> None:
        self._graph, self._hashed = graph, hashed
        self.freshness = Freshness(graph)
        self.samples = 0
        self.shards: list[str] = []
        self.stale: list[str] = []
        self.warnings: list[str] = []
        self.columns = {name: ColumnPlan() for name in graph.workspace.spec.columns}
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
        late = (name for name, e in self._graph.workspace.spec.columns.items() if e.only == "kept")
        return self.store_bytes - sum(self.columns[name].bytes for name in late)

    def add(self, shard: str, samples: Callable[[], list[Sample]]) -> None:
        graph, state = self._graph, self.freshness
        self.shards.append(shard)
        if all(state.version(s, shard) for s in graph.stages if not s.spans_shards):
            for stage in graph.encoders.values():
                for name in stage.fields:
                    stored = header_of(stage.column(name).receipt(shard)).facts
                    self.columns[f"{stage.encoder}/{name}"].reused += stored["samples"]
            return
        self.stale.append(shard)
        listed = samples()
        graph.manifest.add_digests(shard, listed, BuildStats(), self._hashed)
        layout = graph.preprocess.layout(may_import=False)
        for name, columns in (layout or {}).items():
            if columns.pixels:
                for update, make in graph.preprocess.updates(shard, listed, name, columns)[1]:
                    self.pixel_bytes += len(update.missing) * (make.nbytes or 0)
        for stage in graph.encoders.values():
            # Until the filters have run, all that they may keep is counted.
            known = stage.options.only == "kept" and state.shard_version(graph.decided, shard)
            decisions = (
                stage.judged(shard) if known else stage.admitted(shard, listed, planning=True)
            )
            for name in stage.fields:
                self._add_column(stage, name, listed, stage.update(shard, listed, name, decisions))
        for export in graph.exports:
            if export.spans_shards or not state.version(export, shard):
                self._add_export(export, shard, listed)

    def _bytes_of(self, stage: EmbedStage, sample: Sample, name: str, number: int = 0) -> int:
        characters = len((sample.texts.get(name) or [""])[number]) // 16 * 16 + 8
        if (stage.encoder, characters) not in self._elements:
            checkpoint = self._graph.workspace.checkpoint(stage.encoder)
            self._elements[stage.encoder, characters] = stage.options.elements(
                checkpoint, characters
            )
        return self._elements[stage.encoder, characters] * np.dtype(stage.options.dtype).itemsize

    def _add_column(
        self, stage: EmbedStage, name: str, samples: list[Sample], update: ColumnUpdate
    ) -> None:
        plan, by_key = self.columns[f"{stage.encoder}/{name}"], {s.key: s for s in samples}
        computed, reused = update.rows()
        plan.computed += computed
        plan.reused += reused
        column = stage.column(name)
        current = Column.current(column.home)
        before = {(item.key, item.number): item for item in update.previous}
        causes = {}
        for key, number, digest, _ in update.missing.values():
            plan.bytes += self._bytes_of(stage, by_key[key], name, number)
            item = before.get((key, number))
            if item is None and current not in (None, column):
                causes[key] = "under a changed model or option"
            elif item is None and (key, 0) not in before:
                causes[key] = "new"
            elif item is None or (item.digest and item.digest != digest):
                causes[key] = "changed"
            else:
                causes[key] = "newly usable" if item.state == "skipped" else "lost from the store"
        plan.causes.update(causes.values())

    def _add_export(self, stage: ExportStage, shard: str, samples: list[Sample]) -> None:
        refs = [ArrayRef.parse(reference.target) for reference in stage.export.references()]
        size = 0
        for sample in samples:
            if sample.status == "kept" and not any(r.problem for r in sample.images.values()):
                for ref in refs:
                    encoder = self._graph.encoders[ref.column.partition("/")[0]]
                    size += self._bytes_of(encoder, sample, ref.field)
                if stage.export.holds_images:
                    size += sum(image.size for image in sample.images.values())
        self.export_bytes[stage.name] += size
        before = tables.read_header(stage.destination.ledger(shard))
        self.export_growth[stage.name] += max(0, size - (before.facts["bytes"] if before else 0))


def make_plan(graph: Graph) -> Plan:
    """Scans the source and hashes the files whose stamps changed, but stores nothing."""
    plan = Plan(graph, graph.manifest.hashed)
    with look_at_source(graph.workspace) as scan:
        plan.samples, plan.warnings = len(scan), [*scan.warnings, *scan.troubles()]
        if len(scan.shards) > _MOST_PARTITIONS:
            plan.warnings.append(
                f"{len(scan.shards):,} shards make Dagster slow, as it records each one for each "
                f"asset. Raise `shard_size` to stay under {_MOST_PARTITIONS:,}; shards that are "
                "stored already keep their size."
            )
        for shard in scan.shards:
            if scan.version(shard) != graph.manifest.inputs(shard, ()):
                plan.freshness.mark_stale(graph.manifest, shard)
        if len(scan.shards) != len(graph.store.shards()):
            plan.freshness.mark_stale(graph.decided, WHOLE)
        for shard in scan.shards:
            plan.add(shard, partial(scan.samples, shard))
        order = tables.read_header(graph.store.order)
        if order is None or order.version != scan.order_version():
            for stage in graph.exports:
                plan.freshness.mark_stale(stage, WHOLE)
    return plan


def refuse_if_no_room(graph: Graph, shards: Iterable[str]) -> None:
    """Stop a run that would fill a disk. Files are hashed only if a rough count does not fit."""
    stale, store = list(shards), graph.store

    def as_if_changed(ref: ImageRef) -> ImageRef:
        return msgspec.structs.replace(ref, digest=f"{ref.path}:{ref.stamp}")

    shortage = ""
    for hashed in (as_if_changed, graph.manifest.hashed):
        plan = Plan(graph, hashed)
        for shard in stale:
            plan.add(shard, partial(samples_if_any, store.listing(shard)))
        needs = [(store.root, plan.certain_bytes)]
        if not graph.workspace.spec.filters:  # How much a filter will keep cannot be known.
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
