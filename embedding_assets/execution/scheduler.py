"""The scheduler: scans the source, finds what is stale phase by phase, and has it built.

The command line, a job of an array, `refresh` and a tick all use it. They differ only in who builds
a step, and in whether Dagster's history must also record the step.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import compress, product
from typing import NamedTuple

from embedding_assets.core.errors import OutputsChangedError, PipelineError
from embedding_assets.core.threads import in_order
from embedding_assets.execution.engine import Engine
from embedding_assets.execution.events import (
    Notice,
    Planned,
    Report,
    Scanned,
    ignore_event,
)
from embedding_assets.execution.freshness import Freshness
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.ray_engine import RayEngine
from embedding_assets.execution.recording import record_version
from embedding_assets.execution.room import refuse_if_no_room
from embedding_assets.execution.share import EVERYTHING, Share
from embedding_assets.execution.split_copies import split_copies
from embedding_assets.execution.summary import NothingUsableError, Summary, summarise
from embedding_assets.scan.scan import scan_source
from embedding_assets.scan.signature import LastScan
from embedding_assets.stages.base import WHOLE, Stage
from embedding_assets.store.samples import ScanFacts
from embedding_assets.versions.history import History
from embedding_assets.versions.warnings import last_run_by_another, sharing_warning


class PhaseWork(NamedTuple):
    """The stale partitions of one phase."""

    phase: int
    stages: list[Stage]
    partitions: list[str]


def engine_for(graph: Graph) -> Engine:
    return (RayEngine if graph.compute.engine == "ray" else Engine)(graph)


class Scheduler:
    """Drives one run: call `scan`, and then `run` or `steps`."""

    def __init__(
        self,
        graph: Graph,
        report: Report = ignore_event,
        share: Share = EVERYTHING,
        recorded: Callable[[Stage], Mapping[str, str | None]] | None = None,
    ) -> None:
        """Set up a run over the shards in `share`.

        `recorded` returns a stage's versions in Dagster's history. If it is given, a partition is
        also stale unless its present version is recorded there.
        """
        self._graph, self._share, self._recorded = graph, share, recorded
        self._report = report
        graph.store.on_wait = lambda message: report(Notice(message, is_wait=True))
        self.freshness = Freshness(graph.store)

    def scan(
        self,
        stop: threading.Event | None = None,
        *,
        retry: bool = True,
        build: Callable[[PhaseWork], None] | None = None,
    ) -> ScanFacts:
        """Scan the source, store its listings, and return the scan's facts.

        `retry` makes transient download failures due again, for a caller that goes on to build.
        With `build`, a new store's first shards go through the models while the scan goes on.
        """
        graph, start = self._graph, time.perf_counter()
        graph.images.close()  # A tar that is held open may have been replaced.
        if other := last_run_by_another(history := History(graph.pipeline, graph.store)):
            if history.is_used_by(other):
                consequence = "This run would replace its selection and its exports, so it stops."
                raise PipelineError(sharing_warning(history, other, consequence))
            self._report(Notice(sharing_warning(history, other, "This run takes its place.")))
        shared, threads = self._share.is_array_job, graph.compute.threads
        # No address is requested, and no other job's shard is built, before the scan's checks.
        may_start = graph.encoders and not graph.downloads and self._share == EVERYTHING
        early = partial(self._build_early, build) if build and may_start else None
        facts = scan_source(
            graph.pipeline, graph.store, stop, shared=shared, threads=threads, build_early=early
        )
        graph.preprocess.dataset_size = facts.samples
        for stage in graph.exports:
            stage.source = facts.source
        if retry and graph.downloads:
            graph.downloads.ask_for_retries(self._share.pick(graph.store.shards()))
        self.freshness = Freshness(graph.store)
        for warning in (*facts.warnings, *graph.store.others.warnings()):
            self._report(Notice(warning))
        self._report(Scanned(time.perf_counter() - start))
        return facts

    def _build_early(
        self, build: Callable[[PhaseWork], None], shards: list[str], samples: int
    ) -> None:
        """Build shards during the scan. Nothing is selected or exported until its guards pass."""
        graph = self._graph
        graph.preprocess.dataset_size = samples
        graph.fetch_new_models()
        build(PhaseWork(0, graph.stages[: graph.stages.index(graph.selection)], shards))

    def retry_failed(self) -> None:
        """Make every failed download and every `encoder_error` due again. Call it before the
        scan."""
        graph = self._graph
        if shards := graph.store.shards() and self._share.pick(graph.store.shards()):
            graph.store.open()
            if graph.downloads is not None:
                graph.downloads.ask_for_retries(shards, everything=True)
            for stage, shard in product(graph.encoders.values(), shards):
                stage.forget_errors(shard)

    def steps(self) -> Iterator[PhaseWork]:
        """Yield the stale partitions of each phase. Build each step before asking for the next."""
        graph = self._graph
        shards = self._share.pick(graph.store.shards())
        for number, stages in enumerate(graph.phases()):
            spans = stages[0].spans_shards
            with graph.cached_listings():
                stale = self._stale(stages, [WHOLE] if spans else shards)
                waits = (
                    bool(stale)
                    and spans
                    and (self._share.is_array_job or not self.freshness.inputs(stages[0], WHOLE))
                )
            if waits:
                return  # For the other shards.
            if stale:
                yield PhaseWork(number, stages, stale)
                self.freshness = self.freshness.without(stale)
            if (
                not number
                and graph.downloads
                and (again := graph.downloads.shards_to_rebuild(shards))
            ):
                yield PhaseWork(number, stages, again)
                self.freshness = self.freshness.without(again)

    def _stale(self, stages: list[Stage], partitions: list[str]) -> list[str]:
        recorded = {stage: self._recorded(stage) for stage in stages} if self._recorded else {}

        def is_fresh(stage: Stage, partition: str) -> bool:
            version = self.freshness.version(stage, partition)
            return bool(version) and (not recorded or recorded[stage].get(partition) == version)

        def is_stale(partition: str) -> bool:
            return not all(is_fresh(stage, partition) for stage in stages)

        # The first finds out what all share, such as the models' commits.
        first, rest = [*map(is_stale, partitions[:1])], partitions[1:]
        others = in_order(is_stale, rest, self._graph.store.root.readers)
        return list(compress(partitions, [*first, *others]))

    def run(self, build: Callable[[PhaseWork], None] | None = None) -> Summary:
        """After the scan, have every step built: by `build`, or else by the pipeline's engine."""
        graph = self._graph
        shards = self._share.pick(graph.store.shards())
        graph.store.open()  # A model that is found while it is read-only is not pinned.
        scan = LastScan.of(graph.store)
        graph.check_models()
        try:
            self._build_steps(build)
        except OutputsChangedError as error:  # Shards that seemed fresh are stale now.
            self._report(Notice(str(error).removesuffix(" Run again.")))
            for stage in graph.encoders.values():
                stage.agreement.forget()
            self.freshness = Freshness(graph.store)
            self._build_steps(build)
        graph.index.save()
        with graph.cached_listings():
            summary = summarise(graph, shards, self.freshness)
            # Other jobs of an array have built their shares meanwhile.
            state = Freshness(graph.store) if self._share.is_array_job else self.freshness
            record_version(graph, state, scan, summary)
            if graph.spec.splits and summary.version:
                copies = split_copies(graph, graph.store.shards(), remember=True)
                if copies.count:
                    self._report(Notice(str(copies)))
            graph.store.keep_footers()
        self._report(summary)
        if self._share == EVERYTHING:
            summary.refuse_if_nothing_succeeded()
        elif self._share.is_array_job:
            own = Summary()
            for shard in shards:
                own.tally.add(graph.selection.tally(shard))
            (own if summary.pending else summary).refuse_if_nothing_succeeded()
        return summary

    def _build_steps(self, build: Callable[[PhaseWork], None] | None) -> None:
        graph = self._graph
        with closing(engine_for(graph)) as engine:
            build = build or partial(self._build, engine)
            for step in self.steps():
                if not step.phase:
                    with graph.cached_listings():
                        refuse_if_no_room(graph, step.partitions)
                self._report(Planned([stage.name for stage in step.stages], len(step.partitions)))
                try:
                    build(step)
                except NothingUsableError:  # Its later shards may be sound, so exports go last.
                    if others := [stage for stage in step.stages if stage not in graph.exports]:
                        build(step._replace(stages=others))
                    build(step)

    def _build(self, engine: Engine, step: PhaseWork) -> None:
        deque(engine.update(step.stages, step.partitions, self._report), maxlen=0)
