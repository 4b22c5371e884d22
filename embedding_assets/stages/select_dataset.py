"""dataset_selection: the decisions that need every shard, stored as a table for each."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from embedding_assets.core.digests import digest_of, several
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.hashes import among, hashes_of
from embedding_assets.filters.base import DatasetFilter, Population, Verdicts
from embedding_assets.filters.duplicates import Duplicates
from embedding_assets.pipeline.spec import Spec
from embedding_assets.stages.base import WHOLE, BuildStats, Product, Stage, Table
from embedding_assets.stages.exclusion_match import Match, first_match
from embedding_assets.stages.exclusions import Exclusions
from embedding_assets.stages.shard import Shard
from embedding_assets.store import tables
from embedding_assets.store.census import Census, Counted
from embedding_assets.store.decisions import Tally, decisions_table
from embedding_assets.store.erasure import matching_marks
from embedding_assets.store.reader import DatasetReader, KeptSample
from embedding_assets.store.tables import Header


class _Facts(msgspec.Struct):
    remembered: str = ""
    """Of the excluded keys. A build adds to that, so it cannot be among the inputs."""


class DatasetSelectStage(Stage):
    code_version = 1
    formats = ("parquet",)
    spans_shards = True
    description = (
        "One row for each sample, as in `selection`, after the filters that compare samples across "
        "shards. Only shards whose decisions changed are exported again."
    )

    def __init__(
        self, spec: Spec, dataset: DatasetReader, exclusions: Exclusions, device: str
    ) -> None:
        self._filters, self._exclusions = spec.dataset_filters, exclusions
        self._judges = [entry for entry in self._filters if isinstance(entry, DatasetFilter)]
        self._device = device
        # Both may use a GPU, so the asset takes its turn with the encoders.
        self.uses_model = any(entry.column for entry in spec.exclusions) or any(
            isinstance(entry, Duplicates) and entry.exact for entry in self._judges
        )
        reads: list[Product] = [
            Table.MANIFEST,
            Table.PREPROCESSED,
            *spec.read_by(self._filters),
            Table.SELECTION,
        ]
        super().__init__("dataset_selection", dataset, reads, [Table.FILTERED], dataset.fields)

    def settings(self) -> object:
        return self.code_version, [entry.fingerprint() for entry in self._filters]

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str:
        lists = (listed.digest for listed in self._exclusions.lists())
        return digest_of(self.settings(), upstream_versions, *lists)

    def part_version(self, shard: str) -> str | None:
        return tables.version_of(self.store.dataset_selection(shard))

    def version(self, partition: str, inputs: str) -> str | None:
        header = tables.read_header(self.store.dataset_selection(WHOLE), _Facts)
        if header is None or header.inputs != inputs or header.facts != self._facts():
            return None
        parts = [self.part_version(shard) for shard in self.store.shards()]
        return header.version if header.version == digest_of(parts) else None

    def _facts(self) -> _Facts:
        return _Facts(self._exclusions.memory_digest())

    def tally(self, shard: str) -> Tally:
        return tables.facts_of(self.store.dataset_selection(shard), Tally)

    def _excluded(self, stats: BuildStats) -> dict[str, dict[str, Match]]:
        """Return the excluded samples of each shard. Only those with a listed mark are decoded."""
        if not self._exclusions.entries:
            return {}
        exclusions, store = self._exclusions.find(stats), self.store

        def count(name: str) -> Counted:
            with self.dataset.open(name) as shard:
                samples = shard.samples.values()
                pairs = [(s.key, m) for s in samples for m in (s.key.strip(), *matching_marks(s))]
            keys = pa.array([key for key, _ in pairs], pa.string())
            return pa.table({"key": keys, "mark": hashes_of(mark for _, mark in pairs)}), {}

        inputs = {name: tables.version_of(store.manifest(name)) or "" for name in store.shards()}
        census = Census(store, "marks", inputs, count, lambda *_: stats.check())
        listed = hashes_of(mark for e in exclusions for mark in (*e.keys, *e.names, *e.near))
        rows = np.flatnonzero(among(census.columns(mark=np.uint64)[0], listed))
        found = {}
        for name, table in census.by_shard(rows, "key"):
            with self.dataset.open(name) as shard:
                keys = table["key"].to_pylist()
                matches = {key: first_match(exclusions, shard.samples[key]) for key in keys}
                found[name] = {key: match for key, match in matches.items() if match}
        return found

    def _count(self, excluded: dict[str, dict[str, Match]], name: str) -> Counted:
        """Return the traits of a shard's samples that are kept so far."""
        with self.dataset.open(name) as shard:
            samples = [
                KeptSample(shard, sample, decision)
                for sample, decision in zip(
                    shard.samples.values(), shard.selected.values(), strict=True
                )
                if decision.status == "kept" and decision.key not in excluded.get(name, ())
            ]
            columns = {"key": pa.array([kept.key for kept in samples], pa.string())}
            for entry in self._judges:
                columns |= {f"{entry.label}/{n}": v for n, v in entry.traits(samples).items()}
                for kept in samples:
                    entry.add_score(kept.decision)
        return pa.table(columns), {}

    def build(self, whole: Shard, inputs: str, stats: BuildStats) -> None:
        store, settings = self.store, self.settings()
        with stats.clock.timing("read"):
            excluded = self._excluded(stats)
            sources = {
                name: digest_of(settings, read, excluded.get(name, {}))
                for name, read in stats.by_shard.items()
            }
            count, judged = partial(self._count, excluded), sources if self._judges else {}
            census = Census(store, "filters", judged, count, stats.progress)
            is_kept, verdicts = np.ones(len(census), bool), list[Verdicts]()
            for entry in self._judges:
                population = Population(
                    census, entry.label, is_kept, self.dataset, self._device, stats.check
                )
                verdicts.append(entry.judge(population))
                is_kept[verdicts[-1].dropped] = False
        with stats.clock.timing("write"):
            before, made, versions = self._made_from(), [], []
            for name, dropped in zip(
                sources, _by_shard(census, verdicts, len(sources)), strict=True
            ):
                stats.check()
                made.append(digest_of(sources[name], [own.to_pydict() for own in dropped]))
                version = self.part_version(name)
                if before.get(name) != (made[-1], version):
                    version = self._decide(name, excluded.get(name, {}), dropped, stats)
                versions.append(version)
            table = pa.table({"shard": list(sources), "version": versions, "made_from": made})
            overall = Header(inputs, digest_of(versions), self._facts())
            store.write_table(store.dataset_selection(WHOLE), table, overall)

    def _made_from(self) -> dict[str, tuple[str, str]]:
        """Return what each shard's decisions were last made from, and their version."""
        with suppress(DamagedFileError):
            table = tables.read_table(self.store.dataset_selection(WHOLE), _Facts)[0]
            return {r["shard"]: (r.get("made_from"), r["version"]) for r in table.to_pylist()}
        return {}

    def _decide(
        self, name: str, excluded: dict[str, Match], dropped: list[pa.Table], stats: BuildStats
    ) -> str:
        """Store a shard's decisions unless they are as they were, and return their version."""
        with self.dataset.open(name) as shard:
            for key, match in excluded.items():
                match.apply(shard.samples[key], shard.selected[key])
            decisions = list(shard.selected.values())
        reached = [decision for decision in decisions if decision.status == "kept"]
        for entry, own in zip(self._judges, dropped, strict=True):
            for decision in (decision for decision in reached if decision.status == "kept"):
                entry.add_score(decision)
            for row, original, detail in zip(*own.to_pydict().values(), strict=True):
                entry.drop(reached[row], original, detail)
        selection = tables.header_of(self.store.selection(name), Tally)
        orders = several(entry.label for entry in self._filters)
        if self.part_version(name) != (version := digest_of(selection.version, decisions, *orders)):
            facts = Tally.of(decisions, usable=selection.facts.usable)
            header = Header(selection.version, version, facts)
            self.store.supersede(
                self.store.dataset_selection(name), decisions_table(decisions), header
            )
        stats.done += len(decisions)
        return version

    def metadata(self, partition: str) -> dict[str, Any]:
        total = Tally()
        for shard in self.store.shards():
            total.add(self.tally(shard))
        return {**total.by_outcome(), "path": self.store.dataset_selection(WHOLE).parent}


def _by_shard(census: Census, verdicts: list[Verdicts], shards: int) -> Iterator[list[pa.Table]]:
    """Yield each filter's verdicts on one shard after another: row, original's key and detail."""
    keys = [
        census.take(v.originals, "key")["key"] if v.originals.max(initial=-1) >= 0 else None
        for v in verdicts
    ]
    for number in range(shards):
        found = []
        for (dropped, _, details), originals in zip(verdicts, keys, strict=True):
            start, stop = dropped.searchsorted(census.starts[number : number + 2])
            names = pa.nulls(stop - start) if originals is None else originals[start:stop]
            rows = dropped[start:stop] - census.starts[number]
            found.append(
                pa.table({"row": rows, "original": names, "detail": details[start:stop].copy()})
            )
        yield found
