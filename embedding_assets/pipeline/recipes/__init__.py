"""Pipeline files for well-known jobs, made only of general options.

A recipe's `source:` shows the job's usual layout. `<recipe>.<kind>.yaml` beside it, where there is
one, holds the `source:` for another layout.

`init` prints a recipe's `# Trainer flags:` or `# Trainer command:` comment.
 Where a line ends in `# Or "{column}"`, it
takes that template if the table's column leads to images. An export named `<source's stem>_...`
goes beside the source.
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
    """The recipe's file, with its `source:` for `source_kind` if it has one."""
    if name not in names():
        raise PipelineError(unknown("recipe", name, names()))
    files = _files()
    if source := files.get(f"{name}.{source_kind}"):
        return SOURCE_BLOCK.sub(lambda _: source, files[name], count=1)
    return files[name]
