"""Defines the schedule and the sensors.

A tick scans the source, and requests runs for the stale shards that no run is working on.
"""

import threading
from collections.abc import Iterator
from typing import Any

import dagster as dg

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.core.threads import in_background
from embedding_assets.execution.graph import Graph
from embedding_assets.orchestration import internals, names, provenance, recovery
from embedding_assets.orchestration.dataset import CompleteDataset
from embedding_assets.orchestration.jobs import StageJobs
from embedding_assets.orchestration.planner import Planner
from embedding_assets.orchestration.provenance import key_of
from embedding_assets.pipeline.automation import Automation
from embedding_assets.pipeline.loading import load_pipeline
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.scan.signature import LastScan
from embedding_assets.store.store import shard_name

Answer = list[dg.RunRequest] | dg.SkipReason

_UPKEEP_SECONDS = 120
_DESCRIPTION = "Scans the source, adds new shards, and requests the ranges that are stale."


class _Tick:
    """One evaluation of the schedule or the sensor."""

    def __init__(self, jobs: StageJobs, options: Automation, instance: dg.DagsterInstance) -> None:
        self._jobs, self._options, self._instance = jobs, options, instance
        # The code server lives long, and each run loads the file anew, so plan from the file too.
        self._graph = Graph(load_pipeline(jobs.pipeline.file))
        self._planner = Planner(self._graph, instance)

    def answer(self) -> Answer:
        answer, reload = self._answer(), self._reload_notice()
        if not reload:
            return answer
        if isinstance(answer, dg.SkipReason):
            return dg.SkipReason(f"{reload} {answer.skip_message}")
        return [r.with_replaced_attrs(tags={**r.tags, names.RELOAD_TAG: reload}) for r in answer]

    def _reload_notice(self) -> str:
        """Return a request to reload the definitions if a stage's options have changed, or "".

        The UI compares each shard with the options that it loaded, but runs use the file's options.
        """
        pipeline = self._graph.pipeline
        loaded = {s.key: s.code_version for asset in self._jobs.assets for s in asset.specs}
        changed = [
            stage.name
            for stage in self._graph.stages
            if loaded[key_of(stage)] != provenance.code_version(pipeline, stage)
        ]
        return ", ".join(changed) and (
            f"Reload the definitions: {', '.join(changed)} changed since they were loaded, so "
            "shards that are up to date show as unsynced."
        )

    def _answer(self) -> Answer:
        if _shape(self._graph) != _shape(self._jobs.graph):
            raise PipelineError(
                f"{self._jobs.pipeline.file} has gained or lost assets. Reload the code location."
            )
        recovery.clear_dead_runs(self._instance)
        if self._planner.is_refreshing():
            return dg.SkipReason("A refresh of this pipeline is queued or running.")
        for key in self._jobs.wiring.deps:
            if (run := internals.unfulfilled_run(self._instance, key)) and not run.is_finished:
                name = key.to_user_string()
                return dg.SkipReason(f"Waiting for {name}, which run {run.run_id} is writing.")
        stop = threading.Event()
        try:
            # A scan that hangs on a dead mount must not keep the process from ending.
            return in_background(lambda: self._plan(stop)).result(self._options.scan_seconds)
        except TimeoutError:
            stop.set()
            return self._by_refresh()
        except (EmbeddingAssetsError, OSError) as error:
            for key in self._jobs.wiring.deps:
                if provenance.latest_of_any_kind(self._instance, key) is None:
                    name = key.to_user_string()
                    return dg.SkipReason(f"Waiting for {name}, never materialised. ({error})")
            raise

    def _plan(self, stop: threading.Event) -> Answer:
        with self._graph as graph:
            self._planner.scan(stop)
            scan, scheduler = LastScan.of(graph.store), self._planner.scheduler
            if (step := next(scheduler.steps(), None)) is None:
                if not stop.is_set() and not self._planner.active_runs():
                    wiring, state = self._jobs.wiring, scheduler.freshness
                    whole = CompleteDataset.found(wiring, graph, self._instance, scan, state)
                    for event in whole.pending_events_with_refresh() if whole else ():
                        self._instance.report_runless_asset_event(event)
                return dg.SkipReason(f"All {len(graph.store.shards())} shards are up to date.")
            ranges, busy, given_up = self._planner.select(step.partitions, self._options.attempts)
            if not ranges:
                return dg.SkipReason(self._why_not(busy, given_up))
            # Only `refresh` can make one run follow the others, and keep the models loaded.
            if len(graph.phases()) > 1 or self._is_one_long_job(ranges):
                return self._by_refresh()
            keys = [key_of(stage) for stage in step.stages]
            return [
                dg.RunRequest(asset_selection=keys, tags=self._planner.tags(partitions))
                for partitions in ranges[: self._options.max_runs]
            ]

    def _is_one_long_job(self, ranges: list[list[str]]) -> bool:
        """Whether the stale shards exceed one run, and should go to a single `refresh` instead.

        A user who sets `shards_per_run` or `max_runs` wants separate runs, and gets them.
        """
        compute = self._graph.compute
        chosen = {"shards_per_run", "max_runs"} & {*compute.settings(), *self._options.settings()}
        long = sum(map(len, ranges)) > compute.shards_per_run
        return long and not chosen and not self._planner.active_runs()

    def _why_not(self, busy: list[str], given_up: list[str]) -> str:
        reasons = [f"{len(busy)} stale shard(s) are already queued or running."] if busy else []
        if given_up:
            reasons.append(
                f"{len(given_up)} shard(s), from {given_up[0]}, failed {self._options.attempts} "
                "times. They are tried again when their source or the pipeline file changes, or "
                "when you materialise them."
            )
        return " ".join(reasons)

    def _by_refresh(self) -> Answer:
        if self._planner.active_runs():
            return dg.SkipReason("Runs of this pipeline are queued or running.")
        refresh = names.asset_key(self._jobs.pipeline, "refresh")
        if (tags := self._planner.refresh_tags(self._options.attempts)) is None:
            return dg.SkipReason(
                f"The refresh failed {self._options.attempts} times. It is tried again when the "
                "source or the pipeline file changes, or when you materialise it."
            )
        return [dg.RunRequest(asset_selection=[refresh], tags=tags)]


