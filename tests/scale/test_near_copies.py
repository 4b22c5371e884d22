"""The approximate search for near copies goes on from what the store keeps."""

from unittest import mock

import pytest

from embedding_assets.filters import near_copies
from embedding_assets.filters.near_copies import ApproximateIndex
from tests.scale.kit import Files, numbered


@pytest.fixture
def built(tmp_path, monkeypatch):
    monkeypatch.setattr(near_copies, "EXACT_UP_TO", 100)
    files = numbered(3, 300) | {
        3: [("x1", "topic0-5 a"), ("x2", "topic0-5 b"), ("x3", "topic1-7 a")]
    }
    project = Files(
        tmp_path, files, shard_size=300, filters=[{"kind": "duplicates", "column": "v/t"}]
    )
    project.run()
    return project


def copies(project):
    found = project.outcomes().items()
    return {key: reason.rpartition(" ")[2] for key, (_, reason) in found if reason}


def searched_in_a_run(project):
    real = ApproximateIndex.candidates
    with mock.patch.object(
        ApproximateIndex, "candidates", autospec=True, side_effect=real
    ) as asked:
        project.save().run()
    return len({row.tobytes() for call in asked.mock_calls for row in call.args[1]})


def test_only_new_rows_and_the_copies_of_lost_originals_are_searched_for(built):
    assert copies(built) == {"x1": "k0-5", "x2": "k0-5", "x3": "k1-7"}

    built.files[4] = [("a", "topic1-7 c"), ("y", "topic2-2 a"), ("z", "other")]
    assert searched_in_a_run(built) == 4
    assert copies(built) == {"x1": "k0-5", "x2": "k0-5", "k1-7": "a", "x3": "a", "y": "k2-2"}

    del built.files[0][5], built.files[4][0]
    assert searched_in_a_run(built) == 4
    assert copies(built) == {"x2": "x1", "x3": "k1-7", "y": "k2-2"}
    assert len(list(built.root.glob("store/census/*/*.faiss"))) == 1
    assert built.cli("verify", "pipeline.yaml").status == 0


def test_a_damaged_index_is_built_again_and_gc_removes_one_that_is_not_used(built):
    (index,) = built.root.glob("store/census/*/*.faiss")
    index.write_bytes(index.read_bytes()[:-99])
    built.files[4] = [("y", "topic2-2 a")]
    assert searched_in_a_run(built) == 904
    assert copies(built)["y"] == "k2-2"

    built.configure(filters=[]).run()
    assert built.cli("gc", "pipeline.yaml").status == 0
    assert not list(built.root.glob("store/census/*/*"))
