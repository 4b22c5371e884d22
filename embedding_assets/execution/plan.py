"""Works out what a run would compute and write, without loading a model or changing the store."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedding_assets.core.dtypes import item_bytes
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.references import ColumnName
from embedding_assets.core.sample import Array, Arrays, ImageRef, Sample
from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph
from embedding_assets.scan.stored_scan import present_scan
from embedding_assets.stages.base import WHOLE, BuildStats
from embedding_assets.stages.embed import EmbedStage
from embedding_assets.stages.export import ExportStage
from embedding_assets.stages.gates import check_columns
from embedding_assets.stages.generate import GenerateStage
from embedding_assets.stages.precomputed import PrecomputedStage
from embedding_assets.stages.shard import Shard
from embedding_assets.store import tables
from embedding_assets.store.column_update import ColumnUpdate
from embedding_assets.store.columns import Column, ColumnReader, ReceiptFacts
from embedding_assets.store.decisions import Decision
from embedding_assets.store.digest_map import DigestMap, prefixes, text_prefixes
from embedding_assets.store.fields import Field
from embedding_assets.store.ledger import LedgerFacts
from embedding_assets.store.reader import ShardReader
from embedding_assets.store.samples import samples_of
from embedding_assets.store.store import shard_name

_MOST_PARTITIONS = 10_000
_AWAITED = "if the generated texts are new"


@dataclass
class ColumnPlan:
    """Counts what a run would compute and reuse in one stored column, with the causes."""

    computed: int = 0
    reused: int = 0
    bytes: int = 0
    causes: Counter[str] = field(default_factory=Counter)

    @property
    def why(self) -> str:
        return ", ".join(f"{count} {cause}" for cause, count in self.causes.items()) or "up to date"


class _PlannedShard(ShardReader):
    """Reads a shard as listed by a scan that is not stored. What is not built reads as empty."""

    def __init__(self, graph: Graph, name: str, samples: list[Sample], exact: bool) -> None:
        super().__init__(graph.dataset, name)
        self.layout = graph.preprocess.layout(may_import=False)
        self.samples, self._exact = {sample.key: sample for sample in samples}, exact
        self.awaited: dict[str, set[str]] = {}
        """For each generated field, the keys whose text is still a placeholder."""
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


class _Texts(NamedTuple):
    """The items of one column in a listing."""

    lists: pa.Array
    """The candidate texts of each sample that has any."""
    distinct: pa.DictionaryArray
    keys: Array
    """The digest prefixes of the distinct texts."""
    exported: pa.Array

    @classmethod
    def of(cls, lists: pa.Array, *, skip_empty: bool) -> "_Texts":
        empty = pc.equal(pc.list_value_length(lists), 0)
        filled = pc.if_else(empty, pa.scalar([""], lists.type), lists)
        lists = filled.filter(pc.invert(empty)) if skip_empty else filled
        distinct = lists.flatten().dictionary_encode()
        return cls(lists, distinct, text_prefixes(distinct.dictionary), pc.list_element(filled, 0))


class Plan:
    """Adds up, shard by shard, the rows that a run would compute and the bytes it would write.

    Bytes are estimates. Row counts are exact, except for the images that will prove undecodable or
    too small, the samples that filters will keep from an `only: kept` encoder, and what follows
    from texts that are yet to be generated.
    """

    def __init__(self, graph: Graph, *, exact: bool = True, guesses: bool = True) -> None:
        """Start an empty plan.

        Without `exact`, no image is read, and each image with a new stamp counts as changed.
        Without `guesses`, no bytes are counted for arrays whose size is not known.
        """
        self._graph, self._exact, self._guesses = graph, exact, guesses
        self.source_columns: list[str] = []
        """The names of the source columns in the first shard's rows."""
        self.freshness = Freshness(graph.store)
        self.samples = 0
        self.shards: list[str] = []
        self.stale: list[str] = []
        self.warnings: list[str] = []
        self.columns = {name: ColumnPlan() for name in graph.spec.stored_columns}
        self.excluded_images: dict[str, int] = {}
        """For each `exclude` filter, how many of its images must be encoded."""
        self.to_download = 0
        self.pixel_bytes = 0
        self.export_bytes: Counter[str] = Counter()
        self.export_growth: Counter[str] = Counter()
        self._elements: dict[tuple[str, int], int] = {}
        self._planned: defaultdict[str, DigestMap] = defaultdict(DigestMap)
        """For each fingerprint, the items that the shards added so far will compute."""

    @property
    def store_bytes(self) -> int:
        return self.pixel_bytes + sum(column.bytes for column in self.columns.values())

    @property
    def certain_bytes(self) -> int:
        """`store_bytes` without the `only: kept` encoders, which a filter may spare most work."""
        return self.store_bytes - sum(self.columns[n].bytes for n in self._graph.spec.late_columns)

    def add(self, name: str, listing: Callable[[], pa.Table]) -> None:
        graph, state = self._graph, self.freshness
        self.shards.append(name)
        if all(state.version(s, name) for s in graph.stages if not s.spans_shards):
            for stage in graph.encoders.values():
                for column in stage.columns:
                    self.columns[column].reused += stage.column(column).facts(name).samples
            return
        self.stale.append(name)
        table = listing()
        if self._is_new_text(name) and self._add_new_texts(table):
            return
        listed = samples_of(table)
        if graph.downloads:
            self.to_download += len(graph.downloads.fill_for_a_plan(name, listed))
        whole = Shard(name, graph.dataset, graph.compute.threads)
        hashed = graph.manifest.hashed if self._exact else _as_if_changed
        graph.manifest.add_digests(whole, listed, BuildStats(), hashed)
        graph.manifest.add_spans(whole, listed, BuildStats(), decode=False)
        with _PlannedShard(graph, name, listed, self._exact) as shard:
            for entry in (entry for entry in shard.layout.items() if entry[0].is_media):
                headers, pixels = graph.preprocess.updates(shard, *entry)
                shard.corrected |= headers.corrected
                for update, make in pixels.items():
                    self.pixel_bytes += len(update.missing) * (make.nbytes or 0)
            undecided: dict[str, Decision] = {}
            for captioner in graph.captioners.values():
                undecided |= self._add_generated(captioner, shard)
            for stage in (graph.encoders[encoder] for encoder in graph.spec.encoders):
                if isinstance(stage, PrecomputedStage):
                    self._add_precomputed(stage, shard)
                    continue
                # Until the filters have run, all that they may keep is counted.
                known = stage.is_late and state.shard_version(graph.last_filter, name)
                decisions = shard.filtered if known else stage.admitted(shard)
                decisions = {**decisions, **undecided} if decisions and undecided else decisions
                for column in stage.columns:
                    self._add_column(stage, column, shard, stage.update(shard, column, decisions))
        for export in graph.exports:
            if export.spans_shards or not state.version(export, name):
                self._add_export(export, name, listed)

    def _add_precomputed(self, stage: PrecomputedStage, shard: _PlannedShard) -> None:
        plan, intake = self.columns[stage.columns[0]], stage.intake(shard)
        computed, reused, _ = intake.rows
        plan.computed += computed
        plan.reused += reused
        plan.bytes += sum(vector.nbytes for vector in intake.new)
        plan.causes += Counter({"to take in": computed})

    def _add_generated(self, stage: GenerateStage, shard: _PlannedShard) -> dict[str, Decision]:
        """Give each sample its generated text, or a placeholder if that is yet to be generated.

        Returns decisions that keep the samples with a placeholder, as no gate can judge one.
        """
        [name], field = stage.columns, stage.field
        update, texts = stage.update(shard, name, stage.admitted(shard)), dict[str, Arrays]()
        with closing(update.previous) as previous:
            for item in previous.all_items():
                if item.segment and item.digest not in update.missing:
                    with suppress(DamagedFileError):
                        texts[item.digest] = previous.read(item)
        unknown = set(update.missing)
        self._add_column(stage, name, shard, update, texts)
        length, awaited = self._bytes_at(name, 0), shard.awaited.setdefault(field.name, set())
        items = defaultdict[str, list[Arrays]](list)
        for key, _, digest, skip in update.requests:
            is_due = digest in unknown and digest not in texts and not update.has_failed(digest)
            if is_due and not skip:
                placeholder = f"{field.name} {digest}".ljust(length, ".").encode()
                items[key].append({"text": np.frombuffer(placeholder, np.uint8)})
                awaited.add(key)
            else:
                items[key].append({} if skip else texts.get(digest, {}))
        for key, own in items.items():
            field.fill(shard.samples[key], own)
        return {key: Decision(key, {}) for key in awaited}

    def _is_new_text(self, shard: str) -> bool:
        """Whether nothing of the shard is stored, and nothing but its texts decides the work."""
        graph, spec = self._graph, self._graph.spec
        columns = [
            stage.column(name) for stage in graph.encoders.values() for name in stage.columns
        ]
        return not (
            spec.source.media_fields
            or spec.gates
            or spec.chunks
            or spec.precomputed
            or any(export.split is not None for export in spec.exports.values())
            or graph.erased
            or any(field.column for field in spec.fields)
            or graph.store.manifest(shard).exists()
            or any(
                c.receipt(shard).exists() or Column.current(c.home) not in (None, c)
                for c in columns
            )
        )

    def _claim_unplanned(self, column: ColumnName, keys: Array) -> Array:
        """Return a mask of the keys that no earlier shard or column will compute, and claim
        them."""
        planned = self._planned[self._graph.models.fingerprint(column.encoder)]
        first = ~planned.holds(keys)
        planned.add(keys[first], "")
        if planned.is_full:
            planned.turn_page()
        return first

    def _add_new_texts(self, listing: pa.Table) -> bool:
        """Count a shard of new texts as `add` would, but with no Python object for each row.

        Returns False, and counts nothing, if one of the texts may be stored elsewhere.
        """
        graph, kept = self._graph, listing.filter(pc.equal(listing["status"], "kept"))
        columns = {
            name: _Texts.of(
                kept[f"text:{name.field}"].combine_chunks(), skip_empty=e.skips_empty_text
            )
            for name, e in (graph.spec.columns.items() if len(kept) else ())
        }
        if any(graph.encoders[n.encoder].reuse.may_hold(t.keys) for n, t in columns.items()):
            return False
        for name, (lists, distinct, keys, exported) in columns.items():
            firsts = np.unique(distinct.indices.to_numpy(), return_index=True)[1]
            firsts, plan = firsts[self._claim_unplanned(name, keys)], self.columns[name]
            computed = len(np.unique(pc.list_parent_indices(lists).to_numpy()[firsts]))
            plan.computed += computed
            plan.reused += len(lists) - computed
            plan.bytes += self._bytes_for(name, distinct.dictionary)
            plan.causes += Counter(new=computed)
            once = self._bytes_for(name, exported)
            for stage in graph.exports:
                size = once * sum(r.target.column == name for r in stage.export.references())
                self.export_bytes[stage.name] += size
                self.export_growth[stage.name] += size
        return True

    def _bytes_for(self, column: ColumnName, texts: pa.Array) -> int:
        lengths, counts = np.unique(pc.utf8_length(texts).to_numpy(), return_counts=True)
        return sum(
            self._bytes_at(column, int(n)) * int(c) for n, c in zip(lengths, counts, strict=True)
        )

    def _bytes_of(self, column: ColumnName, sample: Sample, number: int = 0) -> int:
        texts = sample.texts.get(column.field)
        return self._bytes_at(column, len(texts[number]) if texts else 0)

    def _bytes_at(self, column: ColumnName, length: int) -> int:
        name, options = column.encoder, self._graph.spec.stored_columns[column]
        characters = length // 16 * 16 + 8
        if (name, characters) not in self._elements:
            checkpoint = self._graph.models.checkpoint(name)
            counts = self._guesses or options.has_known_size(checkpoint)
            guess = options.elements(checkpoint, characters) * counts
            self._elements[name, characters] = self._stored_width(column) or guess
        return self._elements[name, characters] * item_bytes(options.dtype)

    def _stored_width(self, column: ColumnName) -> int:
        """Return the width of the column's pooled vectors, if the first shard has any."""
        stage = self._graph.encoders[column.encoder]
        header = tables.read_header(stage.column(column).receipt(shard_name(0)), ReceiptFacts)
        blocks = (segment.block for segment in (header.facts.segments.values() if header else ()))
        return next((b.shape[0] for b in blocks if b and b.name == "embedding"), 0)

    def _add_column(
        self,
        stage: EmbedStage,
        name: ColumnName,
        shard: _PlannedShard,
        update: ColumnUpdate,
        found: dict[str, Arrays] | None = None,
    ) -> None:
        """Count a shard's items in one stored column. `found` receives arrays stored elsewhere."""
        plan, column = self.columns[name], stage.column(name)
        for key, number, *_ in update.missing.values():  # A copy takes room too.
            plan.bytes += self._bytes_of(name, shard.samples[key], number)
        if self._exact:
            stage.reuse.supply(update, None, found)
            repeated = ~self._claim_unplanned(name, prefixes(update.missing))
            for digest in list(compress(update.missing, repeated)):
                del update.missing[digest]
        computed, reused, _ = update.rows()
        plan.computed += computed
        plan.reused += reused
        replaces_another = Column.current(column.home) not in (None, column)
        causes = {}
        for key, number, digest, _ in update.missing.values():
            before = update.previous.items.get(key, [])
            item = before[number] if number < len(before) else None
            if key in shard.awaited.get(name.field, ()) and before:
                causes[key] = _AWAITED
            elif item is not None and item.digest == digest and not update.previous.header.inputs:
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
        splits, split = self._graph.spec.splits, stage.export.split
        for sample in samples:
            if splits and split is not None and splits.of_sample(sample, {}) != split:
                continue
            if sample.status == "kept" and not any(r.problem for r in sample.images.values()):
                rows = len(sample.texts.get(getattr(stage.export, "per", None) or "", [""]))
                size += rows * sum(self._bytes_of(column, sample) for column in columns)
                if stage.export.holds_images:
                    size += sum(image.size for image in sample.images.values())
        self.export_bytes[stage.name] += size
        before = tables.read_header(stage.destination.ledger(shard), LedgerFacts)
        self.export_growth[stage.name] += max(0, size - (before.facts.bytes if before else 0))


