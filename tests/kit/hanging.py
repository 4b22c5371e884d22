"""An encoder that hangs on request, so that a run can be cancelled while it holds its model."""

import psutil

from tests.kit.dagster import wait_for

_CODE = """
import os, time
from pathlib import Path
from embedding_assets import plugins

class Hanging(plugins.TextEncoder):
    folder: str

    def encode(self, model, texts):
        if (hang := Path(self.folder, "hang")).exists():
            hang.write_text(str(os.getpid()))
            time.sleep(600)
        return [[len(text), 1.0] for text in texts]
"""


def with_a_hanging_encoder(photos, **sections):
    photos.write("hanging.py", _CODE)
    photos.spec["exports"]["filtered_shards"].pop("arrays")
    encoder = {"kind": "hanging:Hanging", "folder": str(photos.root)}
    return photos.configure(
        text_embeddings={"hanging": encoder},
        image_embeddings={},
        filters=[{"kind": "text_length", "min": 2}],
        **sections,
    )


def hung_process(photos):
    """Wait until the encoder hangs, which it does once a file `hang` is there."""
    process = psutil.Process(int(wait_for((photos / "hang").read_text, "the encoder")))
    (photos / "hang").unlink()
    return process


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
