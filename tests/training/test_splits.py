"""`splits:`, as the table and the exports show it."""

import re
from collections import Counter

import pyarrow.parquet as pq
import pytest
import xxhash

from embedding_assets import PipelineError, open_dataset
from embedding_assets.core.splits import Splits
from tests.kit.data import read_tars
from tests.kit.watching import run_without_a_model
from tests.recipes.start import changed, stamps
from tests.training.conftest import with_models


def test_shares_are_met_by_the_hash_that_the_manual_gives():
    splits = Splits.parse({"train": 0.8, "val": 0.15, "test": 0.05, "seed": 7})
    found = {str(number): splits.of(str(number), {}) for number in range(20_000)}
    for key, name in found.items():
        point = xxhash.xxh3_64_intdigest(key.encode(), seed=7) / 2**64
        assert name == ("train" if point < 0.8 else "val" if point < 0.95 else "test")
    shares = {name: count / len(found) for name, count in Counter(found.values()).items()}
    assert shares == pytest.approx({"train": 0.8, "val": 0.15, "test": 0.05}, abs=0.01)


def test_a_group_is_the_same_however_its_value_was_saved():
    splits = Splits.parse({"a": 0.5, "b": 0.5, "by": "patient"})
    for number in range(50):
        spellings = number, float(number), f" {number}"
        assert len({splits.of(str(value), {"patient": value}) for value in spellings}) == 1
    assert {splits.of(str(number), {"patient": None}) for number in range(50)} == {"a", "b"}


def test_adding_rows_moves_no_sample_and_rewrites_only_the_tars_that_change(labelled):
    tars = {"kind": "webdataset", "shuffle": True, "repack": 4}
    exports = {name: tars | {"path": name, "split": name} for name in ("train", "val")}
    labelled.configure(exports=exports).run()
    before = labelled.splits()
    files = {name: stamps(labelled / name, "*.tar") for name in exports}
    homes = {
        name: {k: s["__url__"] for k, s in read_tars(labelled / name).items()} for name in exports
    }

    labelled.add(12)
    labelled.rows.reverse()
    labelled.save()
    labelled.run()
    assert before.items() < labelled.splits().items()
    for name in exports:
        now = {key: sample["__url__"] for key, sample in read_tars(labelled / name).items()}
        assert sorted(now) == sorted(labelled.keys_in(name))
        assert homes[name].items() < now.items()
        grown = {tar for key, tar in now.items() if key not in homes[name]}
        assert changed(files[name], stamps(labelled / name, "*.tar")) == grown
        assert len(grown & files[name].keys()) <= 1


def test_a_group_stays_together(labelled):
    labelled.configure(splits={"train": 0.5, "val": 0.5, "by": "owner"}).run()
    table = labelled.data().table(columns=["owner"])
    assert set(table.groupby("owner")["split"].nunique()) == {1}
    assert set(table["split"]) == {"train", "val"}


def test_a_column_names_the_splits_and_a_blank_is_in_none(labelled):
    labelled.rows[0]["split"] = ""
    labelled.save()
    exports = {
        "tars": {"kind": "webdataset", "path": "tars", "split": "test"},
        "table": {"kind": "parquet", "path": "table", "columns": ["split"]},
    }
    labelled.configure(splits={"column": "split"}, exports=exports).run()
    assert labelled.splits() == {row["id"]: row["split"] for row in labelled.rows}
    assert list(labelled.data().table(columns=["split"]))[-2:] == ["caption", "split"]
    assert list(read_tars(labelled / "tars")) == [f"00{number}" for number in range(25, 30)]
    assert sorted(stamps(labelled / "tars")) == ["00005.tar", "sizes.json"]
    assert pq.read_table(labelled / "table")["split"][:2].to_pylist() == [None, "train"]
    blank, test = (labelled.cli("why", "pipeline.yaml", key).out for key in ("0000", "0025"))
    assert re.findall(r"(?m)^ *split +(\w+)$", blank + test) == ["test"]
    with pytest.raises(PipelineError, match=r"'tset'\. Did you mean 'test'"):
        labelled.data().torch([], split="tset")


