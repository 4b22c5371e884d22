"""Every kind of export of arrays. A new kind fails here until `VARIANTS` says how to read it back.

`caption_files` never replaces a changed file, so its contract is in test_caption_files.py.
"""

import errno
import shutil

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.exports import EXPORT_KINDS
from embedding_assets.store.columns import ColumnReader
from tests.encoders.plain import assert_close
from tests.kit import reference
from tests.kit.data import csv_text, jpeg, read_tars
from tests.recipes.start import changed, stamps


def read_webdataset(out):
    return {key: sample["v.npy"] for key, sample in read_tars(out).items()}


def read_parquet(out):
    rows = [row for path in out.glob("*.parquet") for row in pq.read_table(path).to_pylist()]
    return {row["key"]: np.float32(row["v"]) for row in rows}


def read_huggingface(out):
    return read_parquet(out / "data")


def read_embeddings_h5(out):
    with h5py.File(out / "all.h5") as file:
        groups = [file[str(number)] for number in range(len(file))]
        return {group.attrs["key"]: group["v"][()] for group in groups}


def read_sample_h5(out):
    def first(path):
        with h5py.File(path) as file:
            return file["v_0"][0]

    return {path.stem: first(path) for path in out.glob("*.h5")}


def read_sample_arrays(out):
    loaders = {".npz": np.load, ".safetensors": load_file}
    return {p.stem: loaders[p.suffix](p)["v"] for p in out.iterdir() if p.suffix in loaders}


def read_kohya_cache(out):
    return {path.name[0]: np.load(path)["hidden_state"][0] for path in out.glob("*_x_te.npz")}


TARS = {"path": "out", "arrays": {"v.npy": "it/caption"}}
ARRAYS = {"arrays": {"v": "it/caption"}}
VARIANTS = {
    "webdataset": [
        (TARS | options, read_webdataset)
        for options in ({}, {"repack": 3}, {"repack": 3, "shuffle": True})
    ],
    "huggingface": [({"path": "out", "repack": 3, **ARRAYS}, read_huggingface)],
    "parquet": [({"path": "out", **ARRAYS}, read_parquet)],
    "embeddings_h5": [({"path": "out/all.h5", **ARRAYS}, read_embeddings_h5)],
    "sample_h5": [({"path": "out/{key}.h5", **ARRAYS}, read_sample_h5)],
    "sample_arrays": [
        ({"path": f"out/{{key}}.{extension}", **ARRAYS}, read_sample_arrays)
        for extension in ("npz", "safetensors")
    ],
    "kohya_cache": [({"text": "it/caption", "suffix": "x"}, read_kohya_cache)],
}
CASES = [
    pytest.param(({"kind": kind, **options}, read), id=f"{kind}-{number}")
    for kind in EXPORT_KINDS
    if kind not in ("caption_files", "lance", "musubi_cache", "csv")  # These have their own tests.
    for number, (options, read) in enumerate(VARIANTS[kind])
]


class Case:
    """Five samples in three shards. Their images lie in the export's folder, and are not ours."""

    def __init__(self, project, model, options, read):
        self.project, self._model, self._read = project, model, read
        self.out = project / "out"
        self.captions = {key: f"caption {key}" for key in "abcde"}
        for number, key in enumerate("abcdef"):
            project.write(f"out/{key}.jpg", jpeg(number))
        self._theirs = stamps(self.out)
        fields = {"images": {"image": "out/{id}.jpg"}, "texts": {"caption": "text"}}
        output = {"output": "tokens"} if "text" in options else {"pooling": "cls"}
        project.configure(
            source={"kind": "table", "path": "rows.csv", "key": "id", **fields},
            shard_size=2,
            text_embeddings={"it": {"model": model, **output}},
            exports={"export": dict(options)},
        )

    def run(self):
        rows = [{"id": key, "text": text} for key, text in self.captions.items()]
        self.project.write("rows.csv", csv_text(rows))
        self.project.configure().run()

    def files(self):
        return {name: stamp for name, stamp in stamps(self.out).items() if name not in self._theirs}

    def contents(self):
        return {name: (self.out / name).read_bytes() for name in self.files()}

    def check(self):
        """The export holds each captioned sample's first token, and nothing else was touched."""
        exported = self._read(self.out)
        assert exported.keys() == {key for key, text in self.captions.items() if text}
        for key, vector in exported.items():
            inputs = reference.tokenizer(self._model)(self.captions[key], return_tensors="pt")
            assert_close(vector, reference.model(self._model)(**inputs)[0][0, 0].numpy())
        assert self._theirs.items() <= stamps(self.out).items()
        assert not [name for name in self.files() if name.startswith(".")]


@pytest.fixture(params=CASES)
def case(request, project, models):
    return Case(project, models.bert, *request.param)


def test_it_follows_the_source_and_writes_only_what_changed(case):
    case.run()
    case.check()
    before = case.files()
    case.run()
    assert case.files() == before

    case.captions["c"] = "edited"
    case.run()
    case.check()
    assert len(changed(before, case.files())) == 1

    del case.captions["a"], case.captions["e"]  # The last shard is left empty.
    case.captions["d"] = ""
    case.run()
    case.check()
    case.captions |= {"f": "new", "a": "back"}
    case.run()
    case.check()


def test_a_deleted_or_cut_file_is_written_again_with_the_same_bytes(case):
    case.run()
    before = case.contents()
    for name, data in before.items():
        (case.out / name).write_bytes(data[: len(data) // 2])
    case.run()
    assert case.contents() == before
    (case.out / min(before)).unlink()
    case.run()
    assert case.contents() == before


def test_a_failure_while_writing_leaves_the_old_files_whole(case, monkeypatch):
    case.run()
    before, reads, read = case.contents(), [], ColumnReader.read

    def fail_at_the_second_sample(reader, item):
        arrays = read(reader, item)
        reads.extend([item] * ("text" not in arrays))
        if len(reads) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return arrays

    case.captions |= {"a": "edited", "b": "edited too"}
    with monkeypatch.context() as patch:
        patch.setattr(ColumnReader, "read", fail_at_the_second_sample)
        with pytest.raises((OSError, EmbeddingAssetsError), match=r"space"):
            case.run()
    assert case.contents() == before
    case.run()
    case.check()


def test_a_file_that_we_did_not_write_is_replaced_only_when_asked(case):
    case.run()
    shutil.rmtree(case.project / "store")
    name = min(case.files())
    (case.out / name).write_text("someone else's")
    with pytest.raises(PipelineError, match=f"{name}.*existing: replace"):
        case.run()
    assert (case.out / name).read_text() == "someone else's"

    case.project.spec["exports"]["export"]["existing"] = "replace"
    case.run()
    case.check()
