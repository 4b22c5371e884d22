"""The Dagster Component: `dg scaffold defs embedding_assets.components.PipelineComponent`.

`dg` looks at every name in this module, so it is apart from those that import torch.
"""

from embedding_assets.orchestration.component import PipelineComponent

__all__ = ["PipelineComponent"]
