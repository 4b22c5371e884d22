"""Runs the scheduler against Dagster's history, and cuts its steps into shard ranges for runs."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import dagster as dg

from embedding_assets.core.digests import digest_of
from embedding_assets.execution.events import (
    Report,
    ignore_event,
)
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.scheduler import PhaseWork, Scheduler
from embedding_assets.execution.share import EVERYTHING, Share
from embedding_assets.orchestration import names, provenance
from embedding_assets.stages.base import WHOLE
from embedding_assets.store import tables
from embedding_assets.store.samples import ScanFacts
from embedding_assets.store.store import shard_name

_ACTIVE = [
    dg.DagsterRunStatus.QUEUED,
    dg.DagsterRunStatus.NOT_STARTED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
    dg.DagsterRunStatus.CANCELING,
]
_RUNS_REMEMBERED = 2000


class LaunchChoice(NamedTuple):
    """The stale shards, divided into the ranges to launch and the shards to leave alone."""

    ranges: list[list[str]]
    busy: list[str]
    """The stale shards that a queued or running run already covers."""
    given_up: list[str]
    """The stale shards that have used up their attempts."""


class Planner:
    """Scans the source, registers shards as partitions, and chooses the runs to launch."""

    def __init__(
        self,
        graph: Graph,
        instance: dg.DagsterInstance,
        report: Report = ignore_event,
        share: Share = EVERYTHING,
    ) -> None:
        self._graph, self._instance, self._pipeline = graph, instance, graph.pipeline
        self.scheduler = Scheduler(
            graph, report, share, partial(provenance.recorded_versions, instance, graph.pipeline)
        )

    def scan(
        self,
        stop: threading.Event | None = None,
        *,
        again: bool = True,
        retry: bool = True,
        build: Callable[[PhaseWork], None] | None = None,
    ) -> ScanFacts:
        """Scan, and register the new shards."""
        store = self._graph.store
        facts = (
            self.scheduler.scan(stop, retry=retry, build=build)
            if again
            else tables.facts_of(store.order, ScanFacts)
        )
        self.register_shards()
        return facts

    def register_shards(self) -> None:
        """Add the new shards as Dagster partitions, in ascending order, which ranges rely on."""
        store, name = self._graph.store, str(names.partitions(self._pipeline).name)
        known = set(self._instance.get_dynamic_partitions(name))
        if new := [shard for shard in store.shards() if shard not in known]:
            self._instance.add_dynamic_partitions(name, new)

    def ranges(self, partitions: Iterable[str], alone: Collection[str] = ()) -> list[list[str]]:
        """Group consecutive shards into ranges of at most `shards_per_run`.

        Each shard in `alone` gets a range of its own.
        """
        most, ranges = self._graph.compute.shards_per_run, list[list[str]]()
        for partition in partitions:
            last = ranges[-1][-1] if ranges else None
            follows = (
                last is not None and int(partition) == int(last) + 1 and len(ranges[-1]) < most
            )
            if follows and partition not in alone and last not in alone:
                ranges[-1].append(partition)
            else:
                ranges.append([partition])
        return ranges

    def tags(self, partitions: list[str]) -> dict[str, str]:
        tags = {names.PIPELINE_TAG: self._pipeline.spec.name, names.SCANNED_TAG: "true"}
        partitioned = provenance.range_tags(partitions) if partitions != [WHOLE] else {}
        return tags | partitioned | {names.WORK_TAG: self._work(partitions)}

    def _work(self, partitions: list[str]) -> str:
        shards = self._graph.store.shards() if partitions == [WHOLE] else partitions
        listings = [tables.version_of(self._graph.store.listing(shard)) for shard in shards]
        return digest_of(self._pipeline.digest, listings)[:16]

    def select(self, stale: list[str], attempts: int) -> LaunchChoice:
        """Choose which of the stale shards a tick may launch without a person asking."""
        busy, failures = self._busy(), self._failures()
        given_up = {partition for partition in stale if failures[partition] >= attempts}
        # On its last attempt a shard runs alone, so that one bad shard does not sink its range.
        alone = {partition for partition in stale if 0 < failures[partition] == attempts - 1}
        free = [
            partition for partition in stale if partition not in busy and partition not in given_up
        ]
        return LaunchChoice(
            self.ranges(free, alone), [u for u in stale if u in busy], sorted(given_up)
        )

    def refresh_tags(self, attempts: int) -> dict[str, str] | None:
        """Return the tags for a `refresh` that a tick asks for.

        Returns None if `attempts` refreshes in a row have failed on the present inputs.
        """
        tags = {names.AUTOMATIC_TAG: str(attempts), names.WORK_TAG: self._work([WHOLE])}
        last = self._instance.get_runs(dg.RunsFilter(tags=tags), limit=attempts)
        return None if sum(run.is_failure for run in last) == attempts else tags

    def active_runs(self) -> list[dg.DagsterRun]:
        """Return this pipeline's queued and running runs, whoever launched them."""
        name = self._pipeline.spec.name
        return [
            run
            for run in self._instance.get_runs(dg.RunsFilter(statuses=_ACTIVE))
            if run.tags.get(names.PIPELINE_TAG) == name
            or any(key.path[0] == name for key in run.asset_selection or ())
        ]

    def is_refreshing(self) -> bool:
        key = names.asset_key(self._pipeline, "refresh")
        job = names.identifier(self._pipeline, "refresh")
        return any(
            r.job_name == job or key in (r.asset_selection or ()) for r in self.active_runs()
        )

    def _busy(self) -> set[str]:
        return {
            shard_name(n) for run in self.active_runs() for n in provenance.shards_of(run) or ()
        }

    def _failures(self) -> Mapping[str, int]:
        """Count each partition's planned runs that failed on the present inputs since a success."""
        ours = dg.RunsFilter(
            tags={names.PIPELINE_TAG: self._pipeline.spec.name, names.SCANNED_TAG: "true"},
            statuses=[dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE],
        )
        failures: Counter[str] = Counter()
        settled: set[str] = set()
        for run in self._instance.get_runs(ours, limit=_RUNS_REMEMBERED):
            numbers = provenance.shards_of(run)
            partitions = [WHOLE] if numbers is None else [shard_name(number) for number in numbers]
            if run.is_success:
                settled.update(partitions)
            elif not settled.issuperset(partitions) and run.tags[names.WORK_TAG] == self._work(
                partitions
            ):
                failures.update(partition for partition in partitions if partition not in settled)
        return failures
