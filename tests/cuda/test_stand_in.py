"""Whole runs on the CUDA stand-in store what runs on the CPU store."""

import json
import os
import shutil
from collections import Counter

import numpy as np
import pytest

from tests.captions import tiny as captioners
from tests.contracts.test_encoders import VARIANTS
from tests.encoders.plain import assert_close
from tests.kit.dagster import CHECKOUT
from tests.kit.data import encoded, picture
from tests.kit.project import Photos, computed
from tests.scale.kit import Files, numbered

pytestmark = pytest.mark.slow

PLUGIN = """
import torch

from embedding_assets.plugins import TextEncoder


class Lengths(TextEncoder):
    def load(self, device):
        return torch.tensor([1.0, 2.0], device=device)

    def encode(self, weights, texts):
        return torch.tensor([[len(text)] for text in texts], device=weights.device) * weights
"""


def on_the_stand_in(project, code=CHECKOUT, as_a_job=True, **settings):
    """Run the pipeline. Returns the call, and the counts of each process that used a device."""
    shutil.rmtree(logs := project / "logs", ignore_errors=True)
    logs.mkdir()
    workers = 6 if settings.get("in_processes") else 1
    call = project.command(
        json.dumps({"logs": str(logs), **settings}),
        *("run", "pipeline.yaml", "--json", f"--workers={workers}"),
        *("--job-offset=0", "--job-count=1") * as_a_job,
        module="tests.cuda.stand_in",
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (code, CHECKOUT)))},
    )
    return call, [Counter(json.loads(log.read_text())) for log in logs.glob("*.json")]


def stored(project):
    data = project.data()
    return {
        (key, str(column), name): data.get(key, str(column), array=name)
        for column, encoder in project.graph().spec.columns.items()
        for key in data.table()["key"]
        for name in encoder.array_names
    }


def assert_equals_a_run_on_the_cpu(project, tolerance=1e-4):
    found, table = stored(project), project.data().table()
    project.configure(store="on_cpu", compute={"device": "cpu"}).run()
    expected = stored(project)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert_close(found[name], array, tolerance)
    assert table.equals(project.data().table())


def one_encoder(photos, **options):
    dino = photos.spec["image_embeddings"]["dino"] | options
    return photos.configure(
        text_embeddings={}, image_embeddings={"dino": dino}, filters=[], exports={}
    )


def test_every_kind_of_encoder_and_the_captioners(photos, models):
    sections = {"text_embeddings": {"plugin": {"kind": "lengths:Lengths"}}, "image_embeddings": {}}
    for (field, kind), variants in VARIANTS.items():
        for number, (save, options) in enumerate(variants):
            encoder = {"kind": kind, "model": models.made_by(save), "precision": "float32"}
            fields = {"fields": ["caption"]} if field == "text" else {}
            sections[f"{field}_embeddings"][f"{field}_{kind}{number}"] = encoder | options | fields
    sections["generated_texts"] = {
        save.__name__: {"model": models.made_by(save), "precision": "float32", "max_new_tokens": 4}
        for save in (captioners.llava, captioners.idefics, captioners.blip)
    }
    photos.write("lengths.py", PLUGIN)

    call, (counts,) = on_the_stand_in(photos.configure(**sections, filters=[], exports={}))

    assert call.json()["kept"] == 8
    assert counts["late copies"] > 0 < counts["pinned uploads"]
    assert_equals_a_run_on_the_cpu(photos)


def test_both_devices_work_with_no_option_set_and_each_server_keeps_to_its_own(tmp_path, models):
    photos = one_encoder(Photos(tmp_path, models, count=24, shard_size=2))

    call, counts = on_the_stand_in(photos, in_processes=True)

    assert computed(call.json()) == {"dino/image": 24}
    used = [[name for name in found if name.startswith("operations")] for found in counts]
    assert sorted(used) == [["operations on cuda:0"], ["operations on cuda:1"]]
    assert all(found["late copies"] for found in counts)
    assert_equals_a_run_on_the_cpu(photos, 0.05)  # A GPU computes in bfloat16 by default.


