"""Every kind of source. A new kind fails here until `LAYOUTS` says how to write one."""

import json

import h5py
import numpy as np
import pytest

from embedding_assets.core.errors import PipelineError
from embedding_assets.sources import SOURCE_KINDS
from tests.encoders.plain import assert_close
from tests.kit import reference
from tests.kit.data import csv_text, jpeg, read_tars, tar_bytes
from tests.kit.project import computed


def table(project, samples):
    for name, (image, _, _) in samples.items():
        project.write(f"data/{name}.jpg", image)
    rows = [{"id": name, "text": text, **row} for name, (_, text, row) in samples.items()]
    project.write("data/rows.csv", csv_text(rows))
    fields = {"images": {"image": "{id}.jpg"}, "texts": {"caption": "text"}}
    return {"path": "data/rows.csv", "key": "id", **fields}


def files_of(samples):
    return {
        f"{name}.{extension}": content
        for name, (image, text, row) in samples.items()
        for extension, content in (("jpg", image), ("txt", text), ("json", json.dumps(row)))
    }


def folder(project, samples):
    for path in (project / "data").glob("*"):
        path.unlink()
    for name, content in files_of(samples).items():
        project.write(f"data/{name}", content)
    return {"path": "data"}


def webdataset(project, samples):
    project.write("data/all.tar", tar_bytes(files_of(samples)))
    return {"path": "data/all.tar"}


def hdf5(project, samples):
    with h5py.File(project.write("data/all.h5", b""), "w") as file:
        for name, (image, text, row) in samples.items():
            file[f"{name}/photo"], file[f"{name}/text"] = np.frombuffer(image, np.uint8), text
            file[name].attrs.update(row)
    return {"path": "data/all.h5", "images": {"image": "photo"}, "texts": {"caption": "text"}}


LAYOUTS = {layout.__name__: layout for layout in (table, folder, webdataset, hdf5)}


class Case:
    def __init__(self, project, kind, model):
        self.project, self.kind = project, kind
        self.samples = {
            name: (jpeg(number), f"café {name}", {"animal": "cat" if number else "dog"})
            for number, name in enumerate("abc")
        }
        arrays = {"image.npy": "images/image", "text.npy": "texts/caption"}
        project.configure(
            text_embeddings={"texts": {"model": model}},
            image_embeddings={"images": {"model": model}},
            exports={"tars": {"kind": "webdataset", "path": "shards", "arrays": arrays}},
        )

    def run(self, **options):
        """How many texts and how many images were computed."""
        source = {"kind": self.kind, **LAYOUTS[self.kind](self.project, self.samples), **options}
        return tuple(computed(self.project.configure(source=source).run()).values())

    def exported(self):
        return {key[0]: sample for key, sample in read_tars(self.project / "shards").items()}

    def outcomes(self):
        return {key[0]: outcome for key, outcome in self.project.outcomes().items()}


@pytest.fixture(params=[kind for kind in SOURCE_KINDS if kind != "documents"])  # It has no images.
def case(request, project, models):
    return Case(project, request.param, models.clip)


def test_each_sample_keeps_its_own_image_text_and_row_through_changes(case, models, tmp_path):
    assert case.run() == (3, 3)
    assert list(case.outcomes()) == ["a", "b", "c"]
    assert case.run() == (0, 0)
    case.samples["b"] = (jpeg(7), *case.samples["b"][1:])
    assert case.run() == (0, 1)
    case.samples["c"] = (jpeg(2), "café z", {"animal": "cat"})
    assert case.run() == (1, 0)
    del case.samples["a"]
    assert case.run() == (0, 0)

    exported = case.exported()
    assert list(exported) == ["b", "c"]
    for name, (image, text, row) in case.samples.items():
        sample = exported[name]
        assert (sample["jpg"], sample["txt"].decode()) == (image, text)
        assert row.items() <= sample["json"].items()
        (tmp_path / "image").write_bytes(image)
        assert_close(sample["image.npy"], reference.image_vector(models.clip, tmp_path / "image"))
        assert_close(sample["text.npy"], reference.text_vector(models.clip, text))


def test_a_bad_sample_gets_its_reason_and_the_dataset_comes_to_rest(case):
    case.samples["a"] = (b"no image", *case.samples["a"][1:])
    case.samples["b"] = (jpeg(1), " ", {"animal": "cat"})
    case.samples["d"] = (b"", "empty", {"animal": "cat"})
    case.run()
    reasons = {name: (status, why.split(":")[0]) for name, (status, why) in case.outcomes().items()}
    assert reasons == {
        "a": ("failed", "not_an_image"),
        "b": ("filtered", "no_text"),
        "c": ("kept", ""),
        "d": ("failed", "image_empty"),
    }
    assert case.run() == (0, 0)


def test_a_mapped_value_can_gate_and_loosening_computes_only_what_it_admits(case):
    values = {"label": {"column": "animal", "map": {"cat": [1, 0]}}}
    assert case.run(values=values, require="label") == (2, 2)
    assert case.outcomes()["a"] == ("filtered", "require: label is blank")
    assert case.run(values=values) == (1, 1)
    assert [sample["json"]["label"] for sample in case.exported().values()] == [
        None,
        [1, 0],
        [1, 0],
    ]


def test_an_image_over_the_size_limit_fails_alone(case):
    case.samples["b"] = (jpeg(1) + bytes(5000), *case.samples["b"][1:])
    case.project.configure(limits={"max_file_bytes": 4000})
    case.run()
    assert case.outcomes()["b"][1].startswith("file_too_large")
    assert list(case.exported()) == ["a", "c"]


def test_a_moved_source_computes_nothing_and_a_missing_one_is_refused(case):
    case.run()
    project = case.project
    (project / "data").rename(project / "moved")
    with pytest.raises(PipelineError, match="data"):
        project.run()
    assert len(case.exported()) == 3

    project.spec["source"]["path"] = project.spec["source"]["path"].replace("data", "moved")
    assert set(computed(project.configure().run()).values()) == {0}
