"""The `selection` stage: marks every sample as kept, filtered or failed, with a reason."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from embedding_assets.core.digests import digest_of, orders_that_matter
from embedding_assets.core.sample import Sample, field_and_number
from embedding_assets.filters.base import Filter, FilterContext
from embedding_assets.filters.histogram import histogram
from embedding_assets.filters.linear_head import LinearHead
from embedding_assets.filters.where import Where
from embedding_assets.pipeline.spec import Spec
from embedding_assets.stages.base import BuildStats, Product, Stage, Table
from embedding_assets.stages.gates import apply_gates, check_columns, gates_without
from embedding_assets.stages.shard import Shard
from embedding_assets.store import tables
from embedding_assets.store.decisions import Decision, SelectionFacts, Tally, decisions_table
from embedding_assets.store.erasure import Erased
from embedding_assets.store.fields import clip_captions, linked_fields
from embedding_assets.store.reader import DatasetReader, ShardReader
from embedding_assets.store.tables import Header


class SelectStage(Stage):
    """Applies the gates and the per-sample filters to a shard, and stores the decisions."""

    code_version = 1
    formats = ("parquet",)
    description = (
        "One row for each sample of the shard: kept, filtered or failed, with the reason, its "
        "scores and the captions that survive. It reads stored arrays and runs no image model."
    )

    def __init__(
        self, spec: Spec, dataset: DatasetReader, context: FilterContext, erased: Erased
    ) -> None:
        self._spec, self.context, self._erased = spec, context, erased
        self._checked = False
        self.filters: list[Filter] = [*spec.gates, *spec.sample_filters]
        self._columns = [name for name in spec.columns if name not in spec.late_columns]
        reads: list[Product] = [Table.MANIFEST, Table.PREPROCESSED, *self._columns]
        writes = [Table.SELECTION, *[Table.FILTERED] * (not spec.dataset_filters)]
        super().__init__("selection", dataset, reads, writes, dataset.fields)

    def _later_steps(self) -> dict[str, Any]:
        """Return the steps that readers must apply to a selection before its decisions are
        final."""
        late = list(map(str, self._spec.late_columns))
        return {"dataset_filters": bool(self._spec.dataset_filters), "late_columns": late}

    def settings(self) -> object:
        return (
            self.code_version,
            [entry.fingerprint() for entry in self.filters],
            self._later_steps(),
            *[self._spec.needed_texts]
            * bool(self._spec.generated_texts or self._spec.source.optional),
        )

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str:
        outside = [entry.outside_inputs(self.context) for entry in self.filters]
        lists = [digest for entry in self.filters for digest in entry.list_digests()]
        lists += self._spec.overrides.list_digests("keep") if self._spec.overrides else []
        return digest_of(self.settings(), outside, upstream_versions, *lists)

    def version(self, partition: str, inputs: str) -> str | None:
        header = tables.read_header(self.store.selection(partition), SelectionFacts)
        if header is None or header.inputs != inputs:
            return None
        return header.version if self._erased.covers(header.facts.erased) else None

    def check(self) -> None:
        """After a scan, refuse the filters that cannot work, so that they cost no model time."""
        if not self._checked:
            check_columns(self._spec.gates, self._listings)
            self._spec.gate_lists()
            if self._spec.overrides:
                self._spec.overrides.check()
            for entry in self.filters:
                if isinstance(entry, LinearHead):
                    entry.outside_inputs(self.context)
            self._checked = True

    def _listings(self) -> Iterator[pa.Table]:
        for path in filter(self.store.has, map(self.store.listing, self.store.shards())):
            yield tables.read_table(path, tables.NoFacts)[0]

    def tally(self, shard: str) -> Tally:
        return tables.facts_of(self.store.selection(shard), Tally)

    def build(self, shard: Shard, inputs: str, stats: BuildStats) -> None:
        partition = shard.name
        self.check()
        with shard.open(self.dataset) as reader, stats.clock.timing("read"):
            texts = {
                str(field.column): reader.column(field.column).header.version
                for field in reader.fields.values()
                if field.column
            }
            decisions, erased = self._usable(reader), self._erased.among(reader.samples.values())
            usable = sum(decision.status == "kept" for decision in decisions.values())
            for key in erased:  # `dataset_selection` gives the reason.
                decisions[key].reject("filtered", "erased: it is excluded")
            self._prefer_where_reasons(reader, decisions)
            usable -= self._apply_gates(reader, decisions)
            shared = linked_fields(reader.fields.values())
            for entry in self._spec.sample_filters:
                decide = entry.decider(reader, self.context)
                for key, decision in decisions.items():
                    if decision.status == "kept":
                        decide(decision)
                        decision.share_survivors(shared, reader.samples[key])
            self._restore_listed(reader, decisions)
        rows, stats.done = list(decisions.values()), len(decisions)
        manifest = tables.version_of(self.store.manifest(partition))
        facts = SelectionFacts.of(rows, usable=usable, manifest=manifest, **self._later_steps())
        facts.erased, facts.texts = sorted(set(erased.values())), texts
        orders = orders_that_matter(entry.label for entry in self.filters)
        with stats.clock.timing("write"):
            header = Header(inputs, digest_of(rows, *orders), facts)
            self.store.supersede(self.store.selection(partition), decisions_table(rows), header)

    def _restore_listed(self, shard: ShardReader, decisions: dict[str, Decision]) -> None:
        """Keep the samples that `overrides` lists, unless they lack a text that is needed."""
        if overrides := self._spec.overrides:
            labels, needed = {entry.label for entry in self.filters}, self._spec.needed_texts
            for key in filter(overrides.keeps, decisions):
                sample = shard.samples[key]
                if all(sample.texts[field] for field in needed):
                    if overrides.restore(decisions[key], labels):
                        decisions[key].captions = Decision.of(sample).captions
                    decisions[key].share_survivors(clip_captions(shard.fields.values()), sample)

    def _apply_gates(self, shard: ShardReader, decisions: dict[str, Decision]) -> int:
        """Apply the gates, and return how many samples lack a generated text that they need.

        The gates that spared a captioner its work go first, so that their reasons are reported.
        """
        spec = self._spec
        first = gates_without(spec.gates, spec.fields, spec.generated_texts)
        apply_gates(first, shard, decisions)
        blank = {
            key
            for field in spec.generated_texts.keys() & spec.needed_texts
            for key, decision in decisions.items()
            if decision.status == "kept" and not decision.captions[field]
        }
        for key in blank:
            decisions[key].reject("filtered", "no_text")
        apply_gates([gate for gate in spec.gates if gate not in first], shard, decisions)
        return len(blank)

    def _prefer_where_reasons(self, shard: ShardReader, decisions: dict[str, Decision]) -> None:
        """Mark a row that `where` drops as filtered, whatever is wrong with its image or texts."""
        gates = [gate for gate in self._spec.gates if isinstance(gate, Where)]
        for key, decision in decisions.items() if gates else ():
            is_gated = decision.status != "kept" and not self._spec.is_exempt_from_gates(key)
            if is_gated and (sample := shard.samples[key]).status == "kept":
                alone = Decision.of(sample)
                for gate in gates:
                    gate.admit(sample, {}, alone)
                decisions[key] = decision if alone.status == "kept" else alone

    def _usable(self, shard: ShardReader) -> dict[str, Decision]:
        """Return the decisions before any filter runs. A failed sample has its earliest reason."""
        failures: dict[str, str] = {}
        for field in self._spec.source.media_fields:
            failures = shard.failures(shard.headers(field), field) | failures
        for backed in shard.fields.values():
            if backed.column:
                failures = shard.failures(shard.column(backed.column), backed.origin) | failures
        for column in self._columns:
            failures = shard.failures(shard.column(column), column.field) | failures
        needed = set(self._spec.needed_texts) - self._spec.generated_texts.keys()
        needed_clips = self._spec.clips.keys() - self._spec.optional_fields
        decisions, described = {}, clip_captions(shard.fields.values())
        for key, sample in shard.samples.items():
            decision = decisions[key] = Decision.of(sample)
            for reason in (*self._file_problems(sample), failures.get(key)):
                if reason:
                    decision.reject("failed", reason)
            if any(not sample.texts[field] for field in needed):
                decision.reject("filtered", "no_text")
            if any(not sample.count(field) for field in needed_clips):
                decision.reject("filtered", "no_clips: the video is too short for any clip")
            decision.share_survivors(described, sample)
        return decisions

    def _file_problems(self, sample: Sample) -> Iterator[str]:
        """Yield the problem of each of the sample's files, reworded if the file is a video.

        The scan finds videos as it finds images, so its reasons all speak of images.
        """
        for name, ref in sample.images.items():
            if ref.problem and field_and_number(name)[0] in self._spec.source.video_fields:
                yield re.sub(
                    r"^image(?=_)|(?<=the )image\b|(?<=has no )image$", "video", ref.problem
                )
            else:
                yield ref.problem

    def metadata(self, partition: str) -> dict[str, Any]:
        path, shown = self.store.selection(partition), {}
        with self.dataset.open(partition) as shard:
            best = [d.best_scores() for d in shard.selected.values()] if self.filters else []
        for entry in self.filters:
            if scores := [found[entry.label] for found in best if entry.label in found]:
                shown[f"histogram: {entry.label}"] = histogram(scores, entry)
        return {**self.tally(partition).by_outcome(), "bytes": path.size(), "path": path, **shown}
