"""Recipes: ready-made pipeline files for well-known jobs, which use only general options.

A recipe's `source:` shows the job's usual layout. An optional `<recipe>.<kind>.yaml` beside the
recipe holds the `source:` for another layout.

`init` follows three conventions in a recipe. It prints the `# Trainer flags:` or `# Trainer
command:` comment. Where a line ends in `# Or "{column}"`, it uses that template if the source
column leads to images. It puts an export named `<source's stem>_...` beside the source.
"""

import re
from importlib import resources

from embedding_assets.core.errors import PipelineError, unknown

SOURCE_BLOCK = re.compile(r"^source:\n(?: .*\n)+", re.MULTILINE)


def _files() -> dict[str, str]:
    entries = resources.files(__name__).iterdir()
    return {
        e.name.removesuffix(".yaml"): e.read_text("utf-8")
        for e in entries
        if e.name.endswith(".yaml")
    }


def names() -> list[str]:
    return sorted(name for name in _files() if "." not in name)


def text(name: str, source_kind: str | None = None) -> str:
    """Return a recipe's YAML, with the `source:` section for `source_kind` if there is one."""
    if name not in names():
        raise PipelineError(unknown("recipe", name, names()))
    files = _files()
    if source := files.get(f"{name}.{source_kind}"):
        return SOURCE_BLOCK.sub(lambda _: source, files[name], count=1)
    return files[name]
