"""Shuffles, every caption's array, source columns, and the Hugging Face folder."""

import io
import shutil
from types import SimpleNamespace

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from PIL import Image

from embedding_assets import PipelineError
from embedding_assets.core.source_columns import ColumnType, as_type
from embedding_assets.exports.destination import Destination
from embedding_assets.sources.source_images import SourceImages
from tests.encoders.plain import assert_close
from tests.faults.outputs import contents
from tests.kit import reference
from tests.kit.data import picture, read_tars
from tests.training.conftest import Labelled, with_models

SHUFFLED = {"kind": "webdataset", "path": "out", "repack": 10, "shuffle": True}


def export(project, options, **more):
    project.configure(exports={"out": options | more}).run()
    return contents(project / "out")


def tars(project):
    found = {}
    for key, sample in read_tars(project / "out").items():
        assert sample["jpg"] == (project / f"img/{key}.jpg").read_bytes()
        found.setdefault(sample["__url__"], []).append(key)
    return list(found.values())


def test_a_shuffle_mixes_the_classes_in_the_same_way_whatever_the_shards(labelled, tmp_path):
    files = export(labelled, SHUFFLED)
    assert [len(keys) for keys in tars(labelled)] == [10, 10, 9]
    for keys in tars(labelled):
        assert len({labelled.kept[key]["label"] for key in keys}) > 1
        assert keys != sorted(keys)
    other = Labelled(tmp_path / "other", shard_size=7)
    other.rows.reverse()
    other.save()
    assert export(other, SHUFFLED) == files


def test_another_seed_or_switching_the_shuffle_packs_all_samples_anew(labelled):
    plain = export(labelled, SHUFFLED, shuffle=False)
    mixed = export(labelled, SHUFFLED)
    members = list(map(sorted, tars(labelled)))
    assert members[0] != list(labelled.kept)[:10]
    export(labelled, SHUFFLED, seed=1)
    assert list(map(sorted, tars(labelled))) != members
    assert export(labelled, SHUFFLED) == mixed
    assert export(labelled, SHUFFLED, shuffle=False) == plain


def test_without_repack_a_shuffle_stays_inside_each_shard(labelled):
    export(labelled, SHUFFLED, repack=None, shuffle=False)
    plain = tars(labelled)
    export(labelled, SHUFFLED, repack=None)
    assert list(map(sorted, tars(labelled))) == plain != tars(labelled)


def test_a_shuffle_reads_the_source_once_in_order_or_in_passes_if_room_is_short(
    labelled, monkeypatch
):
    export(labelled, SHUFFLED, shuffle=False)
    read, paths = SourceImages.read, []
    monkeypatch.setattr(SourceImages, "read", lambda s, ref: paths.append(ref.path) or read(s, ref))
    files = export(labelled, SHUFFLED)
    assert paths == [f"img/{key}.jpg" for key in labelled.kept]

    shutil.rmtree(labelled / "out")
    room = SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=20_000))
    monkeypatch.setattr("embedding_assets.exports.gathering.shutil", room)
    assert export(labelled, SHUFFLED) == files
    assert len(paths) > 2 * len(labelled.kept)


def test_a_shuffle_that_was_cut_short_ends_with_the_same_bytes(labelled, monkeypatch):
    expected = export(labelled, SHUFFLED)
    export(labelled, SHUFFLED, seed=1)
    stage = Destination._stage

    def fail_at_the_second(destination, output, claim):
        if output.path == "00001.tar":
            raise PipelineError("cut short")
        return stage(destination, output, claim)

    with monkeypatch.context() as patch:
        patch.setattr("embedding_assets.exports.destination._STAGED_BYTES", 1)
        patch.setattr(Destination, "_stage", fail_at_the_second)
        with pytest.raises(PipelineError, match="cut short"):
            export(labelled, SHUFFLED)
    assert export(labelled, SHUFFLED) == expected


