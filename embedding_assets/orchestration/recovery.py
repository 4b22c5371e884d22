"""Finds and fails killed runs, which Dagster leaves STARTED with their GPU slots taken for ever.

A run on this host is checked by its process. A run on any other host is checked by its heartbeat.
"""

import json
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import dagster as dg
import psutil

from embedding_assets.orchestration import internals
from embedding_assets.orchestration.names import GPU_POOL, PROCESS_TAG
from embedding_assets.store.leases import this_host

_WATCH_SECONDS = 10.0
_EXPIRY_SECONDS = 90.0
"""How long a heartbeat is valid. It outlasts a busy database and a skew between hosts' clocks."""
WHOLE_RUN = ""
"""Replaces a step's key when this process drives the run, so that all steps die with the
process."""


def _start_since_boot(process: psutil.Process) -> float:
    """Return how long after boot a process started, to tell it from a later one with its id.

    Unlike a date, this number survives a change of the clock.
    """
    return round(process.create_time() - psutil.boot_time(), 1)


def signature(process: psutil.Process | None = None) -> dict[str, str]:
    """Return the run tag that identifies a process: its host, its id and when it started."""
    process = process or psutil.Process()
    return {PROCESS_TAG: json.dumps([this_host(), process.pid, _start_since_boot(process)])}


def sign(instance: dg.DagsterInstance, run: dg.DagsterRun) -> bool:
    """Tag a run with the process that drives it, if that is this process or an ancestor.

    Returns whether this process drives the run.
    """
    records = instance.get_records_for_run(
        run.run_id, of_type=dg.DagsterEventType.RUN_START
    ).records
    events = (record.event_log_entry.dagster_event for record in records)
    drivers = {event.pid for event in events if event}
    for process in (psutil.Process(), *psutil.Process().parents()):
        if process.pid in drivers and not signature(process).items() <= run.tags.items():
            instance.add_run_tags(run.run_id, signature(process))
    return os.getpid() in drivers


def _has_gone(pid: int, age: float) -> bool:
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE or abs(_start_since_boot(process) - age) > 2
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


def _heartbeat_key(run_id: str, step: str) -> str:
    return f"embedding_assets/heartbeat/{run_id}/{step}"


def _heartbeat_has_stopped(instance: dg.DagsterInstance, run: dg.DagsterRun) -> bool:
    """Whether the heartbeat of the run, or of a step that is still under way, has expired.

    A run with no heartbeat is not ours to judge. Nor is a run that outlived a step's process.
    """
    planned = run.step_keys_to_execute or ()
    steps = {_heartbeat_key(run.run_id, step): step for step in (WHOLE_RUN, *planned)}
    expiries = internals.read_values(instance, steps)
    silent = {steps[key] for key, at in expiries.items() if at and float(at) < time.time()}
    if not silent or WHOLE_RUN in silent:
        return bool(silent)
    return bool(silent & internals.steps_under_way(instance, run.run_id))


def _cause_of_death(instance: dg.DagsterInstance, run: dg.DagsterRun) -> str | None:
    host, pid, age = json.loads(run.tags.get(PROCESS_TAG, "[null, 0, 0]"))
    if host == this_host():
        return "The run's process was killed." if _has_gone(pid, age) else None
    if _heartbeat_has_stopped(instance, run):
        return "The run's heartbeat has stopped, so its process or its host has died."
    return None


def clear_dead_runs(instance: dg.DagsterInstance) -> None:
    """Fail the runs that have died, and free the slots of runs that have ended."""
    started = dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING])
    for run in instance.get_runs(started):
        if (cause := _cause_of_death(instance, run)) and not _has_ended(instance, run.run_id):
            instance.report_run_failed(run, f"{cause} Finished shards are kept.")
    holding, waiting = internals.claims(instance, GPU_POOL)
    for run_id in {*holding, *waiting}:
        if _has_ended(instance, run_id):
            internals.free_slots(instance, run_id)


def _has_ended(instance: dg.DagsterInstance, run_id: str) -> bool:
    run = instance.get_run_by_id(run_id)
    return run is None or run.is_finished


def _described(instance: dg.DagsterInstance, run_id: str) -> str:
    if (run := instance.get_run_by_id(run_id)) is None or PROCESS_TAG not in run.tags:
        return f"run {run_id}"
    host, pid, _ = json.loads(run.tags[PROCESS_TAG])
    return f"run {run_id} ({run.job_name}, process {pid} on {host.partition(' ')[0]})"


class Watch:
    """A background thread that sends a run's heartbeat and clears dead runs, until it is closed.

    It also says who holds the GPU pool while the run waits for a slot.
    """

    def __init__(
        self, instance: dg.DagsterInstance, run_id: str, step: str, say: Callable[[str], None]
    ) -> None:
        self._instance, self._run_id, self._say = instance, run_id, say
        self._key, self._holders = _heartbeat_key(run_id, step), set[str]()
        self._closed = threading.Event()
        self._beat()
        self._thread = threading.Thread(
            target=self._watch, name="embedding-assets-recovery", daemon=True
        )
        self._thread.start()

    def _beat(self) -> None:
        internals.write_value(self._instance, self._key, str(time.time() + _EXPIRY_SECONDS))

    def _watch(self) -> None:
        while not self._closed.wait(_WATCH_SECONDS):
            try:
                self._beat()
                self.look()
            except Exception:  # A busy database must not end the watch.
                logging.getLogger(__name__).debug("Could not look for dead runs.", exc_info=True)

    def look(self) -> None:
        clear_dead_runs(self._instance)
        holding, waiting = internals.claims(self._instance, GPU_POOL)
        holders = set(holding) - {self._run_id} if self._run_id in waiting else set()
        before, self._holders = self._holders, holders
        if holders and holders != before:
            named = " and ".join(_described(self._instance, run_id) for run_id in sorted(holders))
            self._say(
                f"Waiting for a slot in Dagster's pool `{GPU_POOL}`, held by {named}. The slot of "
                f"a killed embedding run is freed within {_EXPIRY_SECONDS + _WATCH_SECONDS:g} "
                "seconds. Free any other in the UI, under Deployment, Concurrency."
            )

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        with suppress(Exception):  # The run may go on with steps that are not ours.
            internals.write_value(self._instance, self._key, "")
