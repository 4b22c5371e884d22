"""The code location for Dagster to load: `dagster dev -m embedding_assets.definitions`.

It holds the pipelines that `EMBEDDING_ASSETS_PIPELINES` names: files or folders of them, separated
as in `PATH`. When that is unset it holds the demo, whose files it writes to `./demo`.
"""

import os
from pathlib import Path

from embedding_assets.cli.demo import write_demo
from embedding_assets.orchestration.build import code_location
from embedding_assets.pipeline.loading import PIPELINES_VARIABLE, pipeline_files

_named = os.environ.get(PIPELINES_VARIABLE)
defs = code_location(pipeline_files(_named) if _named else [write_demo(Path("demo"))])
