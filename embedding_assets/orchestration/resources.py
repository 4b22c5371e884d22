"""The resources that ops use: `compute` for people to set, and the worker that does the work."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

import dagster as dg
from pydantic import Field

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.core.memory import limit_arenas, rare_collections
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.local_engine import LocalEngine
from embedding_assets.execution.model_time import ModelTime
from embedding_assets.execution.observer import Observer
from embedding_assets.execution.scheduler import engine_for
from embedding_assets.orchestration import recovery
from embedding_assets.pipeline.pipeline import Pipeline

WORKER = "embedding_assets_worker"
RESOURCE_KEYS = {"compute", WORKER}


class ComputeResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Where and how fast the work runs. What is unset comes from the pipeline file's `compute`."""

    device: str | None = Field(None, description="auto, cpu, cuda, cuda:N or mps.")
    batch_size: int | None = Field(None, description="Items per batch. Unset, fit to the device.")
    workers: int | None = Field(None, description="Cores to decode on; on Ray, actors.")
    engine: str | None = Field(None, description="local or ray.")
    address: str | None = Field(None, description="Of a Ray cluster. Unset, Ray starts here.")
    gpus_per_worker: float | None = Field(None, description="On Ray: 1, a fraction, or 0.")


class Worker:
    """The loaded models, which last from op to op and across the runs that a `refresh` starts."""

    def __init__(self, observer: Observer | None = None, scanned: bool = False) -> None:
        self.scanned = scanned
        """This process has just scanned the source, so `refresh` need not."""
        self.observer = observer or Observer()
        self.model_time = ModelTime()
        self.error: Exception | None = None
        """What ended the last op that failed, as it was raised."""
        self._graphs: dict[str, Graph] = {}
        self._engines: dict[Graph, LocalEngine] = {}
        self._open = ExitStack()
        self._watching = False

    def graph(self, pipeline: Pipeline, compute: ComputeResource | None = None) -> Graph:
        if pipeline.spec.name not in self._graphs:
            chosen = pipeline.spec.compute.overridden(**(compute.model_dump() if compute else {}))
            graph = self._open.enter_context(Graph(pipeline, chosen))
            self._graphs[pipeline.spec.name] = graph
        return self._graphs[pipeline.spec.name]

    def engine(self, graph: Graph) -> LocalEngine:
        if graph not in self._engines:
            self._engines[graph] = self._open.enter_context(closing(engine_for(graph)))
        return self._engines[graph]

    def begin(self, context: dg.OpExecutionContext) -> None:
        """Mark the run as this process's, and keep dead runs from holding it up."""
        recovery.sign(context.instance, context.run)
        recovery.clear_dead_runs(context.instance)
        if not self._watching:
            self._watching = True
            self._open.enter_context(recovery.watching(context.instance))

    def why_failed(self, result: dg.ExecuteInProcessResult) -> Exception:
        """What to raise for a run of this process that did not succeed."""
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
        self._open.close()


@dg.resource(description="Holds loaded models from one step to the next. It has no settings.")
def _worker() -> Iterator[Worker]:
    limit_arenas()
    with rare_collections(), closing(Worker()) as worker:
        yield worker


# One object each, so that the definitions of several pipelines can be merged.
DEFAULT_RESOURCES = {"compute": ComputeResource.configure_at_launch(), WORKER: _worker}
