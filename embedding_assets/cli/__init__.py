"""The command line: it parses, calls and prints."""

import atexit
import gc
import os
import sys

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError, explain
from embedding_assets.core.memory import limit_arenas, rare_collections


@rare_collections()
def main() -> None:
    """Exit status: 0 done, 1 the run failed, 2 the call or the pipeline file is wrong."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("LANCE_LOG", "error")  # It warns of every table that it creates.
    limit_arenas()
    atexit.register(gc.freeze)  # Or Python spends seconds on collecting torch as it exits.
    from embedding_assets.cli import looking, versions  # noqa: F401 - they add commands to `app`.
    from embedding_assets.cli.commands import app
    from embedding_assets.cli.terminal import print_error

    try:
        app(prog_name="embedding-assets")
    except (EmbeddingAssetsError, OSError) as error:
        print_error(explain(error) if isinstance(error, OSError) else error)
        sys.exit(2 if isinstance(error, PipelineError) else 1)
