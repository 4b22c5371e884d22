"""After any edits of the pipeline file, the store and the exported files are a clean build's."""

import random
import shutil

import numpy as np
import pytest

from tests.faults.outputs import contents
from tests.kit.data import csv_text, jpeg
from tests.kit.project import Project, computed

COLUMNS = {"v": "picture/front", "w": "words/title"}
FILTERS = [
    {"kind": "text_length", "min": 6},
    {"kind": "image_size", "min_side": 20},
    {"kind": "caption_similarity", "image": "picture/front", "text": "words/body", "threshold": -1},
    {"kind": "prompts", "column": "picture/back", "prompts": ["a logo"]},
    {"kind": "duplicates"},
    {"kind": "text_length", "name": "few_words", "max": 3, "unit": "words", "field": "body"},
]
EXPORT_OPTIONS = {
    "webdataset": {
        "scores": [False, True],
        "digits": [3, 5],
        "image_extension": [None, "jpeg"],
        "repack": [None, 100],  # A repacked sample keeps its tar, so more tars would show history.
    },
    "parquet": {},
    "sample_h5": {"dtype": [None, "float16"], "text_slots": [2, 5], "texts_dataset": ["a", "b"]},
    "embeddings_h5": {"columns": [{}, {"year": "int64"}, {"year": "float32"}]},
}


class Editor:
    def __init__(self, project, models, seed):
        self.chance = random.Random(seed)
        rows = []
        for n in range(6):
            for folder in ("one", "two"):
                project.write(f"{folder}/{n}.jpg", jpeg(n % 5, (16 + 4 * (n % 5), 40)))
                project.write(f"{folder}/{n}_back.jpg", jpeg(10 + n % 5))
            words = {"a": "word " * (n % 4) + "end", "b": f"text {n}" + "!" * (n % 2)}
            rows.append({"id": n, **words, "year": 2000 + n, "licence": "cc" * (n != 2)})
        project.write("table.csv", csv_text(rows))
        self.source = {
            "kind": "table",
            "path": "table.csv",
            "key": "id",
            "images": {"front": "one/{id}.jpg", "back": "one/{id}_back.jpg"},
            "texts": {"title": "a", "body": "b"},
        }
        self.filters = FILTERS[2:4]
        self.exports = {name: self._export(name, name) for name in EXPORT_OPTIONS}
        self.exports["kohya"] = {"kind": "kohya_cache", "text": "states/title", "suffix": "lumina"}
        self.project = project.configure(
            shard_size=3,
            compute={"batch_size": 1},  # Then a vector's bits do not depend on the other rows.
            text_embeddings={
                "words": {"model": models.clip},
                "states": {"model": models.bert, "output": "tokens", "fields": "title"},
            },
            image_embeddings={"picture": {"model": models.clip}},
        )
        self.save()

    def save(self):
        self.project.configure(source=self.source, filters=self.filters, exports=self.exports)

    def _shuffled(self, mapping):
        return dict(self.chance.sample(list(mapping.items()), len(mapping)))

    def _export(self, kind, name):
        path = {"sample_h5": "/{id}.h5", "embeddings_h5": ".h5"}.get(kind, "")
        ending = ".npy" if kind == "webdataset" else ""
        names = self.chance.sample(list(COLUMNS), self.chance.randint(1, 2))
        chosen = {name: self.chance.choice(some) for name, some in EXPORT_OPTIONS[kind].items()}
        arrays = {name + ending: COLUMNS[name] for name in names}
        return {"kind": kind, "path": f"out/{name}{path}", "arrays": arrays, **chosen}

    def edit_order_of_texts(self):
        self.source["texts"] = dict(reversed(self.source["texts"].items()))

    def edit_order_of_images(self):
        self.source["images"] = dict(reversed(self.source["images"].items()))

    def edit_order_of_encoders(self):
        self.project.spec["text_embeddings"] = self._shuffled(self.project.spec["text_embeddings"])

    def edit_order_of_filters(self):
        self.filters = self.filters[::-1]

    def edit_order_of_arrays(self):
        for export in filter(lambda export: "arrays" in export, self.exports.values()):
            export["arrays"] = dict(reversed(export["arrays"].items()))

    def edit_templates(self):
        folder = "two" if self.source["images"]["front"].startswith("one") else "one"
        self.source["images"] = {n: folder + t[3:] for n, t in self.source["images"].items()}

    def edit_candidates(self):
        self.source["texts"]["body"] = self.chance.choice([["a", "b"], ["b", "a"], "a"])

    def edit_require(self):
        self.source["require"] = None if self.source.get("require") else "licence"

    def edit_values(self):
        self.source["values"] = {"old": {"column": "id", "map": {"1": self.chance.random()}}}

    def edit_filters(self):
        self.filters = self.chance.sample(FILTERS, self.chance.randint(2, 5))

    def edit_top_fraction(self):
        best = {"kind": "top_fraction", "score": "caption_similarity", "fraction": 0.7}
        self.filters = [FILTERS[2], FILTERS[3], best]

    def edit_export_options(self):
        for name in EXPORT_OPTIONS:
            self.exports[name] = self._export(self.exports[name]["kind"], name)

    def edit_export_kinds(self):
        kinds = ["webdataset", "parquet", "sample_h5"]
        for name in kinds:
            self.exports[name] = self._export(self.chance.choice(kinds), name)

    def edit_kohya_text(self):
        self.project.spec["text_embeddings"]["states"]["max_length"] = self.chance.choice([8, 16])

    def edit_late_encoder(self):
        states = self.project.spec["text_embeddings"]["states"]
        states["only"] = "all" if states.get("only") == "kept" else "kept"

    def shuffled_edits(self):
        edits = [getattr(self, name) for name in vars(Editor) if name.startswith("edit_")]
        self.chance.shuffle(edits)
        # `top_fraction` must follow its score, so that list of filters is not reversed.
        edits.remove(self.edit_top_fraction)
        return [*edits, self.edit_top_fraction]


def files_outside_the_store(project):
    found = contents(project.root)
    return {name: data for name, data in found.items() if data and not name.startswith("store")}


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 5))]
)
def test_an_edited_pipeline_gives_what_a_clean_build_does(project, models, tmp_path, seed):
    editor = Editor(project, models, seed)
    source = shutil.copytree(project.root, tmp_path / "source")
    project.run()
    for edit in editor.shuffled_edits():
        edit()
        editor.save()
        planned, result = computed(project.plan()), project.run()
        assert all(count <= planned[column] for column, count in computed(result).items())
        assert result["warnings"] == []

        shutil.rmtree(tmp_path / "clean", ignore_errors=True)
        clean = Project(shutil.copytree(source, tmp_path / "clean"))
        clean.configure(**project.spec).run()
        ours, theirs = map(files_outside_the_store, (project, clean))
        different = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        assert different == [], edit.__name__
        ours, theirs = project.data(), clean.data()
        assert ours.table().to_json() == theirs.table().to_json(), edit.__name__
        for key in theirs.table().query("status == 'kept'")["key"]:
            for column in theirs.columns:
                if not column.endswith("/body"):  # Its first candidate may have been dropped.
                    np.testing.assert_array_equal(ours.get(key, column), theirs.get(key, column))
