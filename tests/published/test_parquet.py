"""Images inside Parquet, in files that the datasets library wrote."""

import io
import random
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

from embedding_assets.core.errors import PipelineError, SourceChangedError
from embedding_assets.sources.tabular import parquet
from embedding_assets.sources.tabular.columnar import ColumnarFile
from tests.encoders.plain import assert_close
from tests.kit import reference
from tests.kit.data import jpeg, read_tars
from tests.kit.project import computed
from tests.published.hub import DatasetHub
from tests.published.web import TARS, init_and_run

HELD = {"kind": "table", "path": "data", "images": {"image": "{image}"}}


@pytest.fixture
def written():
    """The bytes of a file of captioned and labelled photos."""
    datasets = pytest.importorskip("datasets")
    datasets.disable_progress_bars()
    animals = datasets.ClassLabel(names=["tabby cat", "guide dog"])
    features = {"image": datasets.Image(), "text": datasets.Value("string"), "label": animals}

    def write(numbers):
        columns = {
            "image": [{"bytes": jpeg(n), "path": f"{n}.jpg" if n % 2 else None} for n in numbers],
            "text": [f"a photo of {n}" for n in numbers],
            "label": [n % 2 for n in numbers],
            "seen": [[n % 2, -1] for n in numbers],
        }
        kinds = datasets.Features(features | {"seen": datasets.List(animals)})
        datasets.Dataset.from_dict(columns, kinds).to_parquet(file := io.BytesIO(), batch_size=2)
        return file.getvalue()

    return write


def plain(project, name="data/t.parquet", group=2, **columns):
    pq.write_table(pa.table(columns), project.write(name, b""), row_group_size=group)


def test_init_then_run_gives_the_bytes_the_captions_the_split_and_the_labels(project, written):
    project.write("pets/data/train-00000-of-00001.parquet", written(range(5)))
    project.write("pets/data/test-00000-of-00001.parquet", written([5]))
    project.write("pets/README.md", "# Pets")
    project.write("pets/figure.png", jpeg(9))
    project.write("pets/dataset_infos.json", '{"default": {"description": ""}}')
    samples = init_and_run(project, "pets")
    keys = [xxhash.xxh3_128_hexdigest(jpeg(n)) for n in range(6)]
    assert sorted(samples) == sorted(keys)
    for n, key in enumerate(keys):
        name = ["tabby cat", "guide dog"][n % 2]
        assert (samples[key]["jpg"], samples[key]["txt"].decode()) == (jpeg(n), f"a photo of {n}")
        expected = {"label": n % 2, "label_name": name, "seen_name": [name, None]}
        expected["split"] = "train" if n < 5 else "test"
        assert expected.items() <= samples[key]["json"].items()


def test_a_new_file_alone_is_read_and_computed(project, written, models):
    project.write("data/train-0.parquet", written(range(3)))
    exports = {"tars": TARS["tars"] | {"arrays": {"v.npy": "dino/image"}}}
    source = HELD | {"texts": {"caption": "label_name"}}
    project.configure(source=source, image_embeddings={"dino": {"model": models.dino}})
    project.configure(exports=exports, shard_size=2).run()
    project.write("data/train-1.parquet", written(range(3, 5)))
    with mock.patch.object(parquet, "digest_bytes", wraps=parquet.digest_bytes) as hashed:
        assert computed(project.run()) == {"dino/image": 2}
    assert hashed.call_count == 2
    for n in range(5):
        sample = read_tars(project / "shards")[xxhash.xxh3_128_hexdigest(jpeg(n))]
        assert sample["txt"] == [b"tabby cat", b"guide dog"][n % 2]
        file = project.write("one.jpg", jpeg(n))
        assert_close(sample["v.npy"], reference.image_vector(models.dino, file))
    (project / "data/train-0.parquet").unlink()
    project.write("data/train-1.parquet", written([4, 3, 2, 1, 0]))
    assert computed(project.run()) == {"dino/image": 0}


def test_a_cell_may_be_bytes_a_path_or_nothing(project):
    project.write("data/beside.jpg", jpeg(1))
    cells = [(jpeg(0), "beside.jpg"), (None, "beside.jpg"), (None, None), (b"", None), (b"x", None)]
    images = [*({"bytes": data, "path": path} for data, path in cells), None]
    plain(project, id=list("abcdef"), image=images, Thumb=[jpeg(7)] * 6)
    source = HELD | {"key": "id", "images": {"image": "{image}", "small": "{thumb}"}}
    result = project.configure(source=source | {"require": "thumb"}, exports=TARS).run()
    assert result["reasons"] == {"image_missing": 2, "image_empty": 1, "not_an_image": 1}
    samples = read_tars(project / "shards")
    assert [(s["jpg"], s["small.jpg"]) for s in samples.values()] == [
        (jpeg(0), jpeg(7)),
        (jpeg(1), jpeg(7)),
    ]
    project.write("data/beside.jpg", jpeg(2))
    project.run()
    assert read_tars(project / "shards")["b"]["jpg"] == jpeg(2)