def test_the_sources_own_split_is_kept_apart_from_a_hashed_one(labelled):
    labelled.run()
    table = labelled.data().table(columns=["split"])
    assert set(table["split"]) == {"train", "val"}
    assert list(table["source_split"]) == [row["split"] for row in labelled.rows]
    last = labelled.data().torch(["split", "source_split"])[-1]
    assert last == {"key": "0029", "split": table["split"][29], "source_split": "test"}


def test_no_split_or_export_option_runs_a_model_and_the_exports_follow(tmp_path, models):
    project = with_models(tmp_path, models, splits=None)
    project.run()
    common = {"split": "val", "shuffle": True, "captions": "all"}
    vectors = {"arrays": {"v": "text/caption"}}
    exports = {
        "tars": {"kind": "webdataset", "repack": 3, "arrays": {"v.npy": "text/caption"}},
        "table": {"kind": "parquet", "columns": ["label"], **vectors},
        "hub": {"kind": "huggingface"},
    }
    exports = {name: {"path": name, **options, **common} for name, options in exports.items()}
    seen = []
    for options in ({}, {"seed": 1}, {"by": "owner"}):
        splits = {"train": 0.6, "val": 0.4, **options}
        run_without_a_model(project.configure(splits=splits, exports=exports))
        seen.append(expected := project.keys_in("val"))
        assert sorted(read_tars(project / "tars")) == expected
        for folder in ("table", "hub/data"):
            assert sorted(pq.read_table(project / folder)["key"].to_pylist()) == expected
    assert len({tuple(keys) for keys in seen}) == 3
    assert project.cli("tag", "pipeline.yaml", "grouped").status == 0
    project.configure(splits={"val": 0.4, "train": 0.6}).run()
    assert "splits.by" in project.cli("diff", "pipeline.yaml", "grouped").out
    assert open_dataset(project.file, "grouped").matrix("dino/image", split="val")[0] == seen[-1]


@pytest.mark.parametrize(
    ("splits", "export", "message"),
    [
        ({"train": 0.9, "val": 0.2}, {}, "add up to 1.1"),
        ({"train": 90, "val": 10}, {}, "splits.train: 90 is not a share"),
        ({"train": 1, "group": "owner"}, {}, "takes `seed`, `by` and `column`"),
        ({"train": 1, "column": "split"}, {}, "write `by` in its place"),
        (["train", "val"], {}, "Write shares"),
        ({"train": 1}, {"split": "trian"}, "exports.out.split: .*Did you mean 'train'"),
        (None, {"split": "train"}, "has no `splits`"),
        (None, {"seed": 1}, "Set `shuffle: true`"),
        ({"train": 1, "by": "onwer"}, {}, "splits: unknown source column .*Did you mean 'owner'"),
        (None, {"columns": ["lable"]}, "exports.out: unknown source column .*mean 'label'"),
    ],
)
def test_a_mistake_is_refused(labelled, splits, export, message):
    exports = {"out": {"kind": "parquet", "path": "out", **export}}
    with pytest.raises(PipelineError, match=message):
        labelled.configure(splits=splits, exports=exports).run()


def test_a_misspelt_split_of_a_column_is_warned_of(labelled):
    exports = {"out": {"kind": "webdataset", "path": "out", "split": "tset"}}
    warnings = labelled.configure(splits={"column": "split"}, exports=exports).run()["warnings"]
    assert any("'out' is empty: unknown split 'tset'. Did you mean" in text for text in warnings)
    assert labelled.cli("verify", "pipeline.yaml").status == 0


def test_a_plugin_export_takes_a_split_and_may_not_declare_that_option(labelled):
    labelled.write(
        "keys_export.py",
        "from embedding_assets.plugins import Export\n"
        "class Keys(Export):\n"
        "    def write(self, samples, file):\n"
        "        file.writelines(f'{sample.key} '.encode() for sample in samples)\n"
        "class Own(Keys):\n"
        "    split: int\n",
    )
    exports = {"ours": {"kind": "keys_export:Keys", "path": "ours", "split": "val"}}
    labelled.configure(exports=exports).run()
    files = sorted((labelled / "ours").iterdir())
    assert "".join(file.read_text() for file in files).split() == labelled.keys_in("val")
    with pytest.raises(PipelineError, match=r"declares `split`.*Rename it"):
        labelled.configure(exports={"own": {"kind": "keys_export:Own", "path": "own"}}).run()
