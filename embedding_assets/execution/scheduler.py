"""Running the stages with no orchestrator: for job arrays, benchmarks and hosts without Dagster."""

from embedding_assets.execution.engines import Engine
from embedding_assets.execution.graph import Freshness, Graph, Observer
from embedding_assets.execution.plan import refuse_if_no_room
from embedding_assets.execution.share import ArrayJob
from embedding_assets.execution.summary import Summary, summarise
from embedding_assets.scan.scan import scan_source


def run_directly(
    graph: Graph, observer: Observer | None = None, job: ArrayJob | None = None
) -> Summary:
    """Scan, and bring every stage up to date.

    A `job` does only its own shards, and stops at a step that spans shards and is stale.
    """
    watcher, compute = observer or Observer(), graph.workspace.compute
    for warning in scan_source(graph.workspace, shared=job is not None).facts["warnings"]:
        watcher.warning(warning)
    graph.check_models()
    shards = job.pick(graph.store.shards()) if job else graph.store.shards()
    state = Freshness(graph)
    with Engine(graph) as engine:
        for number, phase in enumerate(graph.phases()):
            partitions = graph.partitions(phase[0]) if phase[0].spans_shards else shards
            stale = [
                partition
                for partition in partitions
                if not all(state.version(s, partition) for s in phase)
            ]
            if not stale:
                continue
            if job and phase[0].spans_shards:
                break
            refuse_if_no_room(graph, [] if number else stale)
            watcher.planned([stage.name for stage in phase], len(stale))
            # Alone, a shard goes through every stage while its images are still in a cache.
            step = compute.shards_per_run if compute.engine == "ray" else 1
            for start in range(0, len(stale), step):
                for stage in phase:
                    list(engine.update(stage, stale[start : start + step], watcher))
            state = Freshness(graph)
    summary = summarise(graph, shards, state)
    watcher.summarised(summary)
    if job is None:
        summary.refuse_if_nothing_succeeded()
    return summary
