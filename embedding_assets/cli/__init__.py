"""The command line, which parses arguments, calls the library and prints the results."""

import atexit
import gc
import os
import sys

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError, explain
from embedding_assets.core.memory import limit_arenas, rare_collections


@rare_collections()
def main() -> None:
    """Run the command line. Exits with 0 if done, 1 on failure, 2 for a wrong call or pipeline
    file."""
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
