"""Input past a limit is refused in bounded memory, and work below it grows as the input does."""

import gzip
import os
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedding_assets.core.errors import PipelineError
from embedding_assets.sources.tabular.columnar import ColumnarFile
from embedding_assets.store import fields
from tests.kit.data import encoded, picture
from tests.safe.kit import TABLE, WORDS, texts


def aliases():
    text = "&a0 [x, x, x, x, x, x, x, x, x]"
    for n in range(1, 10):
        text = f"&a{n} [{text}{f', *a{n - 1}' * 8}]"
    return text


@pytest.mark.parametrize(
    "value", ["[" * 1000 + "]" * 1000, "9" * 5000, aliases(), "&a [*a]"], ids=range(4)
)
def test_a_pipeline_file_past_a_limit_gives_one_line(project, value):
    project.write(
        "pipeline.yaml",
        f"name: a\nstore: b\nsource: {{kind: folder, path: c}}\nshard_size: {value}",
    )
    call = project.cli("plan", "pipeline.yaml")
    assert (call.status, call.err.count("\n"), "line 4" in call.err) == (2, 1, True)


def test_a_json_document_past_the_limit_is_refused_unread(project):
    project.write("t.json.gz", gzip.compress(b'[\n{"id": "a", "t": "' + b"a" * 5000 + b'"}\n]'))
    project.configure(source=TABLE | {"path": "t.json.gz"}, limits={"max_file_bytes": 1000})
    with pytest.raises(PipelineError, match="Save it as JSON Lines"):
        project.run()


def arrow_peak(monkeypatch):
    """Follows the memory that Arrow holds whenever a piece of a file has been read."""
    peak, start, pieces = [0], pa.total_allocated_bytes(), ColumnarFile.pieces

    def watched(*arguments):
        for piece in pieces(*arguments):
            peak[0] = max(peak[0], pa.total_allocated_bytes() - start)
            yield piece

    monkeypatch.setattr(ColumnarFile, "pieces", watched)
    return peak


def test_many_long_texts_in_a_tiny_parquet_file_fail_in_bounded_memory(project, monkeypatch):
    cells = pa.DictionaryArray.from_arrays([0] * 2048 + [1], ["a" * 200_000, "short"])
    table = pa.table({"id": list(map(str, range(2049))), "t": cells})
    pq.write_table(table, project / "t.parquet", store_schema=False)
    peak = arrow_peak(monkeypatch)
    project.configure(source=TABLE | {"path": "t.parquet"}, limits={"max_text_bytes": 1000})
    assert project.run()["reasons"] == {"text_too_long": 2048}
    assert 0 < peak[0] < 2048 * 200_000 / 3


def test_a_giant_row_group_takes_little_more_than_its_size(project, monkeypatch):
    images = [encoded(picture(0), "PNG") + os.urandom(50_000) for _ in range(1500)]
    pq.write_table(pa.table({"image": images}), project / "t.parquet", write_batch_size=64)
    peak = arrow_peak(monkeypatch)
    source = {"kind": "table", "path": "t.parquet", "images": {"image": "{image}"}}
    assert project.configure(source=source, compute={"workers": 1}).run()["kept"] == 1500
    assert 0 < peak[0] < 1.5 * sum(map(len, images))


def test_the_work_on_one_samples_captions_grows_as_their_number(project, monkeypatch):
    digest, calls = fields.digest_text, count()
    monkeypatch.setattr(fields, "digest_text", lambda text: (next(calls), digest(text))[1])
    rows, exports = (
        {"a": [f"caption {n}" for n in range(500)]},
        {"p": {"kind": "parquet", "path": "out"}},
    )
    texts(project, rows, text_embeddings=WORDS, exports=exports).run()
    assert project.cli("why", "pipeline.yaml", "a").status == 0
    assert 500 < next(calls) < 20 * 500
