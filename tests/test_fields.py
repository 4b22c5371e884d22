"""A text field that a column backs is used like any other, by kinds that know nothing of it."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from embedding_assets.core.references import ColumnName
from embedding_assets.execution import graph
from embedding_assets.pipeline.spec import Spec
from embedding_assets.stages.base import Stage, Table
from embedding_assets.store.column_update import ColumnUpdate
from embedding_assets.store.columns import Column
from embedding_assets.store.fields import TextField
from tests.kit import reference
from tests.kit.data import jpeg, read_tars
from tests.kit.project import computed

SIZES = ColumnName("sizes", "image")


def described(image):
    return f"{len(image)} bytes"


class Describe(Stage):
    """Writes a text for each image, as a captioner would."""

    description, formats = "Each image's size, in words.", ("hdf5",)

    def __init__(self, dataset):
        super().__init__("describe", dataset, [Table.MANIFEST], [SIZES])
        self.column = Column(self.store.embeddings(SIZES), "v1")

    def settings(self):
        return None

    def metadata(self, partition):
        return {}

    def version(self, partition, inputs):
        return self.column.version(partition, inputs)

    def build(self, built, inputs, stats):
        shard = built.open(self.dataset)
        images = shard.fields["image"]
        requests = images.requests(shard.samples.values())
        with ColumnUpdate(self.store, self.column, shard.name, requests) as update:
            for digest, request in update.missing.items():
                text = described(shard.value(request.key, images))
                update.add(digest, {"text": np.frombuffer(text.encode(), np.uint8)})
            update.commit(inputs)
        self.column.make_current(self.store)


@pytest.fixture
def photos(photos, models, monkeypatch):
    fields, connected = Spec.fields.fget, graph._connected
    monkeypatch.setattr(Spec, "fields", property(lambda s: [*fields(s), TextField("auto", SIZES)]))
    monkeypatch.setattr(graph, "_connected", lambda s: connected([*s, Describe(s[0].dataset)]))
    return photos.configure(
        text_embeddings={"clip_text": {"model": models.clip}},
        image_embeddings={"clip_image": {"model": models.clip}},
        filters=[photos.spec["filters"][0] | {"text": "clip_text/auto"}],
        exports={
            "tars": {"kind": "webdataset", "path": "tars", "arrays": {"a.npy": "clip_text/auto"}},
            "table": {"kind": "parquet", "path": "table"},
        },
    )


def test_it_is_encoded_filtered_on_exported_and_read(photos, models):
    assert set(computed(photos.run())) == {
        "clip_text/caption",
        "clip_text/auto",
        "clip_image/image",
    }
    texts = {f"{number:04d}": described(jpeg(number)) for number in range(8)}
    table, samples = photos.data().table().set_index("key"), read_tars(photos / "tars")
    assert table["auto"].to_dict() == texts
    assert pq.read_table(photos / "table")["auto"].to_pylist() == list(texts.values())
    for key, text in texts.items():
        vector = reference.text_vector(models.clip, text)
        assert samples[key]["auto.txt"] == text.encode()
        np.testing.assert_allclose(samples[key]["a.npy"], vector, atol=1e-4)
        image = reference.image_vector(models.clip, photos / f"img/{key}.jpg")
        assert table["caption_similarity"][key] == pytest.approx(
            reference.cosine(vector, image), abs=1e-4
        )


def test_it_follows_its_column_row_by_row(photos):
    photos.run()
    photos.write("img/0004.jpg", jpeg(4, (90, 90)))
    assert computed(photos.run()) == {
        "clip_text/caption": 0,
        "clip_text/auto": 1,
        "clip_image/image": 1,
    }
    assert read_tars(photos / "tars")["0004"]["auto.txt"] == described(jpeg(4, (90, 90))).encode()


def test_only_the_stages_that_read_it_wait_for_it(photos):
    def followers():
        stages = photos.graph().stages
        return {s.name for s in stages if "describe" in [parent.name for parent in s.upstream]}

    assert followers() == {"text_embeddings/clip_text", "selection", "tars", "table"}
    photos.write("img/0002.jpg", jpeg(2, (300, 300)))
    gate = {"kind": "text_length", "field": "auto", "min": len("1000 bytes")}
    assert computed(photos.configure(filters=[gate]).run())["clip_image/image"] == sum(
        (photos / f"img/{row['file']}").stat().st_size >= 1000 for row in photos.rows
    )
    assert "image_embeddings/clip_image" in followers()
