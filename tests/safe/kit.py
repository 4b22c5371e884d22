"""Small pipelines with no model, or with one that counts letters."""

import json

import pytest

TABLE = {"kind": "table", "path": "t.jsonl", "key": "id", "texts": {"t": "t"}}
WORDS = {"w": {"kind": "words:Words"}}
TARS = {"tars": {"kind": "webdataset", "path": "tars"}}
HUB = {"hub": {"kind": "huggingface", "path": "hub"}}
_CODE = """
import os
import numpy as np
from embedding_assets.plugins import TextEncoder

class Words(TextEncoder):
    salt: int = 0

    def encode(self, model, texts):
        if (word := os.environ.get("WORDS_RAISES")) and any(word in text for text in texts):
            raise RuntimeError(word)
        shift = float(os.environ.get("WORDS_SHIFT", 0)) + self.salt
        return np.array([[len(text) + shift] * 32 for text in texts], "f4")
"""


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def texts(project, rows, **sections):
    """`rows` maps keys to texts, or to whole rows."""
    cells = ({"id": k, **(v if isinstance(v, dict) else {"t": v})} for k, v in rows.items())
    project.write("t.jsonl", lines(cells))
    project.write("words.py", _CODE)
    return project.configure(**{"source": TABLE, **sections})


def drafted(project, *arguments, **sections):
    """Configure the project with the source and the splits that `init` writes, and no model."""
    import yaml

    call = project.cli("init", *arguments, "--force")
    assert call.status == 0, call.err
    draft = yaml.safe_load(project.file.read_text())
    project.spec = {name: draft[name] for name in ("source", "splits") if name in draft}
    return project.configure(**sections)


def load_dataset(project, *arguments, **options):
    datasets = pytest.importorskip("datasets")
    return datasets.load_dataset(*map(str, arguments), cache_dir=project / "cache", **options)
