"""A folder of uncaptioned images, with plugins in place of models."""

from tests.kit.data import jpeg

_PLUGIN = '''
from embedding_assets.plugins import Captioner


class Sizes(Captioner):
    """Names an image's size, and repeats the prompt for a wide one."""

    def generate(self, model, images, prompts):
        if any(image.width == 13 for image in images):
            raise ValueError("unlucky")
        return [
            f"{i.width} by {i.height}" + f" {p}" * (i.width > i.height) if i.width != 14 else " "
            for i, p in zip(images, prompts)
        ]
'''
_LETTERS = """
import numpy as np

from embedding_assets.plugins import TextEncoder


class Bytes(TextEncoder):
    def encode(self, model, texts):
        return np.array([list(text.encode().ljust(32)[:32]) for text in texts])
"""
SIZES = {"a": (20, 30), "b": (21, 30), "c": (40, 30), "d": (23, 30), "e": (50, 30)}
TEXTS = {
    "a": "20 by 30",
    "b": "21 by 30",
    "c": "40 by 30 wide",
    "d": "23 by 30",
    "e": "50 by 30 wide",
}


def make_album(project):
    """Five uncaptioned images in two shards, and a captioner whose texts a test can foretell."""
    project.write("sizes.py", _PLUGIN)
    project.write("letters.py", _LETTERS)
    for number, (stem, size) in enumerate(SIZES.items()):
        project.write(f"images/{stem}.jpg", jpeg(number, size))
    auto = {"kind": "sizes:Sizes", "prompt": "wide", "fallback_for": "caption"}
    return project.configure(
        source={"kind": "folder", "path": "images"},
        shard_size=3,
        generated_texts={"auto": auto},
        text_embeddings={"bytes": {"kind": "letters:Bytes"}},
        exports={"table": {"kind": "parquet", "path": "table", "arrays": {"v": "bytes/auto"}}},
    )


def ask(project, **options):
    project.spec["generated_texts"]["auto"] |= options
    return project.configure()


def texts(project, field="auto"):
    table = project.data().table()
    return dict(zip((key.removesuffix(".jpg") for key in table["key"]), table[field], strict=True))