def _as_if_changed(ref: ImageRef) -> ImageRef:
    return msgspec.structs.replace(ref, digest=f"{ref.path}:{ref.stamp}")


def make_plan(graph: Graph) -> Plan:
    """Return the plan for a run. Scan the source and hash files with new stamps, but store
    nothing."""
    plan = Plan(graph)
    with graph.cached_listings(), present_scan(graph.pipeline, graph.store) as scan:
        graph.preprocess.dataset_size = len(scan)
        check_columns(graph.spec.gates, lambda: map(scan.table, scan.shards))
        first = samples_of(scan.table(scan.shards[0])[:1000]) if scan.shards else []
        plan.source_columns = list(dict.fromkeys(name for sample in first for name in sample.row))
        for stage in graph.exports:
            stage.source = scan.source_facts()
        plan.excluded_images = graph.exclusions.to_encode()
        plan.samples, plan.warnings = len(scan), [*scan.warnings, *scan.failure_lines()]
        plan.warnings += graph.store.others.warnings()
        if len(scan.shards) > _MOST_PARTITIONS:
            plan.warnings.append(
                f"{len(scan.shards):,} shards make Dagster slow, as it records each one for each "
                f"asset. Raise `shard_size` to stay under {_MOST_PARTITIONS:,}; shards that are "
                "stored already keep their size."
            )
        for shard in scan.shards:
            retries = graph.downloads and graph.downloads.next_round(shard)
            if retries or scan.version(shard) != tables.version_of(graph.store.listing(shard)):
                plan.freshness.mark(graph.stages[0], shard, None)
        if len(scan.shards) != len(graph.store.shards()):
            plan.freshness.mark(graph.last_filter, WHOLE, None)
        for shard in scan.shards:
            plan.add(shard, partial(scan.table, shard))
        if tables.version_of(graph.store.order) != scan.order_version():
            for stage in graph.exports:
                plan.freshness.mark(stage, WHOLE, None)
    return plan
