"""Training from a store in a real S3 server."""

import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader

pytestmark = pytest.mark.services


def test_a_shuffled_split_is_exported_and_read_by_workers(bucket):
    photos = bucket(count=14)
    photos.spec["exports"]["filtered_shards"] |= {"split": "train", "shuffle": True, "repack": 4}
    photos.configure(splits={"train": 0.7, "val": 0.3}).run()
    data, exported = photos.data(), photos.exported()
    keys, vectors = data.matrix("dino/image", split="train")
    assert keys == sorted(exported) != list(exported)
    np.testing.assert_array_equal(vectors, [exported[key]["dino.npy"] for key in keys])

    dataset = data.torch(["dino/image", "image"], split="train")
    for copy, workers in (dataset, 2), (pickle.loads(pickle.dumps(dataset)), 0):
        found = {
            e["key"]: e
            for e in DataLoader(copy, None, True, num_workers=workers, timeout=30 * workers)
        }
        np.testing.assert_array_equal([found[key]["dino/image"] for key in keys], vectors)
