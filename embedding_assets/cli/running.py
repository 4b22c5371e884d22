"""The three ways that `run` goes: a job of an array, nothing to do, or a refresh in Dagster."""

from embedding_assets.compute.options import Compute
from embedding_assets.execution.graph import Freshness, Graph, Observer
from embedding_assets.execution.scheduler import run_directly
from embedding_assets.execution.share import ArrayJob
from embedding_assets.execution.summary import summarise
from embedding_assets.orchestration import home
from embedding_assets.pipeline.pipeline import Pipeline, Workspace
from embedding_assets.scan.signature import source_signature, unchanged_scan


def bring_up_to_date(
    pipeline: Pipeline, compute: Compute, part: ArrayJob | str | None, observer: Observer
) -> None:
    """`part` is a job of an array, or a range of shards."""
    with Graph(Workspace(pipeline, compute)) as graph:
        if isinstance(part, ArrayJob):
            run_directly(graph, observer, part)
            return
        if part is None and _nothing_to_do(graph, observer):
            return
    from embedding_assets.orchestration.launch import refresh

    refresh(pipeline, compute, part, observer)
    if part is None:
        with Graph(Workspace(pipeline, compute)) as graph:
            home.note_as_recorded(graph)


def _nothing_to_do(graph: Graph, observer: Observer) -> bool:
    """Starting Dagster takes longer than seeing that 100,000 samples are as they were."""
    if not home.may_be_recorded(graph) or not graph.store.check():
        return False
    state = Freshness(graph)
    if not home.is_recorded(graph, state):
        return False
    if (scan := unchanged_scan(graph.workspace, source_signature(graph.workspace))) is None:
        return False
    for warning in scan.facts["warnings"]:
        observer.warning(warning)
    summary = summarise(graph, state=state)
    observer.summarised(summary)
    summary.refuse_if_nothing_succeeded()
    return True
