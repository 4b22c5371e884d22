"""Hub models, through the real client and its real cache, from a small server of our own."""

import hashlib
import json
import logging
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from embedding_assets import load_encoder
from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.encoders import checkpoints
from embedding_assets.encoders.text import TextEncoder
from embedding_assets.legacy.encoders import corrections_of
from embedding_assets.pipeline.loading import load_pipeline
from tests.encoders.plain import assert_close
from tests.encoders.stored import store_texts
from tests.encoders.test_loading import edit_weights, shift_the_pooler
from tests.kit import reference
from tests.kit.project import Project
from tests.kit.watching import model_inputs

OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, self.path.partition("?")[0].split("/")
        is_question = parts[1:3] == ["api", "models"]
        if not is_question and "resolve" not in parts:
            return self.reply(404)
        hub.questions += is_question
        kind = "question" if is_question else "file"
        if hub.busy[kind]:
            hub.busy[kind] -= 1
            return self.reply(429, **{"Retry-After": "0"})
        revision = (parts[6:] or ["main"])[0] if is_question else parts[4]
        commit = {"main": hub.main, "v2": NEW}.get(revision, revision)
        if not (hub.commits / commit).exists():
            return self.reply(404)
        if is_question:
            paths = filter(Path.is_file, (folder := hub.commits / commit).rglob("*"))
            files = [{"rfilename": str(path.relative_to(folder))} for path in paths]
            described = {"id": "org/bert", "sha": commit, "siblings": files}
            return self.reply(200, json.dumps(described).encode())
        body = (hub.commits / commit).joinpath(*parts[5:]).read_bytes()
        headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit}
        return self.reply(200, body, **headers)

    do_HEAD = do_GET

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """One repository of two commits. `busy` is how many more requests get a 429."""

    def __init__(self, root, model, patch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.cache, self._patch = root / "hub", root / "cache", patch
        self.main, self.questions, self.busy = OLD, 0, {"question": 0, "file": 0}
        shutil.copytree(model, self.commits / OLD)
        newer = shutil.copytree(model, self.commits / NEW)
        edit_weights(newer / "model.safetensors", shift_the_pooler)
        (self.commits / OLD / "pytorch_model.bin").write_text("the same weights again")
        address = f"http://127.0.0.1:{self.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            patch.setattr(huggingface_hub.constants, name, value)

    def set_offline(self, offline):
        self._patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)

    def vector(self, commit):
        return reference.text_vector(str(self.commits / commit), "a cat")


@pytest.fixture
def hub(tmp_path, models, monkeypatch):
    with Hub(tmp_path, models.bert, monkeypatch) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


def test_a_hub_model_stays_at_its_first_commit_until_revision_moves_it(texts, project, hub):
    texts(["a dog"], model="org/bert")
    assert not list(hub.cache.rglob("pytorch_model.bin"))
    hub.main = NEW

    assert_close(texts(["a cat"], model="org/bert")[0], hub.vector(OLD))
    assert_close(load_encoder(project.file, "it").encode("a cat")["embedding"][0], hub.vector(OLD))
    assert hub.questions == 1
    assert_close(texts(["a cat"], model="org/bert", revision="v2")[0], hub.vector(NEW))


def test_a_pipeline_that_reuses_a_store_takes_its_commit(texts, project, hub, tmp_path):
    texts(["a dog"], model="org/bert")
    hub.main = NEW
    other = Project(tmp_path / "other").configure(reuse=[str(project / "store")])
    with model_inputs() as seen:
        dog, cat = store_texts(other, ["a dog", "a cat"], model="org/bert")
    assert len(seen) == hub.questions == 1
    assert_close(cat, hub.vector(OLD))
    assert dog.tobytes() == project.data().get("0", "it/text").tobytes()


def test_an_up_to_date_pipeline_needs_neither_the_hub_nor_its_cache(texts, hub):
    texts(["a cat"], model="org/bert")
    hub.set_offline(True)
    shutil.rmtree(hub.cache)
    assert_close(texts(["a cat"], model="org/bert")[0], hub.vector(OLD))
    with pytest.raises(EmbeddingAssetsError, match="hub cannot be reached"):
        texts(["a dog"], model="org/bert")


def test_a_new_store_finds_a_cached_model_with_no_network(texts, project, hub):
    texts(["a cat"], model="org/bert")
    shutil.rmtree(project / "store")
    hub.set_offline(True)
    assert_close(texts(["a cat"], model="org/bert")[0], hub.vector(OLD))


