"""Exposes the Dagster Component, for use with `dg`.

Add it to a project with `dg scaffold defs embedding_assets.components.PipelineComponent`. `dg`
inspects every name in this module, so the module is kept apart from those that import torch.
"""

from embedding_assets.orchestration.component import PipelineComponent

__all__ = ["PipelineComponent"]
