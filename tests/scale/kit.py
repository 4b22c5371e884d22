"""A source of many Parquet files, and an encoder whose vectors a test can choose."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.kit.project import Project

_CODE = """
import numpy as np
from embedding_assets.plugins import TextEncoder

def vector(text):
    topic, _, variant = text.partition(" ")
    main, other = (np.random.default_rng(list(t.encode())).normal(size=32) for t in (topic, text))
    return main + 0.05 * bool(variant) * other

class Topics(TextEncoder):
    def encode(self, model, texts):
        return np.array([vector(text) for text in texts], "f4")
"""


def vector(text):
    """Texts with the same first word are near copies."""
    exec(_CODE, names := {})
    return np.float32(names["vector"](text))


class Files(Project):
    """`files` maps a file's name to its rows, each a key and a text."""

    def __init__(self, root, files, **sections):
        super().__init__(root)
        self.files, self._saved = files, {}
        self.write("topics.py", _CODE)
        self.save()
        source = {"kind": "table", "path": "in", "key": "id", "texts": {"t": "t"}}
        encoders = {"v": {"kind": "topics:Topics"}}
        self.configure(**{"source": source, "text_embeddings": encoders, **sections})

    def save(self):
        """Only the files that have changed are touched."""
        for name in self._saved.keys() - self.files.keys():
            (self / f"in/{name}.parquet").unlink()
        for name, rows in self.files.items():
            if self._saved.get(name) != rows:
                table = {"id": [k for k, _ in rows], "t": [t for _, t in rows]}
                schema = pa.schema(dict.fromkeys(table, pa.string()))
                pq.write_table(pa.table(table, schema), self.write(f"in/{name}.parquet", b""))
        self._saved = {name: list(rows) for name, rows in self.files.items()}
        return self


def numbered(files, rows):
    return {f: [(f"k{f}-{n}", f"topic{f}-{n}") for n in range(rows)] for f in range(files)}
