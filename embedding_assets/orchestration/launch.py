"""Runs the `refresh` asset in this process, for our command line."""

import logging
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path

import dagster as dg

from embedding_assets.core.errors import PipelineError
from embedding_assets.execution.events import (
    Notice,
    Report,
)
from embedding_assets.execution.graph import Graph
from embedding_assets.orchestration import internals, names, recovery
from embedding_assets.orchestration.build import refresh_job
from embedding_assets.orchestration.home import prepare_home
from embedding_assets.orchestration.refresh import refresh_asset
from embedding_assets.orchestration.resources import COMPUTE, WORKER, ComputeResource, RunResources
from embedding_assets.orchestration.wiring import Wiring
from embedding_assets.store import locks

_QUIET = {"console": {"config": {"log_level": "CRITICAL"}}}
_MAKING = ".embedding-assets-making-history"


def _instance(home: Path, report: Report) -> dg.DagsterInstance:
    """Open the home's Dagster instance under a lock, and clear away a half-made one.

    Dagster makes its databases in several steps, which must neither race nor stop half-way.
    """
    waiting = partial(report, Notice(f"Waiting for another job that is setting up {home}.", True))
    with locks.hold(home / ".embedding-assets.lock", waiting, setting="DAGSTER_HOME"):
        if (home / _MAKING).exists():  # Nothing was recorded yet, so nothing is lost.
            for name in internals.DATABASE_FOLDERS:
                shutil.rmtree(home / name, ignore_errors=True)
        if not any((home / name).exists() for name in internals.DATABASE_FOLDERS):
            (home / _MAKING).touch()
        try:
            # Capturing a step's output would take the terminal from the progress bars.
            instance = dg.DagsterInstance.local_temp(str(home), internals.NO_CAPTURE)
        except (dg.DagsterInvalidConfigError, dg.DagsterInvariantViolationError) as error:
            raise PipelineError(f"Fix {home / 'dagster.yaml'}: {error}") from None
        (home / _MAKING).unlink(missing_ok=True)
    return instance


def refresh(graph: Graph, shards: str | None, report: Report, scanned: bool) -> None:
    """Bring the pipeline up to date. A failed run raises the original error, not Dagster's."""
    pipeline, compute = graph.pipeline, graph.compute
    # It would print a traceback for a Ctrl-C that comes while Dagster closes a connection.
    logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)
    with (
        _instance(prepare_home(pipeline), report) as instance,
        closing(RunResources(report, scanned, graph)) as worker,
    ):
        chosen = ComputeResource(**compute.model_dump(include=set(ComputeResource.model_fields)))
        asset, job = refresh_asset(Wiring(pipeline)), refresh_job(pipeline)
        resources = {COMPUTE: chosen, WORKER: worker}
        definitions = dg.Definitions([asset], jobs=[job], resources=resources)
        result = definitions.resolve_job_def(job.name).execute_in_process(
            {"ops": {asset.op.name: {"config": {"shards": shards}}}, "loggers": _QUIET},
            instance,
            raise_on_error=False,
            tags=recovery.signature() | {names.PIPELINE_TAG: pipeline.spec.name},
        )
        if not result.success:
            raise worker.why_failed(result)