def test_a_large_exact_search_for_near_copies_runs_on_the_gpu(project):
    planted = {f"z{n}": f"topic{n}-{n * 4000 + 7}" for n in range(3)}
    files = numbered(3, 17_000) | {3: [(key, f"{text} a") for key, text in planted.items()]}
    project = Files(project.root, files)
    project.run()
    project.configure(filters=[{"kind": "duplicates", "column": "v/t", "exact": True}])

    call, counts = on_the_stand_in(project, as_a_job=False, in_processes=True)

    assert call.json()["filtered"] == 3
    assert sum(found["operations on cuda:0"] for found in counts) > 50
    assert {key: reason for key, (_, reason) in project.outcomes().items() if reason} == {
        key: f"duplicates: near copy of {text.replace('topic', 'k')}"
        for key, text in planted.items()
    }


def test_a_list_of_devices_leaves_the_others_alone(photos):
    one_encoder(photos, precision="float32").configure(compute={"device": ["cuda:1"]})
    _, (counts,) = on_the_stand_in(photos)
    assert counts["operations on cuda:1"] > counts["operations on cuda:0"] == 0
    assert_equals_a_run_on_the_cpu(photos)


def test_a_batch_that_runs_out_of_memory_is_halved(photos):
    one_encoder(photos, precision="float32").configure(shard_size=8)
    call, (counts,) = on_the_stand_in(photos, most_rows=3)
    assert (call.json()["kept"], counts["out of memory"]) == (8, 2)
    assert_equals_a_run_on_the_cpu(photos)


def test_a_device_that_dies_fails_no_sample_and_the_next_run_goes_on(photos):
    one_encoder(photos, precision="float32").configure(compute={"batch_size": 1})
    call, _ = on_the_stand_in(photos, dies_after=7)
    assert (call.status, "The device failed" in call.err, "Traceback" in call.err) == (
        1,
        True,
        False,
    )

    result = on_the_stand_in(photos)[0].json()

    assert (result["kept"], 0 < computed(result)["dino/image"] < 8) == (8, True)
    assert_equals_a_run_on_the_cpu(photos)


def test_pixels_that_nvjpeg_decoded_stay_on_the_device(photos):
    photos.write("img/0001.jpg", encoded(picture(1), "PNG"))
    one_encoder(photos).configure(compute={"nvjpeg": True}, preprocess={"cache_pixels": False})
    _, (counts,) = on_the_stand_in(photos)
    assert (counts["decoded on the device"], counts["pixels downloaded"]) == (7, 0)
    assert_equals_a_run_on_the_cpu(photos, 0.05)


@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("compute/inference.py", "end.synchronize()", "pass"),
        ("compute/inference.py", "self.forward(self.move(batch))", "self.forward(batch)"),
        ("encoders/models/loading.py", ".to(device.target)", ""),
    ],
    ids=["no event wait", "inputs not moved", "weights not moved"],
)
def test_the_stand_in_fails_a_run_with_a_planted_fault(photos, tmp_path, file, right, wrong):
    call, _ = on_the_stand_in(one_encoder(photos), with_a_fault(tmp_path, file, right, wrong))
    assert call.status != 0
    assert "device not ready" in call.err or "on the same device" in call.err


def test_an_event_before_the_copies_stores_garbage(photos, tmp_path):
    """This fault raises nothing, on a real GPU either. Only the comparison of values finds it."""
    right = "self._last_end or start, device.mark()"
    code = with_a_fault(tmp_path, "compute/inference.py", right, "start, start")
    on_the_stand_in(one_encoder(photos, precision="float32"), code)[0].json()
    assert all(np.all(array == 77) for array in stored(photos).values())
    with pytest.raises(AssertionError):
        assert_equals_a_run_on_the_cpu(photos)


def with_a_fault(folder, file, right, wrong):
    """Return a folder with a copy of the package, in which one piece of code is replaced."""
    path = shutil.copytree(CHECKOUT / "embedding_assets", folder / "code/embedding_assets") / file
    assert path.read_text().count(right) == 1
    path.write_text(path.read_text().replace(right, wrong))
    return folder / "code"
