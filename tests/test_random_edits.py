"""After any sequence of edits, the incremental result is that of a build from scratch, and no model
has seen an input twice since the last `gc`."""

import copy
import os
import random
import shutil

import numpy as np
import pytest

from tests.kit.data import jpeg, read_tars
from tests.kit.project import Project, computed
from tests.kit.watching import model_inputs


class Editor:
    def __init__(self, photos, models, seed):
        self.photos, self.models, self.chance = photos, models, random.Random(seed)
        self._seen, self._earlier_rows = [], copy.deepcopy(photos.rows)

    def row(self):
        return self.chance.choice(self.photos.rows)

    def image(self):
        return self.photos / "img" / self.row()["file"]

    def edit_caption(self):
        self.row()["caption"] = self.chance.choice(
            ["", "a dog", f"edit {self.chance.random():.3f}"]
        )

    def swap_captions(self):
        first, second = self.row(), self.row()
        first["caption"], second["caption"] = second["caption"], first["caption"]

    def swap_images(self):
        first, second = self.row(), self.row()
        first["file"], second["file"] = second["file"], first["file"]

    def overwrite_image(self):
        self.image().write_bytes(jpeg(self.chance.randrange(20)))

    def corrupt_image(self):
        self.image().write_bytes(jpeg(0)[:-150])

    def remove_image(self):
        self.image().unlink(missing_ok=True)

    def touch_images(self):
        for path in (self.photos / "img").iterdir():
            os.utime(path)

    def insert_rows(self):
        self.photos.add(self.chance.randint(1, 3), at=self.chance.randrange(len(self.photos.rows)))

    def delete_row(self):
        self.photos.rows.remove(self.row())

    def rename_key(self):
        self.row()["id"] += ".x"

    def reorder(self):
        self.chance.shuffle(self.photos.rows)

    def restore_rows(self):
        self.photos.rows = copy.deepcopy(self._earlier_rows)

    def rename_encoder(self):
        encoders, (similarity,) = self.photos.spec["image_embeddings"], self.photos.spec["filters"]
        name = similarity["image"].partition("/")[0]
        encoders[f"{name}_2"], similarity["image"] = encoders.pop(name), f"{name}_2/image"

    def change_threshold(self):
        self.photos.spec["filters"][0]["threshold"] = self.chance.uniform(-0.4, 0.2)

    def toggle_option(self):
        options = self.photos.spec["image_embeddings"]["dino"]
        options["normalize"] = not options.get("normalize")

    def toggle_encoder(self):
        encoders = self.photos.spec["text_embeddings"]
        if not encoders.pop("bert", None):
            encoders["bert"] = {"model": self.models.bert}

    def toggle_pixel_cache(self):
        self.photos.spec["preprocess"] = {"cache_pixels": self.chance.random() < 0.5}

    def change_shard_size(self):
        self.photos.spec["shard_size"] = self.chance.randint(2, 6)

    def collect_garbage(self):
        assert self.photos.cli("gc", "pipeline.yaml").status == 0
        self._seen.clear()

    def run(self):
        with model_inputs() as seen:
            result = self.photos.run()
        self._seen += seen
        assert len(self._seen) == len(set(self._seen))
        assert len(seen) >= sum(computed(result).values())
        return result

    def shuffled_edits(self):
        names = [n for n in vars(Editor) if n not in ("row", "image", "run", "shuffled_edits")]
        edits = [getattr(self, name) for name in (*names, "toggle_option") if name[0] != "_"]
        return self.chance.sample(edits, len(edits))


def assert_same_results(first, second):
    ours, theirs = first.data(), second.data()
    tables = [data.table().drop(columns="shard") for data in (ours, theirs)]
    scores = [table.pop("caption_similarity") for table in tables]
    assert tables[0].to_dict("records") == tables[1].to_dict("records")
    np.testing.assert_allclose(*scores, atol=1e-5)
    for key in tables[0].query("status != 'failed' and reason != 'no_text'")["key"]:
        for column in theirs.columns:
            np.testing.assert_allclose(ours.get(key, column), theirs.get(key, column), atol=1e-4)
    exports = [read_tars(project / "shards") for project in (first, second)]
    assert set(exports[0]) == set(exports[1]) == set(tables[0].query("status == 'kept'")["key"])
    for key, sample in exports[0].items():
        np.testing.assert_allclose(sample["dino.npy"], exports[1][key]["dino.npy"], atol=1e-4)
        assert [sample[n] for n in ("jpg", "txt", "json")] == [
            exports[1][key][n] for n in ("jpg", "txt", "json")
        ]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 8))]
)
def test_incremental_results_equal_a_build_from_scratch(photos, models, tmp_path, seed):
    editor = Editor(photos, models, seed)
    editor.run()
    edits = editor.shuffled_edits()
    while edits:
        for _ in range(min(editor.chance.randint(1, 3), len(edits))):
            edits.pop()()
        photos.save()
        planned = computed(photos.configure(limits={"max_lost_share": 1}).plan())
        result = editor.run()
        assert all(count <= planned[column] for column, count in computed(result).items())
        assert result["kept"] + result["filtered"] + result["failed"] == len(photos.rows)

        shutil.rmtree(tmp_path / "scratch", ignore_errors=True)
        scratch = Project(tmp_path / "scratch")
        scratch.spec = copy.deepcopy(photos.spec)
        scratch.spec["source"]["path"] = str(photos / "photos.csv")
        scratch.configure(shard_size=100).run()
        assert_same_results(photos, scratch)
