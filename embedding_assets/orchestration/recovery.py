"""Runs that were killed. Dagster leaves such a run STARTED, and its GPU slot taken for ever."""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg
import psutil

from embedding_assets.orchestration.names import GPU_POOL, PROCESS_TAG
from embedding_assets.store.leases import this_host

_WATCH_SECONDS = 10


def _age_at_boot(process: psutil.Process) -> float:
    """Tells a process from a later one with its id. Unlike a date, it survives a clock change."""
    return round(process.create_time() - psutil.boot_time(), 1)


def signature(process: psutil.Process | None = None) -> dict[str, str]:
    process = process or psutil.Process()
    return {PROCESS_TAG: json.dumps([this_host(), process.pid, _age_at_boot(process)])}


def sign(instance: dg.DagsterInstance, run: dg.DagsterRun) -> None:
    """Tag a run with the process that drives it, if that is this one or one above it."""
    records = instance.get_records_for_run(
        run.run_id, of_type=dg.DagsterEventType.RUN_START
    ).records
    events = (record.event_log_entry.dagster_event for record in records)
    drivers = {event.pid for event in events if event}
    for process in (psutil.Process(), *psutil.Process().parents()):
        if process.pid in drivers and not signature(process).items() <= run.tags.items():
            instance.add_run_tags(run.run_id, signature(process))


def _has_died(run: dg.DagsterRun) -> bool:
    if PROCESS_TAG not in run.tags:
        return False
    host, pid, age = json.loads(run.tags[PROCESS_TAG])
    if host != this_host():
        return False
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE or abs(_age_at_boot(process) - age) > 2
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


def clear_dead_runs(instance: dg.DagsterInstance) -> None:
    """Fail this host's runs whose process has gone, and free the slots of runs that have ended."""
    started = dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING])
    for run in instance.get_runs(started):
        if _has_died(run) and not _has_ended(instance, run.run_id):
            instance.report_run_failed(
                run, "The run's process was killed. Finished shards are kept."
            )
    storage = instance.event_log_storage
    if storage.supports_global_concurrency_limits:
        for run_id in {
            step.run_id for step in storage.get_concurrency_info(GPU_POOL).pending_steps
        }:
            if _has_ended(instance, run_id):
                storage.free_concurrency_slots_for_run(run_id)


def _has_ended(instance: dg.DagsterInstance, run_id: str) -> bool:
    run = instance.get_run_by_id(run_id)
    return run is None or run.is_finished


@contextmanager
def watching(instance: dg.DagsterInstance) -> Iterator[None]:
    """Keep clearing, for a run that is already waiting when the slot's holder is killed."""
    stop = threading.Event()

    def watch() -> None:
        while not stop.wait(_WATCH_SECONDS):
            try:
                clear_dead_runs(instance)
            except Exception:  # A busy database must not end the watch.
                logging.getLogger(__name__).debug("Could not look for dead runs.", exc_info=True)

    thread = threading.Thread(target=watch, name="embedding-assets-recovery", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
