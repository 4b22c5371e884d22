"""What stops a run before it does harm, and what a run gets past by itself."""

import json
import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from tests.faults.outputs import contents
from tests.inputs.scanning import run_source
from tests.kit import reference
from tests.kit.data import jpeg, read_tars
from tests.kit.project import Photos


def plain(root, models, count):
    project = Photos(root, models, count=count, shard_size=20)
    exports = {"tars": {"kind": "webdataset", "path": "shards"}}
    return project.configure(text_embeddings={}, image_embeddings={}, filters=[], exports=exports)


@pytest.mark.parametrize("slip", ["unmounted", "template", "table"])
def test_a_great_loss_stops_the_run_until_it_is_allowed(tmp_path, models, slip):
    project = plain(tmp_path, models, 30)
    project.run()
    if slip == "unmounted":
        for path in sorted((project / "img").iterdir())[5:]:
            path.unlink()
    elif slip == "template":
        project.spec["source"]["images"] = {"image": "images/{file}"}
    else:
        del project.rows[5:]
    project.configure().save()
    before = contents(project.root)

    cause = "no longer listed" if slip == "table" else "image_missing"
    with pytest.raises(EmbeddingAssetsError, match=f"of the 30 .*{cause}.*max_lost_share: 1"):
        project.run()
    assert contents(project.root) == before
    if slip != "template":
        assert project.configure(limits={"max_lost_share": 1}).run()["kept"] == 5
        assert len(read_tars(project / "shards")) == 5


@pytest.mark.parametrize(
    ("count", "lost", "stops"), [(22, 19, False), (22, 20, True), (42, 21, False), (42, 22, True)]
)
def test_a_loss_is_great_from_twenty_samples_and_over_half(tmp_path, models, count, lost, stops):
    project = plain(tmp_path, models, count)
    project.run()
    del project.rows[:lost]
    project.save()
    if stops:
        with pytest.raises(EmbeddingAssetsError, match=f"{lost} of the {count} samples"):
            project.run()
    else:
        assert project.run()["kept"] == count - lost


def test_a_renamed_folder_is_not_a_loss(project):
    for number in range(25):
        project.write(f"in/old/{number}.jpg", jpeg(number))
    run_source(project, "folder", "in")
    (project / "in/old").rename(project / "in/new")
    project.run()
    assert set(read_tars(project / "shards")) == {f"new/{number}.jpg" for number in range(25)}


def test_files_of_others_in_an_export_folder_are_left_alone(tmp_path, models):
    project = plain(tmp_path, models, 3)
    theirs = [project.write(f"shards/{name}", "mine") for name in ("notes.txt", "00007.tar")]
    project.run()
    del project.rows[0]
    project.save()
    project.run()
    assert project.cli("gc", "pipeline.yaml").status == 0
    assert [path.read_text() for path in theirs] == ["mine", "mine"]


@pytest.mark.parametrize("name", ["00000.tar", "sizes.json"])
def test_a_clash_of_names_is_refused_unless_replacing_is_asked_for(tmp_path, models, name):
    project = plain(tmp_path, models, 3)
    project.write(f"shards/{name}", '{"mine": 1}')
    for _ in range(2):
        with pytest.raises(PipelineError, match=f"{name} is in the way.*existing: replace"):
            project.run()
        assert contents(project / "shards") == {name: b'{"mine": 1}'}

    project.spec["exports"]["tars"]["existing"] = "replace"
    project.configure().run()
    assert len(read_tars(project / "shards")) == 3
    assert json.loads((project / "shards/sizes.json").read_text()) == {"00000.tar": 3}


def test_exports_that_outlive_their_store_are_taken_over_if_they_are_the_same(tmp_path, models):
    project = plain(tmp_path, models, 25)
    project.run()
    before = contents(project / "shards")
    shutil.rmtree(project / "store")
    project.run()
    assert contents(project / "shards") == before


def test_a_model_that_runs_out_of_memory_gets_half_the_batch(tmp_path, models, monkeypatch):
    import torch
    from transformers import Dinov2Model

    sizes, forward = [], Dinov2Model.forward

    def cramped(self, pixel_values, **options):
        sizes.append(len(pixel_values))
        if len(pixel_values) > 2:
            raise torch.OutOfMemoryError
        return forward(self, pixel_values, **options)

    project = plain(tmp_path, models, 16)
    project.configure(image_embeddings={"dino": {"model": models.dino}}, compute={"batch_size": 8})
    monkeypatch.setattr(Dinov2Model, "forward", cramped)
    assert project.run()["kept"] == 16

    assert [size for size in sizes if size > 2] == [8, 4]
    data = project.data()
    for row in project.rows:
        expected = reference.image_vector(models.dino, project / "img" / row["file"])
        np.testing.assert_allclose(data.get(row["id"], "dino/image"), expected, atol=1e-4)


class Hub(BaseHTTPRequestHandler):
    """Describes a gated model, refuses its files, and knows no other."""

    def do_GET(self):
        files = [{"rfilename": name} for name in ("config.json", "model.safetensors")]
        body = json.dumps({"id": "lab/gated", "sha": "a" * 40, "siblings": files}).encode()
        described = self.path.startswith("/api/models/lab/gated")
        self.send_response(200 if described else 403 if "gated" in self.path else 404)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", str(len(body) if described else 0))
        self.end_headers()
        self.wfile.write(body if described else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("model", "status", "remedy"),
    [
        ("lab/unknown", 2, "Check `model:`"),
        ("lab/gated", 2, "hf auth login"),
        ("lab/unreachable", 1, "Check the network"),
    ],
)
def test_a_model_that_cannot_be_had_stops_the_run_at_once(tmp_path, models, model, status, remedy):
    project = plain(tmp_path / "p", models, 2).configure(image_embeddings={"e": {"model": model}})
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        if "unreachable" in model:
            hub.finish_request = lambda *_: None  # It hangs up without a word.
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not re.search("(?i)^hf_|proxy", k)}
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
        environment["HF_HOME"] = str(tmp_path / "cache")
        call = project.command("run", "pipeline.yaml", env=environment)
        hub.shutdown()

    assert call.status == status, call.err
    [message] = call.err.splitlines()
    assert repr(model) in message
    assert remedy in message
    assert not (project / "store/preprocessed").exists()