@pytest.mark.parametrize("kind", ["webdataset", "huggingface"])
def test_a_tagged_version_is_exported_again_byte_for_byte(labelled, kind):
    options = SHUFFLED | {"kind": kind, "repack": 4}
    export(labelled, options)
    labelled.add(6)
    del labelled.rows[7]
    labelled.save()
    files = export(labelled, options)  # Not what a first run would write.
    assert labelled.cli("tag", "pipeline.yaml", "paper").status == 0
    labelled.configure(splits={"a": 0.5, "b": 0.5})
    assert export(labelled, options, seed=5) != files
    assert labelled.cli("gc", "pipeline.yaml").status == 0
    assert labelled.cli("export", "pipeline.yaml", "--version", "paper", "--to", "to").status == 0
    assert contents(labelled / "to/out") == files
    (home,) = labelled.cli("why", "pipeline.yaml", "0031", "--json").json()["exports"]["out"]
    if kind == "huggingface":
        assert "0031" in pq.read_table(home)["key"].to_pylist()
    else:
        assert home.endswith(read_tars(labelled / "out")["0031"]["__url__"])


@pytest.fixture(scope="module")
def exported(tmp_path_factory, models):
    each = {"captions": "all", "arrays": {"t": "text/caption", "i": "dino/image"}}
    members = {f"{name}.npy": column for name, column in each["arrays"].items()}
    project = with_models(
        tmp_path_factory.mktemp("exported"),
        models,
        filters=[{"kind": "text_length", "name": "short_", "min": 8}],
        exports={
            "tars": {"kind": "webdataset", "path": "tars", **each, "arrays": members},
            "table": {"kind": "parquet", "path": "table", "columns": ["label", "weight"], **each},
            "file": {"kind": "embeddings_h5", "path": "all.h5", "shuffle": True, **each},
            "hub": {"kind": "huggingface", "path": "hub", "repack": 8, "shuffle": True},
        },
    )
    project.run()
    surviving = {key: [t for t in project.captions(key) if len(t) >= 8] for key in project.kept}
    return project, {key: texts for key, texts in surviving.items() if texts}


def test_each_surviving_caption_has_its_array(exported, models):
    project, captions = exported
    samples = read_tars(project / "tars")
    rows = {row["key"]: row for row in pq.read_table(project / "table").to_pylist()}
    with h5py.File(project / "all.h5") as file:
        groups = (file[str(number)] for number in range(len(file)))
        groups = {g.attrs["key"]: {name: g[name][()] for name in g} for g in groups}
    assert list(samples) == list(rows) == list(captions) == sorted(groups) != list(groups)
    assert {len(texts) for texts in captions.values()} == {1, 2}
    assert captions["0003"] != project.captions("0003")
    for key, texts in captions.items():
        assert samples[key]["txt"].decode().split("\n") == rows[key]["caption_all"] == texts
        assert set(groups[key]) == {"i", *(f"t_{number}" for number in range(len(texts)))}
        assert len([name for name in samples[key] if name.endswith(".npy")]) == len(texts) + 1
        assert rows[key]["t"] == rows[key]["t_all"][0]
        for number, (text, in_row) in enumerate(zip(texts, rows[key]["t_all"], strict=True)):
            for found in (samples[key][f"t.{number}.npy"], groups[key][f"t_{number}"], in_row):
                assert_close(np.float32(found), reference.text_vector(models.clip, text))


def test_parquet_files_agree_on_a_source_columns_type(exported):
    project, captions = exported
    schemas = [pq.read_schema(path) for path in project.root.glob("table/*.parquet")]
    types = {(schema.field("label").type, schema.field("weight").type) for schema in schemas}
    assert types == {(pa.int64(), pa.float64())}
    splits = project.splits()
    assert pq.read_table(project / "table", columns=["split", "label", "weight"]).to_pylist() == [
        {"split": splits[key], "label": row["label"], "weight": row["weight"] or None}
        for key, row in project.kept.items()
        if key in captions
    ]


