"""Copies that straddle splits, as a run, the asset check and the report tell of them."""

import dagster as dg
import numpy as np
import pytest

import embedding_assets
from embedding_assets.execution import split_copies
from embedding_assets.filters import near_copies
from tests.curation.takedowns import Takedowns, report_data
from tests.kit.watching import run_without_a_model


@pytest.fixture
def photos(tmp_path, models):
    photos = Takedowns(tmp_path / "photos", models)
    return move(photos.configure(splits={"column": "part"}), "copy", "near", "0005")


def move(photos, *keys):
    for row in photos.rows:
        row["part"] = "val" if row["id"] in keys else "train"
    photos.save()
    return photos


def check(photos):
    definitions = embedding_assets.build_definitions(photos.file)
    selection = dg.AssetSelection.checks(
        dg.AssetCheckKey(dg.AssetKey(["photos", "selection"]), "no_copies_across_splits")
    )
    job = dg.Definitions.merge(
        definitions, dg.Definitions(jobs=[dg.define_asset_job("check", selection)])
    ).resolve_job_def("check")
    [evaluation] = job.execute_in_process().get_asset_check_evaluations()
    return evaluation


def test_a_run_the_check_and_the_report_name_the_copies_until_they_are_together(photos):
    [warning] = photos.run()["warnings"]
    train = [f"img/000{number}.jpg" for number in range(5)]
    assert max(photos.cosine("img/0005.jpg", other) for other in train) < 0.95
    assert warning.startswith("2 kept sample(s) have a copy in another split: 1 exact and 1 near")
    assert "such as 'copy' in val and '0001' in train" in warning
    assert photos.run()["warnings"] == [warning]
    assert ((found := check(photos)).passed, found.description) == (False, warning)
    data = report_data(photos)
    pairs = data["splitCopies"]["pairs"]
    keys = [[data["cards"][card]["key"] for card in pair["cards"]] for pair in pairs]
    assert keys == [["copy", "0001"], ["near", "0001"]]
    cosine = photos.cosine("img/near.jpg", "img/0001.jpg")
    assert [pair["cosine"] for pair in pairs] == [None, pytest.approx(cosine, abs=1e-5)]

    assert run_without_a_model(move(photos, "0005"))["warnings"] == []
    assert check(photos).passed
    move(photos, "copy", "near").configure(filters=[{"kind": "duplicates", "column": "dino/image"}])
    assert run_without_a_model(photos)["warnings"] == []


def test_in_a_large_dataset_only_the_report_looks_for_near_copies(photos, monkeypatch):
    monkeypatch.setattr(split_copies, "NEAR_UP_TO", 7)
    [warning] = photos.run()["warnings"]
    assert warning.startswith("1 kept sample(s)")
    assert warning.endswith("only `report --thorough` looks for near copies.")
    assert report_data(photos)["splitCopies"]["count"] == 2


@pytest.mark.parametrize("exact_up_to", [50_000, 100])
def test_the_search_across_groups_agrees_with_all_pairs(exact_up_to, monkeypatch):
    monkeypatch.setattr(near_copies, "EXACT_UP_TO", exact_up_to)
    random, sizes = np.random.default_rng(0), [2000, 1200, 300]
    vectors = random.normal(size=(sum(sizes), 32))
    vectors[random.choice(len(vectors), 400)] = vectors[random.choice(len(vectors), 400)]
    vectors += random.normal(scale=0.05, size=vectors.shape)
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    groups = np.repeat(range(3), sizes)
    cosines = np.where(groups[:, None] > groups, vectors @ vectors.T, 0)
    expected = {int(row): cosines[row].max() for row in np.flatnonzero(cosines.max(axis=1) > 0.95)}
    found = near_copies.find_across(vectors, sizes, 0.95)
    assert len(expected) > 100
    assert {row: cosine for row, (_, cosine) in found.items()} == pytest.approx(expected, abs=1e-5)
    assert all(cosines[row, other] > 0.95 for row, (other, _) in found.items())
