"""Running the stages with no orchestrator: for job arrays, benchmarks and hosts without Dagster."""

from collections.abc import Callable

from embedding_assets.stages.graph import Freshness, Graph, Observer
from embedding_assets.stages.plan import refuse_if_no_room
from embedding_assets.stages.scan import scan_source
from embedding_assets.stages.summary import Summary, summarise


def run_directly(
    graph: Graph, observer: Observer | None = None, takes: Callable[[str], bool] | None = None
) -> Summary:
    """Scan, and bring every stage up to date.

    With `takes`, only the shards that it accepts, and none of the steps that span all shards.
    """
    watcher = observer or Observer()
    for warning in scan_source(graph.workspace).facts["warnings"]:
        watcher.warning(warning)
    graph.check_models()
    shards = list(filter(takes, graph.store.shards()))
    state = Freshness(graph)
    for number, phase in enumerate(graph.phases()[: None if takes is None else 1]):
        units = graph.units(phase[0]) if number else shards
        if stale := [u for u in units if not all(state.version(stage, u) for stage in phase)]:
            refuse_if_no_room(graph, [] if number else stale)
            watcher.planned([stage.name for stage in phase], len(stale))
            for unit in stale:
                for stage in phase:
                    graph.update(stage, unit, watcher)
            state = Freshness(graph)
    summary = summarise(graph, shards, state)
    watcher.summarised(summary)
    if takes is None:
        summary.refuse_if_nothing_succeeded()
    return summary
