"""Running `refresh` in this process, for our command line."""

import shutil
from contextlib import closing
from pathlib import Path

import dagster as dg
from dagster._core.instance.ref import InstanceRef

from embedding_assets.compute.options import Compute
from embedding_assets.core.errors import PipelineError
from embedding_assets.execution.observer import Observer
from embedding_assets.orchestration import names, recovery
from embedding_assets.orchestration.build import refresh_job
from embedding_assets.orchestration.home import prepare_home
from embedding_assets.orchestration.jobs import StageJobs
from embedding_assets.orchestration.refresh import refresh_asset
from embedding_assets.orchestration.resources import WORKER, ComputeResource, Worker
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.store import locks

_QUIET = {"console": {"config": {"log_level": "CRITICAL"}}}
# Capturing a step's output would take the terminal from the progress bars.
_NO_CAPTURE = {
    "compute_logs": {
        "module": "dagster._core.storage.noop_compute_log_manager",
        "class": "NoOpComputeLogManager",
    }
}
_MAKING = ".embedding-assets-making-history"


def _instance(home: Path) -> dg.DagsterInstance:
    """Dagster makes its databases in several steps, which must neither race nor stop half-way."""
    with locks.hold(home / ".embedding-assets.lock", setting="DAGSTER_HOME"):
        if (home / _MAKING).exists():  # Nothing was recorded yet, so nothing is lost.
            for name in ("history", "schedules"):
                shutil.rmtree(home / name, ignore_errors=True)
        if not (home / "history").exists() and not (home / "schedules").exists():
            (home / _MAKING).touch()
        try:
            reference = InstanceRef.from_dir(str(home), overrides=_NO_CAPTURE)
            instance = dg.DagsterInstance.from_ref(reference)
        except (dg.DagsterInvalidConfigError, dg.DagsterInvariantViolationError) as error:
            raise PipelineError(f"Fix {home / 'dagster.yaml'}: {error}") from None
        (home / _MAKING).unlink(missing_ok=True)
    return instance


def refresh(
    pipeline: Pipeline, compute: Compute, shards: str | None, observer: Observer, scanned: bool
) -> None:
    """Bring the pipeline up to date. What ends the run is raised as the core raised it."""
    with (
        _instance(prepare_home(pipeline)) as instance,
        closing(Worker(observer, scanned)) as worker,
    ):
        chosen = ComputeResource(**compute.model_dump(include=set(ComputeResource.model_fields)))
        asset, job = refresh_asset(StageJobs(pipeline)), refresh_job(pipeline)
        resources = {"compute": chosen, WORKER: worker}
        definitions = dg.Definitions([asset], jobs=[job], resources=resources)
        result = definitions.resolve_job_def(job.name).execute_in_process(
            {"ops": {asset.op.name: {"config": {"shards": shards}}}, "loggers": _QUIET},
            instance,
            raise_on_error=False,
            tags=recovery.signature() | {names.PIPELINE_TAG: pipeline.spec.name},
        )
        if not result.success:
            raise worker.why_failed(result)
