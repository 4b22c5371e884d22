"""The command line: exit status, one message for a mistake, and what `--json` prints."""

import json

import numpy as np
import pytest

from tests.kit import reference
from tests.kit.data import csv_text, jpeg, read_tars, tar_bytes
from tests.kit.project import computed


def test_json_is_the_only_output_and_a_broken_image_fails_alone(photos):
    photos.write("img/0003.jpg", jpeg(3)[:-200])
    call = photos.command("run", "pipeline.yaml", "--json", "--batch-size", 2, "--workers", 1)
    result = json.loads(call.out)
    assert call.status == 0
    assert [result[n] for n in ("samples", "kept", "filtered", "failed", "shards")] == [
        8,
        7,
        0,
        1,
        3,
    ]
    assert result["columns"]["dino/image"] == {"computed": 7, "reused": 0}
    assert result["reasons"] == {"image_truncated": 1}
    assert {"read", "decode", "model", "write"} <= set(result["seconds"]["image_embeddings/dino"])
    assert "such as '0003'" in call.err
    assert "telemetry:\n  enabled: false" in (photos / "dagster_home/dagster.yaml").read_text()


def test_shards_limits_the_run_and_a_plain_run_does_the_rest(photos):
    first = photos.cli("run", "pipeline.yaml", "--shards", "1...2", "--json").json()
    assert (first["samples"], computed(first)["dino/image"]) == (5, 5)
    assert photos.outcomes()["0000"] == ("pending", "")
    assert computed(photos.run())["dino/image"] == 3


def test_shards_with_a_dataset_filter_counts_its_rows_and_says_how_to_finish(photos):
    photos.configure(filters=[{"kind": "duplicates"}])
    call = photos.cli("run", "pipeline.yaml", "--shards", "0...1", "--json")
    assert call.json()["columns"]["dino/image"] == {"computed": 6, "reused": 0}
    assert "2 shards: not yet filtered or exported" in call.err
    assert "A filter needs every shard. To finish: embedding-assets run pipeline.yaml" in call.err
    photos.edit_caption("0000", "edited")
    again = photos.cli("run", "pipeline.yaml", "--shards", "0", "--json").json()
    assert again["columns"]["clip_text/caption"] == {"computed": 1, "reused": 2}


def test_plan_warns_of_missing_images(photos):
    for key in ("0002", "0005"):
        (photos / f"img/{key}.jpg").unlink()
    call = photos.cli("plan", "pipeline.yaml")
    assert "2 sample(s) will fail, such as '0002': image_missing: img/0002.jpg" in call.err


def test_images_in_an_exports_folder_below_the_source_are_passed_over_with_a_warning(photos):
    photos.spec["source"] = {"kind": "folder", "path": "img"}
    photos.spec["exports"]["filtered_shards"]["path"] = "img/more"
    photos.write("img/more/00000.tar", "no image")
    assert "passed over" not in photos.configure().cli("plan", "pipeline.yaml").err
    photos.write("img/more/mine.jpg", jpeg(99))
    call = photos.cli("plan", "pipeline.yaml", "--json")
    assert call.json()["samples"] == 8
    assert "more are passed over" in call.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "nothing.yaml"], "There is no pipeline file nothing.yaml"),
        (["run", "pipeline.yaml", "--shards", "2...9"], "within 00000...00002"),
        (["run", "pipeline.yaml", "--device", "gpu"], "Valid choices: auto, cpu"),
        (["run", "pipeline.yaml", "--batch-size", "0"], "batch_size"),
        (["init", "img"], "pipeline.yaml exists"),
        (["init", "nowhere", "-o", "new.yaml"], "was not found"),
        (["demo", "img"], "new or empty folder"),
        (["rum"], "No such command"),
    ],
)
def test_a_wrong_call_gets_status_2_and_one_message(photos, arguments, message):
    call = photos.cli(*arguments)
    assert (call.status, call.out) == (2, "")
    assert message in call.err
    assert "Traceback" not in call.err


def test_a_failed_run_gets_status_1(photos):
    for row in photos.rows:
        photos.write(f"img/{row['file']}", "")
    call = photos.cli("run", "pipeline.yaml", "--json")
    assert (call.status, call.out) == (1, "")
    assert call.err.startswith("error: No sample succeeded. 8 of 8 failed like '0000': image_empty")


def test_a_store_refuses_another_pipeline_and_a_newer_format(photos):
    photos.run()
    assert (
        "belongs to the pipeline 'photos'"
        in photos.configure(name="other").cli("plan", "pipeline.yaml").err
    )
    photos.write("store/embedding-assets.json", '{"format": 99, "pipeline": "other"}')
    assert "has format 99" in photos.cli("plan", "pipeline.yaml").err


def test_a_text_only_pipeline_runs(project, models):
    project.write("texts.csv", csv_text([{"text": "one"}, {"text": "and two"}]))
    source = {"kind": "table", "path": "texts.csv", "texts": {"text": "text"}}
    project.configure(source=source, text_embeddings={"bert": {"model": models.bert}}).run()
    data = project.data()
    assert list(data.table()["text"]) == ["one", "and two"]
    for row in data.table().itertuples():
        expected = reference.text_vector(models.bert, row.text)
        np.testing.assert_allclose(data.get(row.key, "bert/text"), expected, atol=1e-4)


def test_an_image_only_pipeline_runs_from_tars_with_a_shard_for_each(project, models):
    for tar in range(2):
        project.write(
            f"in/{tar}.tar", tar_bytes({f"{tar}{n}.jpg": jpeg(3 * tar + n) for n in range(3)})
        )
    export = {"kind": "webdataset", "path": "out", "arrays": {"v.npy": "dino/image"}}
    result = project.configure(
        source={"kind": "webdataset", "path": "in"},
        image_embeddings={"dino": {"model": models.dino}},
        exports={"filtered_shards": export},
    ).run()
    assert (result["kept"], result["shards"]) == (6, 2)
    expected = reference.image_vector(models.dino, project.write("one.jpg", jpeg(4)))
    np.testing.assert_allclose(read_tars(project / "out")["11"]["v.npy"], expected, atol=1e-4)


def test_each_model_loads_once_across_the_ranges_of_a_run(photos, monkeypatch):
    from embedding_assets.encoders.base import Encoder

    loaded, load = [], Encoder.load
    monkeypatch.setattr(Encoder, "load", lambda self, *a: loaded.append(self) or load(self, *a))
    assert photos.configure(compute={"shards_per_run": 1}).cli("run", "pipeline.yaml").status == 0
    assert len(loaded) == 3
