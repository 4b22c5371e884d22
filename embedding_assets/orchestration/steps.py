"""Helpers for every op: they turn our errors into Dagster's, log progress and hold the GPU."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg

from embedding_assets.core.errors import EmbeddingAssetsError, explain, is_transient
from embedding_assets.execution.events import (
    Event,
    Notice,
    Progress,
)
from embedding_assets.execution.graph import Graph
from embedding_assets.orchestration import internals, names
from embedding_assets.orchestration.resources import WORKER, ComputeResource, RunResources
from embedding_assets.pipeline.pipeline import Pipeline

_RETRIES = 3
_LOG_SECONDS = 15.0
_POLL_SECONDS = 1.0


def worker_of(context: dg.OpExecutionContext) -> RunResources:
    worker: RunResources = getattr(context.resources, WORKER)
    return worker


def compute_of(context: dg.OpExecutionContext) -> ComputeResource:
    (key,) = context.op_def.required_resource_keys - {WORKER, "io_manager"}
    compute: ComputeResource = getattr(context.resources, key)
    return compute


def begin(context: dg.OpExecutionContext) -> None:
    """Start the run's heartbeat and the watch for dead runs, unless they have started."""
    log, step = RunLog(context), internals.step_key(context)
    worker_of(context).keep_watch(
        context.instance, context.run, step, lambda s: log(Notice(s, True))
    )


@contextmanager
def holding_the_gpu(context: dg.OpExecutionContext, graph: Graph) -> Iterator[None]:
    """Hold a slot of the GPU pool, for a step that has begun and is in no pool.

    The step's models are unloaded before the slot is freed.
    """
    worker = worker_of(context)

    def wait() -> None:
        if worker.watch is not None:
            worker.watch.look()
        time.sleep(_POLL_SECONDS)

    with internals.slot(context, names.GPU_POOL, wait):
        try:
            yield
        finally:
            worker.release(graph)


@contextmanager
def working_on(context: dg.OpExecutionContext, pipeline: Pipeline) -> Iterator[Graph]:
    """Yield the pipeline's graph, and turn the block's errors into Dagster's.

    A transient error is retried. A fault that the user must fix fails the step at once.
    """
    worker = worker_of(context)
    try:
        yield worker.graph(pipeline, compute_of(context))
    except OSError as error:
        if is_transient(error) and context.retry_number < _RETRIES:
            context.log.warning("A transient error, to be tried again: %s", error)
            raise dg.RetryRequested(_RETRIES, seconds_to_wait=2**context.retry_number) from error
        worker.error = explain(error)
        raise dg.Failure(str(worker.error), allow_retries=False) from error
    except EmbeddingAssetsError as error:
        worker.error = error
        raise dg.Failure(str(error), allow_retries=False) from None
    except Exception as error:
        worker.error = error
        raise


class RunLog:
    """Writes some of a run's events to its log, and passes all of them on."""

    def __init__(self, context: dg.OpExecutionContext) -> None:
        self._log, self._worker, self._logged = context.log, worker_of(context), time.monotonic()
        self._warned: set[str] = set()

    def __call__(self, event: Event) -> None:
        self._worker.report(event)
        self._worker.model_time.add(event)
        match event:
            case Progress() if time.monotonic() - self._logged >= _LOG_SECONDS:
                self._logged = time.monotonic()
                self._log.info(str(event))
            case Notice(message, is_wait=True):
                self._log.info(message)
            case Notice(message) if message not in self._warned:
                self._warned.add(message)
                self._log.warning("%s", message)
