"""Builds a pipeline's stage assets and checks, and the jobs that run them."""

from typing import Any

import dagster as dg

from embedding_assets.execution.graph import Graph
from embedding_assets.orchestration import names
from embedding_assets.orchestration.assets import stage_asset
from embedding_assets.orchestration.checks import dataset_checks
from embedding_assets.orchestration.provenance import key_of
from embedding_assets.orchestration.wiring import Wiring
from embedding_assets.pipeline.pipeline import Pipeline


def asset_job(pipeline: Pipeline, name: str, selection: dg.AssetSelection, description: str) -> Any:
    """Define a job that runs in one process, where a step costs 0.1 s and a model loads once."""
    return dg.define_asset_job(
        names.identifier(pipeline, name),
        selection,
        description=description,
        executor_def=dg.in_process_executor,
        run_tags={names.PIPELINE_TAG: pipeline.spec.name},
    )


class StageJobs:
    """Holds a pipeline's stage assets and checks, and defines jobs over them."""

    def __init__(self, wiring: Wiring) -> None:
        self.wiring, self.pipeline = wiring, wiring.pipeline
        self.graph = Graph(wiring.pipeline)
        """Gives only the shape of the assets. A run makes a graph of its own."""
        self.assets = [stage_asset(wiring, self.graph, stage) for stage in self.graph.stages]
        self.checks = dataset_checks(wiring, self.graph)

    def phase_job(self, number: int) -> Any:
        phase = self.graph.phases()[number]
        selection = dg.AssetSelection.assets(*map(key_of, phase))
        # The first phase is the whole graph unless a step spans shards.
        name = f"from_{phase[0].name}" if number else "shards"
        about = ", ".join(stage.name for stage in phase)
        about += "." if phase[0].spans_shards else ", over a range of shards."
        return asset_job(self.pipeline, name, selection, about)

    def checks_job(self) -> Any:
        selection = dg.AssetSelection.checks(*self.checks)
        return asset_job(self.pipeline, "checks", selection, "The checks over the whole dataset.")