def test_a_half_cached_model_is_not_pinned_without_its_weights(texts, hub):
    assert Path(huggingface_hub.hf_hub_download("org/bert", "config.json")).exists()
    hub.set_offline(True)
    with pytest.raises(EmbeddingAssetsError, match="hub cannot be reached"):
        texts(["a cat"], model="org/bert")
    hub.set_offline(False)
    assert_close(texts(["a cat"], model="org/bert")[0], hub.vector(OLD))


def test_an_unknown_revision_is_the_users_mistake(texts, hub):
    with pytest.raises(PipelineError, match=r"HTTP 404.*`revision:`"):
        texts(["a cat"], model="org/bert", revision="nope")


def test_offline_each_revision_is_told_from_the_other(texts, project, hub):
    for revision in (None, "v2"):
        texts(["a cat"], model="org/bert", revision=revision)
    shutil.rmtree(project / "store")
    hub.set_offline(True)
    for revision, commit in ((None, OLD), ("v2", NEW), ("main", OLD), (NEW, NEW)):
        assert_close(texts(["a cat"], model="org/bert", revision=revision)[0], hub.vector(commit))


def test_offline_another_revision_never_stands_for_main(texts, hub):
    texts(["a cat"], model="org/bert", revision="v2")
    hub.set_offline(True)
    with pytest.raises(EmbeddingAssetsError, match="nor in the download cache"):
        texts(["a cat"], model="org/bert")


def test_offline_a_snapshot_with_no_ref_is_used_if_it_is_the_only_one(texts, project, hub):
    def download(commit):
        for file in (hub.commits / NEW).iterdir():
            huggingface_hub.hf_hub_download("org/bert", file.name, revision=commit)
        assert not list(hub.cache.glob("*/refs/*"))
        (hub.cache / f"models--org--bert/snapshots/{commit}/.gitattributes").touch()
        hub.set_offline(True)

    download(OLD)
    assert_close(texts(["a cat"], model="org/bert")[0], hub.vector(OLD))
    shutil.rmtree(project / "store")
    hub.set_offline(False)
    download(NEW)
    with pytest.raises(EmbeddingAssetsError, match="set `revision:`"):
        texts(["a cat"], model="org/bert")


def test_a_429_is_tried_again(texts, hub, caplog):
    caplog.set_level(logging.INFO, "huggingface_hub")
    hub.busy = {"question": 2, "file": 1}
    assert_close(texts(["a cat"], model="org/bert")[0], hub.vector(OLD))
    assert hub.busy == {"question": 0, "file": 0}
    assert logging.getLogger("huggingface_hub").level == logging.INFO


def test_a_hub_that_stays_busy_is_named(texts, hub):
    hub.busy["question"] = 100
    with pytest.raises(EmbeddingAssetsError, match=r"too busy.*HTTP 429"):
        texts(["a cat"], model="org/bert")


def test_corrections_are_told_with_neither_the_hub_nor_its_cache(texts, project, hub):
    texts(["a cat"], model="org/bert")
    hub.set_offline(True)
    shutil.rmtree(hub.cache)
    pipeline = load_pipeline(project.file)
    encoder = pipeline.spec.encoders["it"]
    found = corrections_of(encoder, encoder.resolve(project.root, pipeline.store()))
    assert [correction.name for correction in found] == ["fix_text_false"]


def test_a_cache_that_may_lack_modules_json_does_not_pass_for_the_whole_model(texts, hub):
    for file in (hub.commits / NEW).iterdir():
        huggingface_hub.hf_hub_download("org/bert", file.name, revision=NEW)
    hub.set_offline(True)
    with pytest.raises(EmbeddingAssetsError, match="hf download org/bert"):
        texts(["a cat"], model="org/bert")
    hub.set_offline(False)
    assert_close(texts(["a cat"], model="org/bert")[0], hub.vector(NEW))


def test_a_store_that_a_partial_cache_struck_is_corrected(texts, project, hub, models, monkeypatch):
    from sentence_transformers import SentenceTransformer

    (model := SentenceTransformer(models.bert)).save(str(hub.commits / NEW))
    partial = [file.name for file in Path(models.bert).iterdir()]
    with monkeypatch.context() as patch:  # As an earlier release pinned it and ran it.
        patch.setattr(checkpoints, "find_commit", lambda *_: (NEW, partial, False))
        patch.setattr(TextEncoder, "_refuse_a_partial_snapshot", lambda *_: None)
        wrong = texts(["a cat"], model="org/bert")[0]
    assert not np.allclose(wrong, model.encode("a cat"), atol=0.01)
    assert_close(texts(["a cat"], model="org/bert")[0], model.encode("a cat"))
