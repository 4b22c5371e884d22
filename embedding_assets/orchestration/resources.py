"""Defines the Dagster resources: `compute`, which people set, and the worker that does the work."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing

import dagster as dg
from pydantic import Field

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.core.memory import limit_arenas, rare_collections
from embedding_assets.execution.engine import Engine
from embedding_assets.execution.events import (
    Report,
    ignore_event,
)
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.model_time import ModelTime
from embedding_assets.execution.scheduler import engine_for
from embedding_assets.orchestration import recovery
from embedding_assets.pipeline.pipeline import Pipeline

WORKER = "embedding_assets_worker"
COMPUTE = "compute"


class ComputeResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Where and how fast the work runs. What is unset comes from the pipeline file's `compute`."""

    device: str | None = Field(None, description="auto, cpu, cuda, mps, or GPUs: cuda:0,cuda:2.")
    batch_size: int | None = Field(None, description="Items per batch. Unset, fit to the device.")
    workers: int | None = Field(None, description="Worker processes; on Ray, actors.")
    engine: str | None = Field(None, description="local or ray.")
    address: str | None = Field(None, description="Of a Ray cluster. Unset, Ray starts here.")
    gpus_per_worker: float | None = Field(None, description="On Ray: 1, a fraction, or 0.")


class RunResources:
    """The resource that keeps a run's graphs and engines, and so its models, from op to op."""

    def __init__(
        self, report: Report = ignore_event, scanned: bool = False, graph: Graph | None = None
    ) -> None:
        """Start with no engine. The command line passes a `graph` whose server may be starting."""
        self.scanned = scanned
        """Whether this process has just scanned the source, so that `refresh` need not."""
        self.report = report
        self.model_time = ModelTime()
        self.error: Exception | None = None
        """The original error of the last op that failed."""
        self._graphs: dict[str, Graph] = {graph.spec.name: graph} if graph else {}
        self._engines: dict[Graph, Engine] = {}
        self._open = ExitStack()
        self.watch: recovery.Watch | None = None

    def graph(self, pipeline: Pipeline, compute: ComputeResource | None = None) -> Graph:
        if pipeline.spec.name not in self._graphs:
            chosen = pipeline.spec.compute.overridden(**(compute.model_dump() if compute else {}))
            graph = self._open.enter_context(Graph(pipeline, chosen))
            self._graphs[pipeline.spec.name] = graph
        return self._graphs[pipeline.spec.name]

    def engine(self, graph: Graph) -> Engine:
        if graph not in self._engines:
            self._engines[graph] = engine_for(graph)
        return self._engines[graph]

    def release(self, graph: Graph) -> None:
        """Give back the GPU's memory, here and on Ray's workers."""
        if graph in self._engines:
            self._engines.pop(graph).close()

    def keep_watch(
        self,
        instance: dg.DagsterInstance,
        run: dg.DagsterRun,
        step: str | None,
        say: Callable[[str], None],
    ) -> None:
        """Tag the run with its process, start its heartbeat, and clear dead runs that may block it.

        With no `step`, the heartbeat starts only if this process drives the run.
        """
        if self.watch is None:
            step = recovery.WHOLE_RUN if recovery.sign(instance, run) else step
            if step is not None:
                watch = recovery.Watch(instance, run.run_id, step, say)
                self.watch = self._open.enter_context(closing(watch))
            recovery.clear_dead_runs(instance)

    def why_failed(self, result: dg.ExecuteInProcessResult) -> Exception:
        """Return the error to raise for a run of this process that did not succeed."""
        errors = (getattr(event.event_specific_data, "error", None) for event in result.all_events)
        error = next(filter(None, errors), None)
        while error is not None and error.cause is not None:
            error = error.cause
        if error is None or "Interrupt" in str(error.cls_name):
            cause = "was interrupted"
        else:
            cause = f"failed inside Dagster ({error.message.strip()})"
        return self.error or EmbeddingAssetsError(
            f"The run {result.run_id} {cause}. Run again; finished shards are kept."
        )

    def close(self) -> None:
        with self._open:
            for graph in list(self._engines):
                self.release(graph)


@dg.resource(description="Holds loaded models from one step to the next. It has no settings.")
def _worker(context: dg.InitResourceContext) -> Iterator[RunResources]:
    limit_arenas()
    with rare_collections(), closing(RunResources()) as worker:
        # The first step may be one that waits for the pool.
        if context.instance is not None and context.run is not None and context.log is not None:
            worker.keep_watch(context.instance, context.run, None, context.log.info)
        yield worker


# One object each, so that the definitions of several pipelines can be merged.
_COMPUTE_RESOURCE = ComputeResource.configure_at_launch()


def default_resources(compute_key: str) -> dict[str, object]:
    return {compute_key: _COMPUTE_RESOURCE, WORKER: _worker}
