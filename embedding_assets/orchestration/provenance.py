"""Writes and reads the data versions and code versions in Dagster's history."""

from collections.abc import Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import dagster as dg

from embedding_assets.core.digests import digest_file, digest_of
from embedding_assets.core.options import locate
from embedding_assets.encoders.checkpoints import files_in, model_files
from embedding_assets.execution.events import Outcome
from embedding_assets.execution.graph import Graph
from embedding_assets.orchestration import internals, names
from embedding_assets.orchestration.internals import CODE_VERSION, DATA_VERSION, Record
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.stages.base import WHOLE, Stage
from embedding_assets.stages.embed import EmbedStage
from embedding_assets.stages.select_dataset import DatasetSelectStage

CONTENT = "embedding_assets/version"
"""The tag for an unpartitioned asset's content version. Its data version may stay the same when the
content version changes."""
_SINCE = "embedding_assets/since"
"""The tag for the number of the event that first had this data version, if an earlier one did."""
_OTHER_CODE = "embedding_assets/other_code"
"""The tag for the number of the asset's last event with another code version. Shards that were not
recorded since that event are unsynced."""
_LARGEST_HASHED = 32 * 2**20


def range_tags(shards: list[str]) -> dict[str, str]:
    return {internals.RANGE_START: shards[0], internals.RANGE_END: shards[-1]}


def shards_of(run: dg.DagsterRun) -> range | None:
    """Return the shard numbers that a run covers, or None if the run is not partitioned."""
    ends = internals.RANGE_START, internals.RANGE_END
    first, last = (run.tags.get(tag, run.tags.get(internals.PARTITION)) for tag in ends)
    if first is None or last is None or not (first + last).isdigit():
        return None
    return range(int(first), int(last) + 1)


def key_of(stage: Stage) -> dg.AssetKey:
    return dg.AssetKey([stage.store.pipeline, *stage.name.split("/")])


def parents_of(pipeline: Pipeline, stage: Stage) -> list[dg.AssetKey]:
    """Return the keys of the assets that a stage depends on.

    The first stage depends on `refresh`, so that a run of both does not build a shard twice.
    """
    return [*map(key_of, stage.upstream)] or [names.asset_key(pipeline, "refresh")]


def code_version(pipeline: Pipeline, stage: Stage) -> str:
    """Return the asset's code version, a digest of the stage's options and its local model.

    When either changes, the UI shows the asset as unsynced after a reload.
    """
    others: list[object] = [] if stage.upstream else ["refresh"]
    if isinstance(stage, EmbedStage):
        folder = locate(pipeline.base, stage.options.model.replace("\\", "/"))
        others += _model_signature(folder, stage.options.folders())
    return digest_of(stage.settings(), *others)[:12]


def _model_signature(folder: Path, subfolders: list[str]) -> list[object]:
    """Return a signature for each file of a local model, and none for a hub model.

    Loading definitions must not read gigabytes, so a large file counts by its size and time.
    """

    def sign(path: Path) -> object:
        if not path.exists():  # A broken link, which the run will report.
            return None
        status = path.stat()
        small = status.st_size <= _LARGEST_HASHED
        return digest_file(path) if small else (status.st_size, int(status.st_mtime))

    return [(name, sign(folder / name)) for name in model_files(files_in(folder), subfolders)]


def latest(
    instance: dg.DagsterInstance, key: dg.AssetKey, shard: str | None = None
) -> Record | None:
    wanted = dg.AssetRecordsFilter(key, asset_partitions=[shard] if shard else None)
    for record in instance.fetch_materializations(wanted, limit=1).records:
        if record.asset_materialization is not None:
            tags = record.asset_materialization.tags or {}
            return Record(record.storage_id, record.timestamp, tags)
    return None


def latest_of_any_kind(instance: dg.DagsterInstance, key: dg.AssetKey) -> Record | None:
    """Return the latest materialization or else observation, as a user's asset may only be
    observed."""
    if (found := latest(instance, key)) is not None:
        return found
    for record in instance.fetch_observations(key, limit=1).records:
        if record.asset_observation is not None:
            return Record(record.storage_id, record.timestamp, record.asset_observation.tags)
    return None


_NEVER = Record(0, 0, {})


