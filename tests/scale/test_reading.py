"""Reading in bounded memory: record batches, and images in Parquet in any order."""

from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedding_assets.api import batches
from embedding_assets.core import hashes
from embedding_assets.sources import parquet_reader
from embedding_assets.sources.tabular.columnar import ColumnarFile
from tests.kit.data import encoded, picture
from tests.safe.kit import WORDS, texts


def test_batches_stream_the_kept_samples_with_one_schema(project, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_ROWS", 3)
    rows = {f"k{n:02d}": {"t": "x" * n, "size": n if n < 15 else n + 0.5} for n in range(1, 21)}
    filters, splits = [{"kind": "text_length", "min": 3}], {"train": 0.6, "val": 0.4}
    texts(project, rows, text_embeddings=WORDS, filters=filters, splits=splits, shard_size=7).run()
    data = project.data()
    split_of = data.table().set_index("key")["split"]

    stream = data.batches(["w/t", "t", "size", "split"])
    assert stream.schema.types[1:4] == [pa.list_(pa.float32(), 32), pa.string(), pa.float64()]
    found = list(stream)
    assert max(map(len, found)) == 3
    assert pa.Table.from_batches(found).to_pylist() == [
        {"key": key, "w/t": [len(row["t"])] * 32, **row, "split": split_of[key]}
        for key, row in list(rows.items())[2:]
    ]
    val = data.batches([], split="val").read_all()["key"].to_pylist()
    assert val == [key for key in list(rows)[2:] if split_of[key] == "val"] != []
    with pytest.raises(KeyError, match="Did you mean 'size'"):
        data.batches(["sise"])


def test_shuffled_images_that_do_not_fit_in_memory_decode_each_row_group_once(project, monkeypatch):
    images = [picture(n, (8, 8)) for n in range(200)]
    table = pa.table(
        {"id": [f"{n:03d}" for n in range(200)], "image": [encoded(i, "PNG") for i in images]}
    )
    pq.write_table(table, project / "t.parquet", row_group_size=20)
    source = {"kind": "table", "path": "t.parquet", "key": "id", "images": {"image": "{image}"}}
    project.configure(source=source).run()
    monkeypatch.setattr(parquet_reader, "_MOST_BYTES", 1)
    train = project.data().torch(["image"])
    with mock.patch.object(
        ColumnarFile, "pieces", autospec=True, side_effect=ColumnarFile.pieces
    ) as decoded:
        for n in np.random.default_rng(0).permutation(200):
            np.testing.assert_array_equal(train[n]["image"].permute(1, 2, 0), images[n])
    assert decoded.call_count == 10


def test_hashes_are_found_in_groups_as_they_are_all_at_once(monkeypatch):
    values, others = np.random.default_rng(0).integers(-300, 300, (2, 400))
    expected = [others.tolist().index(value) if value in others else -1 for value in values]
    monkeypatch.setattr(hashes, "_MOST_IN_A_TABLE", 7)
    assert hashes.places_in(values, others).tolist() == expected
    assert hashes.among(values, others).tolist() == [place >= 0 for place in expected]
