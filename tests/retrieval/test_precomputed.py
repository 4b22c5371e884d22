"""Vectors that were computed elsewhere, and searching by keys, vectors and neighbours."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedding_assets.api import nearest, search
from embedding_assets.core.errors import PipelineError
from tests.kit import reference
from tests.kit.data import csv_text, jpeg
from tests.kit.project import computed
from tests.retrieval.kit import RAISED, Documents, parquet_rows

SOURCE = {"kind": "table", "path": "rows.parquet", "key": "id", "texts": {"text": "text"}}


def vectors(count, width=8, seed=0):
    return np.random.default_rng(seed).normal(size=(count, width)).astype(np.float32)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def with_rows(project, cells, **columns):
    """Every row has the same text, so that only its key tells its vector."""
    keys = [f"{n:03d}" for n in range(len(cells))]
    table = pa.table({"id": keys, "text": ["same"] * len(cells), "embedding": cells, **columns})
    pq.write_table(table, project / "rows.parquet")
    if not project.spec:
        encoder = {"kind": "precomputed", "column": "embedding"}
        project.configure(source=SOURCE, shard_size=7, text_embeddings={"v": encoder})
    return project


def test_a_column_of_vectors_is_stored_filtered_and_exported_like_any_other(project):
    given = vectors(20)
    given[9] = given[2] + 0.001
    with_rows(project, list(given)).configure(
        filters=[{"kind": "duplicates", "column": "v/text"}],
        exports={"out": {"kind": "parquet", "path": "out"}},
    )
    assert (
        computed(project.plan()) == computed(project.cli("run", "--json").json()) == {"v/text": 20}
    )
    assert project.outcomes()["009"] == ("filtered", "duplicates: near copy of 002")
    assert np.array_equal(
        [r["v_text"] for r in parquet_rows(project / "out")], np.delete(given, 9, 0)
    )

    given[9] = -given[9]
    with_rows(project, list(given))
    assert computed(project.plan()) == computed(project.run()) == {"v/text": 1}
    assert project.cli("diff", "--json").json()["added"] == ["009"]
    assert (
        project.cli("gc").status
        == project.cli("verify").status
        == project.cli("report").status
        == 0
    )
    assert np.array_equal(project.data().matrix("v/text")[1], given)
    assert "set `model` on their encoder" in project.cli("search", "a cat").err


def test_a_bad_vector_fails_alone_and_printed_ones_are_read(project):
    cells = [
        "[1, 2, 3, 4]",
        "[0.5, 1e-3, -2]",
        "[ 1.5  2.\n 3. ]",
        "",
        "[1. ... 3.]",
        "[1, nan, 2]",
        "[1, 2, 3]",
    ]
    project.write(
        "rows.csv", csv_text([{"id": n, "text": "t", "embedding": c} for n, c in enumerate(cells)])
    )
    encoder = {"kind": "precomputed", "column": "embedding"}
    project.configure(source=SOURCE | {"path": "rows.csv"}, text_embeddings={"v": encoder}).run()
    codes = [reason.split(":")[0] for _, reason in project.outcomes().values()]
    assert codes == ["bad_vector", "", "", "vector_missing", "bad_vector", "not_finite", ""]
    assert np.array_equal(
        project.data().matrix("v/text")[1], np.float32([[0.5, 1e-3, -2], [1.5, 2, 3], [1, 2, 3]])
    )


@pytest.mark.parametrize("kind", RAISED[3:])
def test_npy_files_are_matched_by_key_and_their_model_encodes_queries(
    project, models, monkeypatch, kind
):
    project.write("0.jpg", jpeg(0))
    project.write(
        "rows.csv", csv_text([{"id": key, "text": "t", "file": "0.jpg"} for key in "abcd"])
    )
    cat, photo = (
        reference.text_vector(models.clip, "a cat"),
        reference.image_vector(models.clip, project / "0.jpg"),
    )
    given = np.stack([photo, -cat, cat])
    (project / "npy").mkdir()
    for name, rows, keys in (("2", given[:1], "\ufeffc\r\n"), ("10", given[1:], "a\nb")):
        np.save(project / f"npy/{name}.npy", rows)
        project.write(f"keys/{name}.txt", keys)
    encoder = {"kind": "precomputed", "files": "npy", "keys": "keys/*.txt", "model": models.clip}
    source = SOURCE | {"path": "rows.csv", "images": {"image": "{file}"}}
    project.configure(source=source, **{f"{kind.modality}_embeddings": {"v": encoder}}).run()

    data, column = project.data(), f"v/{kind.modality}"
    assert np.array_equal(data.matrix(column)[1], given[[1, 2, 0]])
    assert project.outcomes()["d"][1].startswith("vector_missing")
    assert (data.search("a cat")["key"][0], data.search(image=project / "0.jpg")["key"][0]) == (
        "b",
        "c",
    )

    np.save(project / "npy/2.npy", 2 * given[:1])
    assert computed(project.run()) == {column: 1}
    monkeypatch.setattr(kind, "code_version", 2)
    assert computed(project.run()) == {column: 3}
    project.write("keys/10.txt", "a\n")
    with pytest.raises(PipelineError, match="one row of numbers for each key"):
        project.run()


def test_init_finds_an_embedding_column_and_clip_retrievals_output(project):
    given = vectors(5)
    pq.write_table(
        pa.table({"id": list("abcde"), "embedding": list(given), "box": [[0.5] * 4] * 5}),
        project / "t.parquet",
    )
    assert "vectors: embedding, as they are" in project.cli("init", "t.parquet").out
    project.run()
    assert np.array_equal(project.data().matrix("embedding/caption")[1], given)

    for number, rows in enumerate((slice(0, 2), slice(2, 5))):
        for name, sign in (("img_emb", 1), ("text_emb", -1)):
            np.save(
                project.write(f"clip/{name}/{name}_{number}.npy", ""),
                (sign * given[rows]).astype(np.float16),
            )
        table = pa.table(
            {"image_path": list("vwxyz")[rows], "caption": ["a", "", "c", "c", "e"][rows]}
        )
        pq.write_table(table, project.write(f"clip/metadata/metadata_{number}.parquet", ""))
    other = type(project)(project / "other")
    assert "clip-retrieval" in other.cli("init", "../clip").out
    other.run()
    assert other.data().matrix("img_emb/caption")[0] == list("vwxyz")
    assert np.array_equal(other.data().matrix("text_emb/caption")[1], -given.astype(np.float16))


@pytest.fixture
def searched(project, monkeypatch):
    """Forty samples, of which every fifth is filtered. The blocks of work are made tiny."""
    monkeypatch.setattr(search, "_QUERY_BYTES_AT_ONCE", 300)
    monkeypatch.setattr(nearest, "_SCORES_AT_ONCE", 20)
    with_rows(
        project,
        list(vectors(40)),
        other=list(vectors(40, seed=1)),
        fifth=[n % 5 for n in range(40)],
    )
    project.spec["text_embeddings"]["w"] = {"kind": "precomputed", "column": "other"}
    project.configure(filters=[{"kind": "where", "column": "fifth", "not_equals": 0}]).run()
    return project.data()


def best(query, among, count, without):
    scores = unit(among) @ unit(query)
    order = [n for n in np.argsort(-scores) if n not in without][:count]
    return [f"{n:03d}" for n in order], pytest.approx(scores[order].tolist(), abs=1e-6)


def test_keys_vectors_and_lists_find_what_comparing_all_does(searched):
    given, filtered, queries = vectors(40), set(range(0, 40, 5)), vectors(3, seed=2)
    found = searched.search(vector=queries, k=4, column="v/text")
    for number, query in enumerate(queries):
        own = found[found["query"] == number]
        assert (own["key"].tolist(), own["score"].tolist()) == best(query, given, 4, filtered)
    found = searched.search(key="005", k=100, column="v/text", all=True)
    assert (found["key"].tolist(), found["score"].tolist()) == best(given[5], given, 100, {5})
    assert list(found) == ["key", "score", "status", "text"]
    with pytest.raises(KeyError, match="No sample with the key 'x'"):
        searched.search(key=["001", "x"], column="v/text")
    with pytest.raises(PipelineError, match="8 dimensions and the query has 2"):
        searched.search(vector=[1, 2], column="v/text")


@pytest.mark.parametrize(("against", "seed"), [(None, 0), ("w/text", 1)])
def test_neighbors_are_the_nearest_other_kept_samples(searched, against, seed):
    found, filtered = searched.neighbors("v/text", 3, against), set(range(0, 40, 5))
    assert found["rank"].tolist() == [1, 2, 3] * 32
    for key, own in found.groupby("key"):
        expected = best(vectors(40)[int(key)], vectors(40, seed=seed), 3, {*filtered, int(key)})
        assert (own["neighbor"].tolist(), own["score"].tolist()) == expected


def test_a_search_of_chunks_gives_each_documents_best_passage(tmp_path, models):
    docs = Documents(tmp_path, models)
    docs.run()
    rows = parquet_rows(docs / "out")
    wanted = [rows[3], rows[-2]]
    found = docs.data().search([row["passage"] for row in wanted], k=5)
    assert sorted(found["key"][:5]) == [f"{n}.md" for n in range(5)]
    for hit, row in zip(found[::5].to_dict("records"), wanted, strict=True):
        assert (hit["text"], hit["score"]) == (row["passage"], pytest.approx(1, abs=1e-5))
        assert all(hit[name] == row[name] for name in ("key", "item", "start", "end"))
    assert len(docs.data().neighbors("it/passage", 2)[["item"]]) == 10
