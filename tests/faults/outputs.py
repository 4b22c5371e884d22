"""A pipeline with every kind of export, and all that can be seen of it from outside."""

import shutil
from copy import deepcopy
from pathlib import Path

from embedding_assets.store.marker import MARKER
from tests.kit.project import Photos


class Everything(Photos):
    """Six samples in two shards, through two encoders, into six exports."""

    def __init__(self, root, models):
        super().__init__(root, models, count=6)
        arrays = {"dino": "dino/image"}
        tars = {"kind": "webdataset", "arrays": {"dino.npy": "dino/image"}}
        self.configure(
            text_embeddings={"bert": {"model": models.bert, "output": "tokens"}},
            image_embeddings={"dino": {"model": models.dino}},
            filters=[],
            exports={
                "tars": tars | {"path": "out/tars"},
                "vectors": {"kind": "parquet", "path": "out/vectors", "arrays": arrays},
                "each": {"kind": "sample_h5", "path": "out/each/{id}/a.h5", "arrays": arrays},
                "kohya": {"kind": "kohya_cache", "text": "bert/caption", "suffix": "lumina"},
                "repacked": tars | {"path": "out/repacked", "repack": 4},
                "one": {"kind": "embeddings_h5", "path": "out/one/all.h5", "arrays": arrays},
            },
        )

    def edit(self):
        """A change of each kind: a caption, a deleted row, and new rows that open a shard."""
        self.edit_caption("0001", "another caption")
        del self.rows[2]
        self.add(2)


def copy_of(project, root):
    copy = object.__new__(type(project))
    copy.__dict__.update(deepcopy(project.__dict__), root=shutil.copytree(project.root, root))
    return copy


def contents(folder):
    """Each file's bytes, hidden ones included, and None for each folder."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def exported(project):
    """All that is outside the store."""
    ours = ("store", "dagster_home", "pipeline.yaml")
    return {
        name: data for name, data in contents(project.root).items() if not name.startswith(ours)
    }


def results(project):
    """The exports' bytes, the table, and every kept sample's arrays."""
    data = project.data()
    table = data.table()
    kept = table["key"][table["status"] == "kept"]
    arrays = {(key, c): data.get(key, c).tobytes() for key in kept for c in data.columns}
    return exported(project), table.to_json(), arrays


def strays(project):
    """What the store holds beyond its data files, marker and locks."""
    store = project.graph().store
    root = Path(store.root)
    known = {*map(Path, store.own_files()), root / MARKER, *root.glob("locks/*")}
    files = {path for path in root.rglob("*") if path.is_file()}
    return sorted((files - known) | set(root.glob("jobs/*")))
