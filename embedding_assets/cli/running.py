"""Runs a pipeline for the `run` command.

The work goes from here through Dagster's `refresh` asset, the scheduler, the engine and a worker,
to `execution.build_shard`. A job of an array, and a run with nothing to do, skip Dagster.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from embedding_assets.compute.options import Compute
from embedding_assets.execution.events import (
    Report,
)
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.scheduler import Scheduler
from embedding_assets.execution.share import EVERYTHING, Share
from embedding_assets.orchestration import home
from embedding_assets.pipeline.pipeline import Pipeline


@contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, so that a job that a cluster ends commits its finished rows."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def bring_up_to_date(
    pipeline: Pipeline, compute: Compute, share: Share, report: Report, retry_failed: bool = False
) -> None:
    """Build the stale shards through Dagster.

    Dagster is skipped for a job of an array, and when there is nothing to build or record.
    """
    with Graph(pipeline, compute) as graph:
        scheduler = Scheduler(graph, report, share)
        graph.expect_new_models()
        if retry_failed:
            scheduler.retry_failed()
        # Starting Dagster takes longer than seeing that 100,000 samples are as they were.
        scans_here = share.is_array_job or (share == EVERYTHING and home.has_marker(pipeline))
        if scans_here:
            scheduler.scan()
            if share.is_array_job or home.is_recorded(graph, scheduler.freshness):
                scheduler.run()
                return
        from embedding_assets.orchestration.launch import refresh

        refresh(graph, share.shards, report, scans_here)
        if share == EVERYTHING:
            home.mark_as_recorded(graph)
