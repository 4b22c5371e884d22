"""Wraps everything that we use of Dagster beyond its documented interface.

`tests/dagster_use/test_internals.py` tests each behaviour, and fails if a release changes one.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Set
from contextlib import contextmanager
from typing import NamedTuple

import dagster as dg
from dagster._core.events import StepMaterializationData
from dagster._core.execution.plan.instance_concurrency_context import InstanceConcurrencyContext

RANGE_START = "dagster/asset_partition_range_start"
RANGE_END = "dagster/asset_partition_range_end"
PARTITION = "dagster/partition"
DATA_VERSION = "dagster/data_version"
CODE_VERSION = "dagster/code_version"

CONSTANT_VERSION = "INITIAL"
"""The data version that Dagster assumes for an asset that was never materialised. An asset that
always gives this version runs before its children, and never makes them unsynced."""

NO_CAPTURE = {
    "compute_logs": {
        "module": "dagster._core.storage.noop_compute_log_manager",
        "class": "NoOpComputeLogManager",
    }
}
"""Settings under which a step's output stays on the terminal."""
DATABASE_FOLDERS = "history", "schedules"
"""The folders that Dagster makes in a home when it first opens the home."""


class Record(NamedTuple):
    """One event of an asset in Dagster's history: its storage id, time and tags."""

    number: int
    time: float
    tags: Mapping[str, str]


def provenance_tags(
    data_version: str, code_version: str, parents: Mapping[dg.AssetKey, Record | None]
) -> dict[str, str]:
    """Return the tags that give the versions of an event that we log ourselves, and of its inputs.

    Without these tags, Dagster judges staleness by time and not by content.
    """
    tags = {
        DATA_VERSION: data_version,
        CODE_VERSION: code_version,
        "dagster/data_version_is_user_provided": "true",
    }
    for key, record in parents.items():
        version = record.tags.get(DATA_VERSION) if record else None
        tags[pointer_tag(key)] = str(record.number) if record else "NULL"
        tags[f"dagster/input_data_version/{key.to_user_string()}"] = version or CONSTANT_VERSION
    return tags


def pointer_tag(parent: dg.AssetKey) -> str:
    return f"dagster/input_event_pointer/{parent.to_user_string()}"


def unrecorded_result(key: dg.AssetKey) -> dg.MaterializeResult[None]:
    """Return a result that lets downstream steps run, and adds no event.

    With no result, Dagster would skip those steps, also after a graph-backed asset. With a plain
    result, it would record the whole range again under one data version.
    """
    return dg.MaterializeResult(asset_key=key, metadata={"__source_asset_observation__": True})


def versions_by_partition(
    instance: dg.DagsterInstance, key: dg.AssetKey, after: int
) -> dict[str, str | None]:
    """Return each partition's latest data version, in one query.

    Partitions with no event after the event number `after` are left out.
    """
    tags = instance.event_log_storage.get_latest_tags_by_partition(
        key, dg.DagsterEventType.ASSET_MATERIALIZATION, [DATA_VERSION], after_cursor=after or None
    )
    return {partition: found.get(DATA_VERSION) for partition, found in tags.items()}


def unfulfilled_run(instance: dg.DagsterInstance, key: dg.AssetKey) -> dg.DagsterRun | None:
    """Return the last run that was to materialise the asset, or None if that run has done so."""
    for record in instance.get_asset_records([key]):
        run_id, last = record.asset_entry.last_run_id, record.asset_entry.last_materialization
        if run_id and (last is None or last.run_id != run_id):
            return instance.get_run_by_id(run_id)
    return None


def assets_of_the_run(context: dg.OpExecutionContext) -> dict[dg.AssetKey, Set[dg.AssetKey]]:
    """Return the keys of the assets that the run executes, each with the keys of its parents."""
    layer = context.job_def.asset_layer
    return {key: layer.get(key).parent_keys for key in layer.executable_asset_keys}


def step_key(context: dg.OpExecutionContext) -> str:
    return context.get_step_execution_context().step.key


def report_now(
    instance: dg.DagsterInstance, event: dg.AssetMaterialization, run_id: str, job: str, step: str
) -> None:
    """Record an event of a step at once. `log_event` would hold it back until the step ends."""
    kind, data = dg.DagsterEventType.ASSET_MATERIALIZATION.value, StepMaterializationData(event)
    wrapped = dg.DagsterEvent(kind, job, event_specific_data=data, step_key=step)
    instance.report_dagster_event(wrapped, run_id)


def write_value(instance: dg.DagsterInstance, key: str, value: str) -> None:
    """Store a value in Dagster's database, where every host sees it.

    A run's tag is not used, as writing one could undo another process's change.
    """
    instance.daemon_cursor_storage.set_cursor_values({key: value})


def read_values(instance: dg.DagsterInstance, keys: Collection[str]) -> Mapping[str, str]:
    return instance.daemon_cursor_storage.get_cursor_values(set(keys))


def steps_under_way(instance: dg.DagsterInstance, run_id: str) -> set[str]:
    steps = instance.get_run_step_stats(run_id)
    return {step.step_key for step in steps if step.start_time and not step.end_time}


class Claims(NamedTuple):
    """The ids of the runs that hold a slot of a concurrency pool, and of those that wait for
    one."""

    holding: list[str]
    waiting: list[str]


def claims(instance: dg.DagsterInstance, pool: str) -> Claims:
    storage, found = instance.event_log_storage, Claims([], [])
    if storage.supports_global_concurrency_limits:
        for step in storage.get_concurrency_info(pool).pending_steps:
            (found.holding if step.assigned_timestamp else found.waiting).append(step.run_id)
    return found


def free_slots(instance: dg.DagsterInstance, run_id: str) -> None:
    instance.event_log_storage.free_concurrency_slots_for_run(run_id)


@contextmanager
def slot(context: dg.OpExecutionContext, pool: str, wait: Callable[[], None]) -> Iterator[None]:
    """Hold a slot as an executor does for a pooled step. `wait` is called until there is one."""
    step = step_key(context)
    with InstanceConcurrencyContext(context.instance, context.run) as slots:
        try:
            while not slots.claim(pool, step):
                wait()
            yield
        finally:
            slots.free_step(step)