def test_parquet_takes_named_types_and_loses_no_value_to_them(labelled):
    options = {"kind": "parquet", "path": "out"}
    export(labelled, options, columns={"label": "string", "weight": "float32"})
    last = pq.read_table(labelled / "out").to_pylist()[-1]
    assert (last["label"], last["weight"]) == ("2", 29.5)
    labelled.rows[-1]["label"] = "edited"
    labelled.save()
    labelled.run()
    assert pq.read_table(labelled / "out")["label"][-1].as_py() == "edited"
    with pytest.raises(PipelineError, match=r"has 2\d\.5 in the column 'weight'.* not int64"):
        export(labelled, options, columns={"weight": "int64"})


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, None, 2.5], [1.0, None, 2.5]),
        ([7, "007", True], ["7", "007", "true"]),
        ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
        ([2**70], [str(2**70)]),
        ([[1], [], [0.5, None]], [[1.0], [], [0.5, None]]),
        ([{"é": 1}, [1]], ['{"é": 1}', "[1]"]),
    ],
)
def test_cells_of_several_types_lose_nothing(values, expected):
    kind = ColumnType(values).arrow
    assert repr(pa.array([as_type(v, kind) for v in values], kind).to_pylist()) == repr(expected)


@pytest.fixture
def load_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return lambda folder: datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache"))


def test_datasets_reads_the_huggingface_export_with_images_and_splits(
    exported, models, load_dataset
):
    project, captions = exported
    loaded = load_dataset(project / "hub")
    assert list(loaded) == ["train", "val"]
    for name, rows in loaded.items():
        assert sorted(rows["key"]) == [key for key in project.keys_in(name) if key in captions]
        for row in rows:
            file = project / f"img/{row['key']}.jpg"
            np.testing.assert_array_equal(row["image"], Image.open(file))
            assert row["caption_all"] == captions[row["key"]]
            assert not {"label", "owner", "weight"} & row.keys()
            assert_close(np.float32(row["dino_image"]), reference.image_vector(models.dino, file))
            vector = reference.text_vector(models.clip, row["caption"])
            assert_close(np.float32(row["text_caption"]), vector)


def test_datasets_reads_odd_split_names_and_images_that_were_arrays(labelled, load_dataset):
    np.save(file := io.BytesIO(), np.asarray(picture(1)))
    labelled.write("img/0000.jpg", file.getvalue())
    labelled.rows[0]["split"], labelled.rows[1]["split"] = "held out: *1*", ""
    labelled.save()
    export(labelled.configure(splits={"column": "split"}), {"kind": "huggingface", "path": "out"})
    loaded = load_dataset(labelled / "out")
    assert loaded.num_rows == {"unassigned": 1, "held_out___1_": 1, "test": 5, "train": 22}
    np.testing.assert_array_equal(loaded["held_out___1_"][0]["image"], picture(1))
    export(labelled.configure(splits=None), {"kind": "huggingface", "path": "out"})
    assert load_dataset(labelled / "out").num_rows == loaded.num_rows


def test_the_card_names_models_commits_filters_and_counts_and_follows_them(exported, models):
    project, captions = exported
    _, front, card = (project / "hub/README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(front)["pretty_name"] == "photos"
    with project.graph() as graph:
        commit = graph.models.checkpoint("dino").identity
    assert f"| dino/image | dino_image | a local model | {commit} |" in card
    dropped = len(project.kept) - len(captions)
    assert dropped
    assert f'| short\\_ | text_length | {{"min": 8}} | {dropped} |' in card
    assert f"| val | {len(captions.keys() & project.keys_in('val'))} |" in card
    assert "| in the source |  | 30 |" in card
    assert "| failed | not_an_image | 1 |" in card

    other = Labelled(shutil.copytree(project.root, project.root.with_name("copied")))
    other.spec = project.spec | {"filters": [project.spec["filters"][0] | {"max": 999}]}
    other.configure().run()
    assert '"max": 999' in (other / "hub/README.md").read_text()
