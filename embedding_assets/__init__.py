"""Precomputes embeddings, encoder caches and filtered shards, and recomputes only changed rows.

The public Python API is the names in `__all__`, the classes of `embedding_assets.plugins`, and
`embedding_assets.definitions` and `.components` for Dagster to load. The rest is private and may
change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError

if TYPE_CHECKING:
    from embedding_assets.api.dataset import open_dataset
    from embedding_assets.api.encoder import load_encoder
    from embedding_assets.orchestration.build import build_definitions

__all__ = [
    "EmbeddingAssetsError",
    "PipelineError",
    "build_definitions",
    "load_encoder",
    "open_dataset",
]

_HOMES = {
    "build_definitions": "orchestration.build",
    "load_encoder": "api.encoder",
    "open_dataset": "api.dataset",
}


def __getattr__(name: str) -> Any:
    """Import a public function on first use, so that reading results does not import Dagster."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
