"""A takedown with the source, the lists and the store in a real S3 server."""

import pytest

import embedding_assets
from tests.curation.takedowns import THRESHOLD, near_copy
from tests.kit.data import jpeg

pytestmark = pytest.mark.services


def test_excluded_samples_are_erased_from_a_tagged_version_and_come_back_when_lifted(bucket):
    photos = bucket(count=6)
    photos.write("img/0004.jpg", jpeg(1))
    photos.configure(text_embeddings={}, filters=[]).run()
    assert photos.cli("tag", "pipeline.yaml", "paper").status == 0
    photos.write("keys.txt", "0001\n")
    photos.write("bench/two.jpg", near_copy(2))
    lists = {"keys": f"s3://{photos.prefix}/keys.txt", "images": f"s3://{photos.prefix}/bench"}
    entry = {"kind": "exclude", **lists, "column": "dino/image", "threshold": THRESHOLD}
    assert photos.configure(filters=[entry]).rerun() == [0, 0]
    assert set(photos.exported()) == {"0000", "0003", "0005"}

    assert "3 excluded samples" in photos.cli("gc", "pipeline.yaml").out
    assert photos.cli("verify", "pipeline.yaml").status == 0
    with pytest.warns(UserWarning, match="lacks 3 of its 6"):
        paper = embedding_assets.open_dataset(photos.file, version="paper")
    assert list(paper.matrix("dino/image")[0]) == ["0000", "0003", "0005"]
    assert photos.rerun() == [0, 0]
    photos.write("keys.txt", "\n")
    assert photos.rerun() == [1, 1]
    assert set(photos.exported()) == {"0000", "0001", "0003", "0004", "0005"}
