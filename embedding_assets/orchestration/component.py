"""Offers a pipeline as a Dagster Component, for `dg scaffold defs` and `defs.yaml`."""

import os
from pathlib import Path

import dagster as dg
from pydantic import BaseModel, Field

from embedding_assets.orchestration.build import build_definitions
from embedding_assets.pipeline.loading import load_pipeline


class _Parameters(BaseModel):
    pipeline: str = Field(description="The pipeline file, as `embedding-assets init` writes it.")


class _Scaffolder(dg.Scaffolder[_Parameters]):
    @classmethod
    def get_scaffold_params(cls) -> type[_Parameters]:
        return _Parameters

    def scaffold(self, request: dg.ScaffoldRequest[_Parameters]) -> None:
        file = Path(request.project_root or "", request.params.pipeline)
        load_pipeline(file)
        folder = request.target_path.parent if request.append else request.target_path
        relative = Path(os.path.relpath(file, folder)).as_posix()
        dg.scaffold_component(request, {"pipeline": relative, "deps": []})


@dg.scaffold_with(_Scaffolder)
class PipelineComponent(dg.Component, dg.Model, dg.Resolvable):
    """The assets, checks, jobs and automation of one embedding-assets pipeline file."""

    pipeline: str = Field(description="The pipeline file, relative to this defs.yaml.")
    deps: list[str] = Field([], description="The keys of the assets that write its source.")
    resource_key: str = Field(
        "embedding_assets_compute", description="Of the resource that overrides its `compute:`."
    )

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        folder = context.path if context.path.is_dir() else context.path.parent
        file = os.path.normpath(folder / self.pipeline)
        return build_definitions(file, deps=self.deps, resource_key=self.resource_key)
