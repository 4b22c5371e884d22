"""The `dataset_selection` stage: applies the filters that compare samples across shards."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from embedding_assets.core.digests import digest_bytes, digest_of, orders_that_matter
from embedding_assets.core.errors import DamagedFileError
from embedding_assets.core.hashes import among, hashes_of
from embedding_assets.core.sample import Array
from embedding_assets.filters.base import DatasetFilter, Population, Verdicts
from embedding_assets.filters.duplicates import Duplicates
from embedding_assets.filters.resembles import Resembles
from embedding_assets.pipeline.spec import Spec
from embedding_assets.stages.base import WHOLE, BuildStats, Product, Stage, Table
from embedding_assets.stages.examples import Examples
from embedding_assets.stages.exclusion_match import Match, first_match
from embedding_assets.stages.exclusions import Exclusions
from embedding_assets.stages.shard import Shard
from embedding_assets.store import tables
from embedding_assets.store.census import Census, Counted
from embedding_assets.store.decisions import Decision, Tally, decisions_table
from embedding_assets.store.erasure import matching_marks
from embedding_assets.store.reader import DatasetReader, KeptSample, ShardReader
from embedding_assets.store.tables import Header


class _Facts(msgspec.Struct):
    remembered: str = ""
    """A digest of the excluded keys' remembered marks. A build adds marks, so it is not an
    input."""


_ShardVerdicts = tuple[pa.Table, list[int]]
"""One filter's verdicts on a shard: the dropped rows, each with its original's key and a detail;
and each row's cluster, if any."""


def _is_judged(decision: Decision) -> bool:
    """Whether the dataset filters judge the sample.

    A sample that only `overrides` has kept is not judged, so it takes no other sample's place.
    """
    return decision.status == "kept" and not decision.reason