@pytest.mark.parametrize(
    "source",
    [{"texts": {"t": "image"}}, {"images": {"i": "img/{image}"}}, {"images": {"i": "{all}.jpg"}}],
)
def test_bytes_that_are_not_named_as_one_image_are_refused(project, source):
    plain(project, image=[jpeg(0)], all=[[jpeg(0)]])
    with pytest.raises(PipelineError, match=r"holds bytes.*If each cell is one image"):
        project.configure(source={"kind": "table", "path": "data", **source}).run()


def test_init_takes_several_image_columns_and_asks_among_subsets(project):
    plain(project, "d/en/train/0.parquet", left=[jpeg(0)], right=[jpeg(1)], hash=[b"1234"])
    plain(project, "d/en/test/0.parquet", left=[jpeg(2)], right=[jpeg(3)], hash=[b"1234"])
    pairs = {s["jpg"]: s["right.jpg"] for s in init_and_run(project, "d").values()}
    assert pairs == {jpeg(0): jpeg(1), jpeg(2): jpeg(3)}
    chosen = init_and_run(project, "d", "--image", "right", "--force")
    assert {sample["jpg"] for sample in chosen.values()} == {jpeg(1), jpeg(3)}
    plain(project, "d/fr/train/0.parquet", left=[jpeg(0)])
    assert "subsets with other columns: en, fr." in project.cli("init", "d", "--force").err


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_row_group_is_decoded_once_and_few_are_held_when_rows_come_in_order(project, shuffled):
    plain(project, group=20, image=[b"%d" % n for n in range(400)])
    with project.configure(source=HELD).graph() as graph:
        project.cli("run", "pipeline.yaml", "--job-offset", "0", "--job-count", "1")
        refs = [s.images["image"] for s in graph.dataset.shard("00000").samples.values()]
        refs.sort(key=lambda ref: ref.offset)
        random.Random(0).shuffle(refs if shuffled else [])
        read, held = ColumnarFile.pieces, []
        with mock.patch.object(ColumnarFile, "pieces", autospec=True) as decoded:
            decoded.side_effect = read
            for ref in refs:
                assert graph.images.read(ref) == b"%d" % ref.offset
                held.append(len(graph.images.reader._groups))
        assert decoded.call_count < 40 if shuffled else (decoded.call_count, max(held)) == (20, 4)

        graph.images.close()
        plain(project, image=[b"other"])
        for ref in (refs[0], refs[-1]):
            with pytest.raises(SourceChangedError):
                graph.images.read(ref)


def test_a_dataset_on_the_hub_is_pinned_and_then_needs_no_network(
    project, written, tmp_path, monkeypatch
):
    first = {"data/train-0.parquet": written(range(3)), "README.md": b"", ".gitattributes": b""}
    with DatasetHub(tmp_path / "cache", monkeypatch) as hub:
        old = hub.commit(first)
        samples = init_and_run(project, "hf://datasets/org/pets")
        assert project.spec["source"]["path"] == f"hf://datasets/org/pets@{old}"
        assert sorted(s["jpg"] for s in samples.values()) == sorted(map(jpeg, range(3)))
        assert hub.downloads == ["data/train-0.parquet"]

        source = project.spec["source"] | {"path": "hf://datasets/org/pets"}
        project.configure(source=source).run()
        new = hub.commit(first | {"data/test-0.parquet": written([3])})
        assert project.run()["samples"] == 3
        project.configure(source=source | {"path": f"hf://datasets/org/pets@{new}"}).run()
        assert hub.downloads == ["data/train-0.parquet", "data/test-0.parquet"]
        assert (
            "refused the dataset 'org/other'"
            in project.cli("init", "hf://datasets/org/other", "--force").err
        )
    project.configure(exports={"tars": TARS["tars"] | {"path": "again"}}).run()
    assert sorted(s["jpg"] for s in read_tars(project / "again").values()) == sorted(
        map(jpeg, range(4))
    )
    assert "write hf://datasets/owner/name" in project.cli("init", "hf://org/x", "--force").err


def test_any_table_on_the_hub_gets_its_split_and_may_name_images_there(
    project, tmp_path, monkeypatch
):
    files = {"val.csv": b"file,caption\nimg/a.jpg,a cat\n", "img/a.jpg": jpeg(0)}
    with DatasetHub(tmp_path / "cache", monkeypatch) as hub:
        hub.commit(files)
        (sample,) = init_and_run(project, "hf://datasets/org/pets/val.csv").values()
    assert (sample["jpg"], sample["txt"], sample["json"]["split"]) == (
        jpeg(0),
        b"a cat",
        "validation",
    )