class Recorder:
    """Turns one step's outcomes into events. Each shard's outcomes must come in stage order."""

    def __init__(
        self, instance: Any, pipeline: Pipeline, run_tags: Mapping[str, str], followed: bool = False
    ) -> None:
        """Set up a recorder. In a process of its own, `instance` is the instance's reference.

        `followed` says that the caller goes on to build every shard that its work makes stale.
        """
        if not isinstance(instance, dg.DagsterInstance):
            instance = dg.DagsterInstance.from_ref(instance)
        self._instance, self._pipeline, self._followed = instance, pipeline, followed
        self._stage = Graph(pipeline).stage
        self._note = {"note": run_tags[names.RELOAD_TAG]} if names.RELOAD_TAG in run_tags else {}
        self._code_version = cache(partial(code_version, pipeline))
        self._parent = lru_cache(64)(partial(latest, instance))
        self._other_code = cache(self._last_with_other_code)

    def has(self, stage: Stage, outcome: Outcome, since: float = 0) -> bool:
        _, time, tags = latest(self._instance, key_of(stage), _shard(stage, outcome)) or _NEVER
        recorded = tags.get(CONTENT, tags.get(DATA_VERSION)), tags.get(CODE_VERSION)
        return recorded == (outcome.version, self._code_version(stage)) and time >= since

    def _last_with_other_code(self, stage: Stage) -> str:
        number, _, tags = latest(self._instance, key_of(stage)) or _NEVER
        same = tags.get(CODE_VERSION) == self._code_version(stage)
        return tags.get(_OTHER_CODE, "0") if same else str(number)

    def report(self, outcome: Outcome, metadata: dict[str, Any], *step: str) -> None:
        """Record an outcome now. `step` is the run's id, its job's name and the step's key."""
        internals.report_now(self._instance, self.materialization(outcome, metadata), *step)

    def materialization(self, outcome: Outcome, shown: dict[str, Any]) -> dg.AssetMaterialization:
        stage = self._stage(outcome.stage)
        parents: dict[dg.AssetKey, Record | None] = dict.fromkeys(parents_of(self._pipeline, stage))
        parents |= {key_of(p): self._parent(key_of(p), _shard(p, outcome)) for p in stage.upstream}
        tags = internals.provenance_tags(outcome.version, self._code_version(stage), parents)
        if not stage.spans_shards:
            tags[_OTHER_CODE] = self._other_code(stage)
        if isinstance(stage, DatasetSelectStage):
            # Dagster compares all shards with this one version, so a new one would make it record
            # every shard again, though few have new decisions.
            number, _, last = latest(self._instance, key_of(stage)) or _NEVER
            tags[CONTENT] = outcome.version
            same_options = last.get(CODE_VERSION) == tags[CODE_VERSION]
            if same_options and (self._followed or self.has(stage, outcome)):
                tags[DATA_VERSION], tags[_SINCE] = last[DATA_VERSION], last.get(_SINCE, str(number))
            elif number:  # The content alone could give a version that was kept for another.
                tags[DATA_VERSION] = digest_of(outcome.version, number)
        shown, shard = self._note | shown, _shard(stage, outcome)
        return dg.AssetMaterialization(key_of(stage), metadata=shown, partition=shard, tags=tags)


def _shard(stage: Stage, outcome: Outcome) -> str | None:
    return None if stage.spans_shards else outcome.partition


def has_failed(instance: dg.DagsterInstance, key: dg.AssetKey) -> bool:
    """Whether the UI shows an unpartitioned asset as failed."""
    run = internals.unfulfilled_run(instance, key)
    return run is not None and run.is_failure


def recorded_versions(
    instance: dg.DagsterInstance, pipeline: Pipeline, stage: Stage
) -> dict[str, str | None]:
    """Return each partition's version in Dagster's history.

    Partitions that the UI does not show green are left out: they failed, or were recorded with
    other options or before the last change to a parent that spans shards.
    """
    key = key_of(stage)
    number, _, tags = latest(instance, key) or _NEVER
    if tags.get(CODE_VERSION) != code_version(pipeline, stage):
        return {}
    parents = (latest(instance, key_of(p)) for p in stage.upstream if p.spans_shards)
    since = max((int(p.tags.get(_SINCE, p.number)) for p in parents if p), default=0)
    if stage.spans_shards:
        is_green = number > since and not has_failed(instance, key)
        return {WHOLE: tags.get(CONTENT, tags.get(DATA_VERSION))} if is_green else {}
    since = max(since, int(tags.get(_OTHER_CODE, 0)))
    versions = internals.versions_by_partition(instance, key, since)
    statuses = instance.get_status_by_partition(key, list(versions), names.partitions(pipeline))
    failed = {
        s for s, status in (statuses or {}).items() if status is dg.AssetPartitionStatus.FAILED
    }
    return {shard: version for shard, version in versions.items() if shard not in failed}