class DatasetSelectStage(Stage):
    """Applies exclusions, dataset filters and overrides, and stores each shard's decisions."""

    code_version = 1
    formats = ("parquet",)
    spans_shards = True
    description = (
        "One row for each sample, as in `selection`, after the filters that compare samples across "
        "shards. Only shards whose decisions changed are exported again."
    )

    def __init__(
        self,
        spec: Spec,
        dataset: DatasetReader,
        exclusions: Exclusions,
        examples: Examples,
        device: str,
    ) -> None:
        self._filters, self._exclusions = spec.dataset_filters, exclusions
        self._judges = [entry for entry in self._filters if isinstance(entry, DatasetFilter)]
        self._device, self._examples, self._overrides = device, examples, spec.overrides
        # Both may use a GPU, so the asset takes its turn with the encoders.
        self.uses_model = any(entry.column for entry in spec.exclusions) or any(
            isinstance(entry, Duplicates) and entry.exact for entry in self._judges
        )
        self.uses_model |= any(entry.images for entry in examples.entries)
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
        lists = [
            listed.digest
            for listed in (*self._exclusions.lists(), *self._examples.lists().values())
        ]
        lists += self._overrides.list_digests() if self._overrides else []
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
        """Return each shard's excluded samples. Only samples with a listed mark are decoded."""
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

    def _count(
        self, judges: list[DatasetFilter], excluded: dict[str, dict[str, Match]], name: str
    ) -> Counted:
        """Return the traits of a shard's samples that are kept so far."""
        with self.dataset.open(name) as shard:
            shard.in_bulk = bool(self._examples.entries)
            samples = [
                KeptSample(shard, sample, decision)
                for sample, decision in zip(
                    shard.samples.values(), shard.selected.values(), strict=True
                )
                if _is_judged(decision) and decision.key not in excluded.get(name, ())
            ]
            columns = {"key": pa.array([kept.key for kept in samples], pa.string())}
            for entry in judges:
                columns |= {f"{entry.label}/{n}": v for n, v in entry.traits(samples).items()}
                for kept in samples:
                    entry.add_score(kept)
        return pa.table(columns), {}

    def _with_examples(self, stats: BuildStats) -> tuple[list[DatasetFilter], list[str]]:
        """Return the filters, ready to judge, and the digests of their examples' vectors."""
        found = {
            entry.label: self._examples.vectors_of(entry, stats) for entry in self._examples.entries
        }
        judges = [
            e.with_examples(found[e.label]) if isinstance(e, Resembles) else e for e in self._judges
        ]
        return judges, [digest_bytes(vectors.tobytes()) for vectors in found.values()]

    def _judge(
        self, judges: list[DatasetFilter], census: Census, stats: BuildStats
    ) -> list[Verdicts]:
        is_kept, verdicts, clusters = (
            np.ones(len(census), bool),
            list[Verdicts](),
            dict[str, Array](),
        )
        for entry in judges:
            about = self.dataset, self._device, stats.check, clusters
            verdicts.append(found := entry.judge(Population(census, entry.label, is_kept, *about)))
            is_kept[found.dropped] = False
            clusters |= {} if found.clusters is None else {entry.label: found.clusters}
        return verdicts

    def _listed(self, stats: BuildStats) -> dict[str, dict[str, bool]]:
        """Return each shard's keys under `overrides`, and whether each is to be kept."""
        if (overrides := self._overrides) is None:
            return {}
        overrides.check()
        listed = overrides.by_shard(self.store)
        known = {key.strip() for keys in listed.values() for key in keys}
        if strays := sorted((overrides.listed("keep") | overrides.listed("drop")) - known):
            stats.warn(
                f"overrides: {len(strays):,} listed key(s) name no sample, such as {strays[0]!r}."
            )
        return listed

    def build(self, whole: Shard, inputs: str, stats: BuildStats) -> None:
        store, settings = self.store, self.settings()
        with stats.clock.timing("read"):
            excluded, listed = self._excluded(stats), self._listed(stats)
            judges, examples = self._with_examples(stats)
            sources = {
                name: digest_of(settings, read, excluded.get(name, {}), *examples)
                for name, read in stats.by_shard.items()
            }
            count = partial(self._count, judges, excluded)
            census = Census(store, "filters", sources if judges else {}, count, stats.progress)
            verdicts = self._judge(judges, census, stats)
        with stats.clock.timing("write"):
            before, made, versions = self._made_from(), [], []
            for name, own in zip(sources, _by_shard(census, verdicts, len(sources)), strict=True):
                stats.check()
                given = [table.to_pydict() for table, _ in own]
                others = [
                    *filter(None, (clusters for _, clusters in own)),
                    *filter(None, [listed.get(name)]),
                ]
                made.append(digest_of(sources[name], given, *others))
                version = self.part_version(name)
                if before.get(name) != (made[-1], version):
                    by_judge = list(zip(judges, own, strict=True))
                    version = self._decide(
                        name, excluded.get(name, {}), by_judge, listed.get(name, {}), stats
                    )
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
        self,
        name: str,
        excluded: dict[str, Match],
        verdicts: list[tuple[DatasetFilter, _ShardVerdicts]],
        listed: dict[str, bool],
        stats: BuildStats,
    ) -> str:
        """Store a shard's decisions unless they are as they were, and return their version."""
        with self.dataset.open(name) as shard:
            shard.in_bulk = bool(self._examples.entries)
            for key, match in excluded.items():
                match.apply(shard.samples[key], shard.selected[key])
            decisions = list(shard.selected.values())
            reached = list(filter(_is_judged, decisions))
            for entry, (dropped, clusters) in verdicts:
                has_scores = entry.scores_kept_samples and not clusters
                for decision in (d for d in reached if d.status == "kept") if has_scores else ():
                    entry.add_score(KeptSample(shard, shard.samples[decision.key], decision))
                for decision, cluster in zip(reached, clusters, strict=False):
                    decision.scores |= {f"{entry.label}/": [float(cluster)]} if cluster >= 0 else {}
                for row, original, detail in zip(*dropped.to_pydict().values(), strict=True):
                    entry.drop(reached[row], original, detail)
            self._overrule(shard, listed, stats)
        selection = tables.header_of(self.store.selection(name), Tally)
        orders = orders_that_matter(entry.label for entry in self._filters)
        if self.part_version(name) != (version := digest_of(selection.version, decisions, *orders)):
            facts = Tally.of(decisions, usable=selection.facts.usable)
            header = Header(selection.version, version, facts)
            self.store.supersede(
                self.store.dataset_selection(name), decisions_table(decisions), header
            )
        stats.done += len(decisions)
        return version

    def _overrule(self, shard: ShardReader, listed: dict[str, bool], stats: BuildStats) -> None:
        for key, is_wanted in listed.items():
            assert self._overrides is not None
            decision = shard.selected[key]
            if not is_wanted:
                self._overrides.remove(decision)
                continue
            self._overrides.restore(decision, [entry.label for entry in self._judges])
            if decision.status != "kept":
                stats.warn(f"overrides: {key!r} cannot be kept ({decision.reason}).")

    def metadata(self, partition: str) -> dict[str, Any]:
        total = Tally()
        for shard in self.store.shards():
            total.add(self.tally(shard))
        return {**total.by_outcome(), "path": self.store.dataset_selection(WHOLE).parent}


def _by_shard(
    census: Census, verdicts: list[Verdicts], shards: int
) -> Iterator[list[_ShardVerdicts]]:
    """Yield each filter's verdicts on one shard after another."""
    keys = [
        census.take(v.originals, "key")["key"] if v.originals.max(initial=-1) >= 0 else None
        for v in verdicts
    ]
    for number in range(shards):
        found = []
        for (dropped, _, details, clusters), originals in zip(verdicts, keys, strict=True):
            start, stop = dropped.searchsorted(census.starts[number : number + 2])
            names = pa.nulls(stop - start) if originals is None else originals[start:stop]
            rows = dropped[start:stop] - census.starts[number]
            table = pa.table({"row": rows, "original": names, "detail": details[start:stop].copy()})
            own = slice(*census.starts[number : number + 2])
            found.append((table, [] if clusters is None else clusters[own].tolist()))
        yield found