def schedules(jobs: StageJobs, job: Any) -> list[dg.ScheduleDefinition]:
    if (options := jobs.pipeline.spec.schedule) is None:
        return []

    def tick(context: dg.ScheduleEvaluationContext) -> Iterator[dg.RunRequest | dg.SkipReason]:
        answer = _Tick(jobs, options, context.instance).answer()
        if isinstance(answer, dg.SkipReason):
            yield answer
        else:  # A schedule's keys need only differ within a tick. A sensor's would bar a retry.
            yield from (run.with_replaced_attrs(run_key=str(n)) for n, run in enumerate(answer))

    try:
        schedule = dg.ScheduleDefinition(
            name=names.identifier(jobs.pipeline, "schedule"),
            description=_DESCRIPTION,
            job=job,
            cron_schedule=options.cron,
            execution_timezone=options.timezone,
            execution_fn=tick,
            default_status=dg.DefaultScheduleStatus.RUNNING,
        )
    except dg.DagsterInvalidDefinitionError:
        raise PipelineError(
            f"{jobs.pipeline.file}, schedule.cron: {options.cron!r} is not a cron line. Write "
            "minute, hour, day, month and weekday, as in '0 3 * * *'."
        ) from None
    return [schedule]


def sensors(jobs: StageJobs, job: Any) -> list[dg.SensorDefinition]:
    if (options := jobs.pipeline.spec.sensor) is None:
        return []

    @dg.sensor(
        name=names.identifier(jobs.pipeline, "sensor"),
        description=_DESCRIPTION,
        job=job,
        minimum_interval_seconds=options.every_seconds,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def tick(context: dg.SensorEvaluationContext) -> Answer:
        return _Tick(jobs, options, context.instance).answer()

    return [tick]


def upkeep(pipeline: Pipeline) -> dg.SensorDefinition:
    """Return the sensor that adds the first partition and frees the GPU slots of killed runs."""

    @dg.sensor(
        name=names.identifier(pipeline, "upkeep"),
        description="Adds the first partition, without which Materialize all cannot start, and "
        "frees the GPU slots of runs that were killed. It launches nothing.",
        minimum_interval_seconds=_UPKEEP_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def tick(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        shards = str(names.partitions(pipeline).name)
        if not context.instance.has_dynamic_partition(shards, shard_name(0)):
            context.instance.add_dynamic_partitions(shards, [shard_name(0)])
        recovery.clear_dead_runs(context.instance)
        return dg.SkipReason("It launches nothing.")

    return tick


def _shape(graph: Graph) -> list[tuple[str, bool]]:
    return [(f"{graph.spec.name}/{s.name}", s.spans_shards) for s in graph.stages]
