"""Dagster's internal tags for ranges and data versions. Tests hold what we rely on."""

from collections.abc import Mapping
from functools import cache, lru_cache, partial
from typing import Any

import dagster as dg

from embedding_assets.core.digests import digest_of
from embedding_assets.execution.observer import Outcome
from embedding_assets.stages.base import WHOLE, Stage
from embedding_assets.stages.select_dataset import DatasetSelectStage

_RANGE_START = "dagster/asset_partition_range_start"
_RANGE_END = "dagster/asset_partition_range_end"
_PARTITION = "dagster/partition"
_DATA_VERSION = "dagster/data_version"
_CODE_VERSION = "dagster/code_version"
_CONTENT = "embedding_assets/version"
"""Of a stage that spans shards, whose data version may stay when this changes."""
_SINCE = "embedding_assets/since"
"""The event that first had this data version, if it is an earlier one."""


def range_tags(shards: list[str]) -> dict[str, str]:
    return {_RANGE_START: shards[0], _RANGE_END: shards[-1]}


def shards_of(run: dg.DagsterRun) -> range | None:
    """The shard numbers that a run covers; None if it is not partitioned."""
    first, last = (
        run.tags.get(tag, run.tags.get(_PARTITION)) for tag in (_RANGE_START, _RANGE_END)
    )
    if first is None or last is None or not (first + last).isdigit():
        return None
    return range(int(first), int(last) + 1)


def key_of(stage: Stage) -> dg.AssetKey:
    return dg.AssetKey([stage.store.pipeline, *stage.name.split("/")])


def code_version(stage: Stage) -> str:
    """Changes with the stage's options, so that the UI shows it unsynced after a reload."""
    return digest_of(stage.settings())[:12]


def _latest(
    instance: dg.DagsterInstance, stage: Stage, shard: str | None = None
) -> tuple[int, Mapping[str, str]] | None:
    wanted = dg.AssetRecordsFilter(key_of(stage), asset_partitions=[shard] if shard else None)
    for record in instance.fetch_materializations(wanted, limit=1).records:
        if record.asset_materialization is not None:
            return record.storage_id, record.asset_materialization.tags or {}
    return None


class Recorder:
    """Makes one step's events, a shard's one after another."""

    def __init__(self, instance: dg.DagsterInstance, followed: bool) -> None:
        """`followed` says that whatever this step makes stale will be materialised next."""
        self._instance, self._followed = instance, followed
        self._code_version = cache(code_version)
        self._parent = lru_cache(64)(partial(_latest, instance))

    def has(self, stage: Stage, outcome: Outcome) -> bool:
        _, tags = _latest(self._instance, stage, _shard(stage, outcome)) or (0, {})
        recorded = tags.get(_CONTENT, tags.get(_DATA_VERSION)), tags.get(_CODE_VERSION)
        return recorded == (outcome.version, code_version(stage))

    def materialization(
        self, stage: Stage, outcome: Outcome, metadata: Mapping[str, Any]
    ) -> dg.AssetMaterialization:
        """Without its tags, Dagster's staleness follows time, not content."""
        tags = {
            _DATA_VERSION: outcome.version,
            _CODE_VERSION: self._code_version(stage),
            "dagster/data_version_is_user_provided": "true",
        }
        if isinstance(stage, DatasetSelectStage):
            # Dagster compares all shards with this one version, so a new one would make it record
            # every shard again, though few have new decisions.
            number, last = _latest(self._instance, stage) or (0, {})
            tags[_CONTENT] = outcome.version
            same_options = last.get(_CODE_VERSION) == tags[_CODE_VERSION]
            if same_options and (self._followed or self.has(stage, outcome)):
                tags[_DATA_VERSION], tags[_SINCE] = (
                    last[_DATA_VERSION],
                    last.get(_SINCE, str(number)),
                )
            elif number:  # The content alone could give a version that was kept for another.
                tags[_DATA_VERSION] = digest_of(outcome.version, number)
        for parent in stage.upstream:
            pointer, theirs = self._parent(parent, _shard(parent, outcome)) or ("NULL", {})
            name = key_of(parent).to_user_string()
            tags[f"dagster/input_event_pointer/{name}"] = str(pointer)
            tags[f"dagster/input_data_version/{name}"] = theirs.get(_DATA_VERSION, "INITIAL")
        shard = _shard(stage, outcome)
        return dg.AssetMaterialization(key_of(stage), metadata=metadata, partition=shard, tags=tags)


def _shard(stage: Stage, outcome: Outcome) -> str | None:
    return None if stage.spans_shards else outcome.partition


def unrecorded_result(key: dg.AssetKey) -> dg.MaterializeResult[None]:
    """Lets downstream steps run, and adds no event.

    With no result Dagster would skip them, and for a plain one it would record the whole range
    again under one data version. This mark says that the step has logged its own events.
    """
    return dg.MaterializeResult(asset_key=key, metadata={"__source_asset_observation__": True})


def recorded_versions(instance: dg.DagsterInstance, stage: Stage) -> dict[str, str | None]:
    """Each partition's version in Dagster's history. None if it was recorded with other options,
    or before the last change to a parent that spans shards, as it then shows as unsynced."""
    number, latest = _latest(instance, stage) or (0, {})
    if latest.get(_CODE_VERSION) != code_version(stage):
        return {}
    parents = (_latest(instance, parent) for parent in stage.upstream if parent.spans_shards)
    since = max((int(found[1].get(_SINCE, found[0])) for found in parents if found), default=0)
    if stage.spans_shards:
        return {WHOLE: latest.get(_CONTENT, latest.get(_DATA_VERSION))} if number > since else {}
    key, kind = key_of(stage), dg.DagsterEventType.ASSET_MATERIALIZATION
    tags = instance.event_log_storage.get_latest_tags_by_partition(
        key, kind, [_DATA_VERSION], after_cursor=since or None
    )
    return {shard: found.get(_DATA_VERSION) for shard, found in tags.items()}
