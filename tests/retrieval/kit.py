"""Documents of our own making, and a project that chunks and encodes them."""

import random
from importlib.util import find_spec

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedding_assets.chunks.options import Chunks
from embedding_assets.encoders import IMAGE_KINDS, TEXT_KINDS
from embedding_assets.exports import EXPORT_KINDS
from embedding_assets.sources import SOURCE_KINDS
from tests.kit.project import Project

needs_lance = pytest.mark.skipif(not find_spec("lance"), reason="It needs the extra `lance`.")
RAISED = [
    SOURCE_KINDS["documents"],
    Chunks,
    EXPORT_KINDS["lance"],
    TEXT_KINDS["precomputed"],
    IMAGE_KINDS["precomputed"],
]
"""The kinds whose code versions the tests of this folder raise."""
WORDS = ("ant", "bee", "cow", "deer", "eel", "fox", "goat", "hen", "ibis", "jay", "koala", "lamb")


def sentence(chance):
    return " ".join(chance.choices(WORDS, k=chance.randint(3, 6))).capitalize() + "."


def prose(seed, paragraphs=6):
    chance = random.Random(seed)
    each = (
        " ".join(sentence(chance) for _ in range(chance.randint(1, 4))) for _ in range(paragraphs)
    )
    return "\n\n".join(each) + "\n"


def pdf(*pages, encrypted=False):
    """Each page is a line of text."""
    kids = " ".join(f"{4 + 2 * n} 0 R" for n in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for number, text in enumerate(pages):
        stream = f"BT /F 12 Tf 50 700 Td ({text}) Tj ET"
        objects += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] /Contents {5 + 2 * number} 0 R "
            "/Resources << /Font << /F 3 0 R >> >> >>",
            f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream",
        ]
    file, offsets = "%PDF-1.4\n", ""
    for number, body in enumerate(objects, start=1):
        offsets += f"{len(file):010d} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    lock = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'1' * 64}> /U <{'2' * 64}> >>"
    size = len(objects) + 1
    trailer = f"<< /Size {size} /Root 1 0 R /ID [<00> <00>] {lock * encrypted} >>"
    table = f"xref\n0 {size}\n0000000000 65535 f \n{offsets}trailer\n{trailer}\n"
    return f"{file}{table}startxref\n{len(file)}\n%%EOF\n".encode()


def parquet_rows(folder):
    files = sorted(folder.rglob("*.parquet"))
    return pa.concat_tables(map(pq.read_table, files)).to_pylist()


class Documents(Project):
    """The tiny BERT has a token for each character, and reads 64 of them."""

    def __init__(self, root, models, count=5, **export):
        super().__init__(root)
        for number in range(count):
            self.write(f"docs/{number}.md", prose(number))
        export = {"kind": "parquet", "path": "out", "per": "passage", **export}
        self.configure(
            source={"kind": "documents", "path": "docs"},
            shard_size=2,
            chunks={"passage": {"field": "text", "tokenizer": models.bert, "max_tokens": 64}},
            text_embeddings={"it": {"model": models.bert, "pooling": "mean", "prefix": "p: "}},
            exports={"out": {"arrays": {"vector": "it/passage"}, **export}},
        )
