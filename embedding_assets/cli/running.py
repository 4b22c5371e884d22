"""`run`: through Dagster, unless it is a job of an array or there is nothing to build or record."""

from embedding_assets.compute.options import Compute
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.observer import Observer
from embedding_assets.execution.scheduler import Scheduler
from embedding_assets.execution.share import EVERYTHING, Share
from embedding_assets.orchestration import home
from embedding_assets.pipeline.pipeline import Pipeline


def bring_up_to_date(
    pipeline: Pipeline, compute: Compute, share: Share, observer: Observer
) -> None:
    with Graph(pipeline, compute) as graph:
        scheduler = Scheduler(graph, observer, share)
        # Starting Dagster takes longer than seeing that 100,000 samples are as they were.
        scanned = share.is_array_job or (share == EVERYTHING and home.has_marker(pipeline))
        if scanned:
            scheduler.scan()
            if share.is_array_job or home.is_recorded(graph, scheduler.freshness):
                scheduler.run()
                return
    from embedding_assets.orchestration.launch import refresh

    refresh(pipeline, compute, share.shards, observer, scanned)
    if share == EVERYTHING:
        with Graph(pipeline, compute) as graph:
            home.mark_as_recorded(graph)
