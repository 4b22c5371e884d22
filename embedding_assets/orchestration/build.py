"""Turns one or several pipeline files into Dagster definitions."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import dagster as dg

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError, explain
from embedding_assets.orchestration import automation, names
from embedding_assets.orchestration.dataset import dataset_asset
from embedding_assets.orchestration.jobs import StageJobs, asset_job
from embedding_assets.orchestration.provenance import key_of
from embedding_assets.orchestration.refresh import refresh_asset, source_scan_asset
from embedding_assets.orchestration.resources import COMPUTE, WORKER, default_resources
from embedding_assets.orchestration.wiring import Wiring
from embedding_assets.pipeline.loading import load_pipeline
from embedding_assets.pipeline.pipeline import Pipeline

Dependency = str | Sequence[str] | dg.AssetKey | dg.AssetSpec | dg.AssetsDefinition | dg.SourceAsset


def build_definitions(
    pipeline_file: str | os.PathLike[str],
    *,
    deps: Iterable[Dependency] = (),
    resource_key: str = COMPUTE,
) -> dg.Definitions:
    """Return a pipeline's assets, checks, jobs and automation, to merge into your definitions.

    `deps` are your assets that write the source, or their keys, such as "raw/captions". The scan
    and `refresh` wait for them. `resource_key` names the resource that overrides the file's
    `compute:`; choose another if your project has a `compute` of its own. This function reads only
    the pipeline file and local model folders.
    """
    if resource_key in (WORKER, "io_manager") or not resource_key.isidentifier():
        raise PipelineError(
            f"{resource_key!r} cannot be the `resource_key`. Give a free name of letters, digits "
            "and underscores, such as 'embedding_compute'."
        )
    listed = [deps] if isinstance(deps, str | dg.AssetKey | dg.AssetsDefinition) else deps
    keys = dict.fromkeys(key for dep in listed for key in _keys_of(dep))
    return _definitions(Wiring(load_pipeline(pipeline_file), tuple(keys), resource_key))


def _keys_of(dep: Dependency) -> Iterable[dg.AssetKey]:
    if isinstance(dep, dg.AssetsDefinition):
        return sorted(dep.keys)
    return [
        dg.AssetKey.from_user_string(dep) if isinstance(dep, str) else dg.AssetDep(dep).asset_key
    ]


def refresh_job(pipeline: Pipeline) -> Any:
    selection = dg.AssetSelection.assets(names.asset_key(pipeline, "refresh"))
    return asset_job(pipeline, "refresh", selection, "Scans, then materialises whatever is stale.")


def _definitions(wiring: Wiring) -> dg.Definitions:
    pipeline, stages = wiring.pipeline, StageJobs(wiring)
    phases = stages.graph.phases()
    jobs = [refresh_job(pipeline), *map(stages.phase_job, range(len(phases))), stages.checks_job()]
    # A schedule has one job, and a tick asks either for shards or for a refresh.
    either = [names.asset_key(pipeline, "refresh"), *map(key_of, phases[0])]
    automatic = asset_job(
        pipeline,
        "automatic",
        dg.AssetSelection.assets(*either),
        "What the schedule and the sensor launch parts of. By hand, launch the refresh job.",
    )
    return dg.Definitions(
        assets=[
            source_scan_asset(wiring),
            refresh_asset(wiring),
            *stages.assets,
            dataset_asset(wiring, stages.graph),
        ],
        asset_checks=stages.checks,
        jobs=jobs,
        schedules=automation.schedules(stages, automatic),
        sensors=[*automation.sensors(stages, automatic), automation.upkeep(pipeline)],
        resources=default_resources(wiring.compute_key),
    )


def code_location(files: Iterable[Path]) -> dg.Definitions:
    """Return the merged definitions of several pipelines.

    A broken file becomes an asset that says what is wrong with the file.
    """
    parts, broken = [], []
    owners: dict[object, Path] = {}
    for file in files:
        try:
            pipeline = load_pipeline(file)
            _refuse_a_second_owner(pipeline, owners)
            parts.append(_definitions(Wiring(pipeline)))
        except (EmbeddingAssetsError, OSError) as error:
            broken.append((file, str(explain(error) if isinstance(error, OSError) else error)))
    if broken and not parts:
        raise PipelineError("\n".join(problem for _, problem in broken))
    notices: dict[str, dg.AssetsDefinition] = {}
    for file, problem in broken:
        logging.getLogger("embedding_assets").error("A pipeline was left out. %s", problem)
        name = re.sub(r"[^A-Za-z0-9]", "_", file.name)
        name += f"_{len(notices)}" if name in notices else ""
        notices[name] = _notice(name, file, problem)
    own = dg.Definitions(assets=list(notices.values()), executor=dg.in_process_executor)
    return dg.Definitions.merge(*parts, own)


def _refuse_a_second_owner(pipeline: Pipeline, owners: dict[object, Path]) -> None:
    claims = {"name": names.identifier(pipeline), "store": pipeline.store().root}
    for option, claim in claims.items():
        if claim in owners:
            raise PipelineError(
                f"{pipeline.file} has the same `{option}` as {owners[claim]}. Change one of them."
            )
    owners.update(dict.fromkeys(claims.values(), pipeline.file))


def _notice(name: str, file: Path, problem: str) -> dg.AssetsDefinition:
    @dg.asset(
        key=["broken_pipelines", name],
        group_name="broken_pipelines",
        description=f"{file.name} could not be loaded. Fix it, then reload the definitions."
        f"\n\n```\n{problem.replace('```', '` ` `')}\n```",
    )
    def notice() -> None:
        raise dg.Failure(problem, allow_retries=False)

    return notice
