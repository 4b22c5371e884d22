"""No slip, bad name or failing device loses work or stops the rest."""

import errno
import os
import re
import shutil
import socket
import subprocess
import tomllib
from itertools import islice

import pytest

import embedding_assets
from embedding_assets.compute.device import is_out_of_memory, room_to_load
from embedding_assets.core.errors import DeviceError, EmbeddingAssetsError
from embedding_assets.exports.destination import Destination
from embedding_assets.pipeline.loading import parse_spec
from embedding_assets.store import files, locks
from embedding_assets.store.locations import Location, Locator
from tests.kit.data import jpeg, read_tars
from tests.kit.project import computed
from tests.safe.kit import HUB, TABLE, TARS, WORDS, texts

ROWS = {f"k{n}": f"text {n}" for n in range(6)}
AS_A_JOB = "run", "pipeline.yaml", "--job-offset", "0", "--job-count", "1"


def test_a_text_in_place_of_a_list_is_refused(project):
    texts(project, ROWS, filters=[{"kind": "where", "column": "id", "in": "keep.txt"}])
    call = project.cli("plan", "pipeline.yaml")
    assert (call.status, "expected a list" in call.err) == (2, True)


def test_a_run_that_would_keep_nothing_leaves_the_exports_and_fails(project):
    texts(project, ROWS, exports=TARS, shard_size=2).run()
    project.configure(filters=[{"kind": "where", "column": "id", "in": ["k9"]}])
    with pytest.raises(EmbeddingAssetsError, match="No sample would be kept"):
        project.run()
    assert set(read_tars(project / "tars")) == set(ROWS)

    project.configure(filters=[{"kind": "where", "column": "id", "in": ["k5"]}]).run()
    assert set(read_tars(project / "tars")) == {"k5"}


def test_gc_deletes_nothing_until_the_folder_of_its_replacement_is_synced(project, monkeypatch):
    texts(project, ROWS, text_embeddings=WORDS).run()
    texts(project, ROWS | {"k0": "edited"}).run()
    unsynced, early, fsync, publish, unlink = set(), [], os.fsync, Location.publish, Location.unlink

    def synced(descriptor):
        unsynced.discard(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def published(path, *arguments, **options):
        status = publish(path, *arguments, **options)
        unsynced.add(os.stat(path.parent).st_ino)
        return status

    monkeypatch.setattr(os, "fsync", synced)
    monkeypatch.setattr(Location, "publish", published)
    monkeypatch.setattr(
        Location, "unlink", lambda path: early.append(bool(unsynced)) or unlink(path)
    )
    assert "compacted 2," in project.cli("gc", "pipeline.yaml").out
    assert set(early) == {False}


def test_gc_on_a_full_disk_still_deletes(project, monkeypatch):
    texts(project, ROWS, text_embeddings=WORDS).run()
    project.configure(text_embeddings={"w": WORDS["w"] | {"salt": 1}}).run()
    texts(project, ROWS | {"k0": "edited"}).run()

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files._Sink, "write", full)
    assert project.cli("gc", "pipeline.yaml").status == 0
    assert (
        len([path for path in (project / "store/embeddings/w/t").iterdir() if path.is_dir()]) == 1
    )
    assert project.data().get("k0", "w/t")[0] == 7


def test_a_second_host_is_refused_where_locks_do_not_reach_it(project, monkeypatch):
    texts(project, ROWS).run()
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.4)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "elsewhere")
        job = locks.Job(project / "store/jobs")
    job._lock.release()  # As it looks from here.
    with pytest.raises(EmbeddingAssetsError, match=r"A job on elsewhere.*nolock"):
        project.run()

    job._ended.set()
    assert project.run()["kept"] == 6
    assert not job.folder.exists()


def test_a_library_status_is_blamed_on_no_sample(project, monkeypatch):
    status = "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"
    monkeypatch.setenv("WORDS_RAISES", status)
    with pytest.raises(DeviceError):
        texts(project, ROWS | {"k1": status}, text_embeddings=WORDS).run()
    assert is_out_of_memory(RuntimeError("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"))


def test_a_gpu_that_torch_has_no_code_for_is_named():
    with pytest.raises(DeviceError, match="no code for this GPU"), room_to_load("a model"):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")


def test_retry_failed_covers_encoder_errors(project, monkeypatch):
    monkeypatch.setenv("WORDS_RAISES", "text 3")
    assert texts(project, ROWS, text_embeddings=WORDS).run()["reasons"] == {"encoder_error": 1}
    monkeypatch.delenv("WORDS_RAISES")
    assert project.run()["failed"] == 1
    result = project.cli(*AS_A_JOB, "--retry-failed", "--json").json()
    assert (result["kept"], computed(result)) == (6, {"w/t": 1})


@pytest.mark.parametrize("filters", [[], [{"kind": "duplicates"}]])
def test_a_job_of_an_array_in_which_every_sample_fails_ends_with_status_1(project, filters):
    texts(project, ROWS, source=TABLE | {"images": {"image": "{id}.jpg"}}, filters=filters)
    call = project.cli(*AS_A_JOB)
    assert (call.status, "No sample succeeded" in call.err) == (1, True)


@pytest.mark.parametrize(
    "keys",
    [["a", "a.npz/b"], ["a.npz/b", "a"], ["/".join(["d" * 200] * 25)], ["/".join("d" * 1200)]],
)
def test_one_samples_name_fails_that_sample_alone(project, keys):
    export = {"kind": "sample_arrays", "path": "out/{key}.npz", "arrays": {"w": "w/t"}}
    texts(
        project, dict.fromkeys(["ok", *keys], "text"), text_embeddings=WORDS, exports={"a": export}
    )
    assert project.run()["reasons"] == {"bad_path": 1}


def test_a_name_too_long_for_a_caption_file_or_a_split_fails_its_sample(project):
    for name in ("ok", "y" * 251):
        project.write(f"in/{name}.jpg", jpeg(0))
        project.write(f"in/{name}.txt", "a photo")
    export = {"kind": "caption_files", "text": "caption", "extension": "caption"}
    project.configure(source={"kind": "folder", "path": "in"}, exports={"c": export})
    assert project.run()["reasons"] == {"bad_path": 1}

    rows = {"a": {"t": "a", "s": "train"}, "b": {"t": "b", "s": "a long caption " * 20}}
    texts(project, rows, store="other", splits={"column": "s"}, exports=HUB)
    assert project.run()["reasons"] == {"bad_path": 1}


def test_a_tar_with_a_long_key_extracts(project):
    texts(project, {"猫" * 40: "a", "猫" * 41: "b"}, exports=TARS).run()
    subprocess.run(["tar", "xf", "00000.tar"], cwd=project / "tars", check=True)
    assert sorted(path.read_text() for path in (project / "tars").glob("*.txt")) == ["a", "b"]


def test_only_a_known_size_refuses_a_run(project, monkeypatch):
    usage = shutil.disk_usage(project.root)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    rows = {f"k{n}": f"text {n}" for n in range(2000)}
    assert (
        texts(project, dict(islice(rows.items(), 200)), text_embeddings=WORDS).run()["kept"] == 200
    )
    assert texts(project, dict(islice(rows.items(), 500))).run()["kept"] == 500
    with pytest.raises(EmbeddingAssetsError, match="would write about"):
        texts(project, rows).run()


def test_a_tag_is_read_though_its_plugin_was_renamed(project):
    texts(
        project, ROWS, text_embeddings=WORDS, exports={"p": {"kind": "parquet", "path": "out"}}
    ).run()
    assert project.cli("tag", "pipeline.yaml", "paper").status == 0
    (project / "words.py").rename(project / "renamed.py")
    project.configure(text_embeddings={"w": {"kind": "renamed:Words"}})

    call = project.command("export", "pipeline.yaml", "--version", "paper", "--to", "again")
    assert call.status == 0, call.err
    assert (project / "again/p/00000.parquet").read_bytes() == (
        project / "out/00000.parquet"
    ).read_bytes()


def test_a_tagged_version_that_is_open_reads_on_during_gc(project):
    texts(project, ROWS, text_embeddings=WORDS).run()
    texts(project, ROWS | {"k6": "added"}).run()
    assert project.cli("tag", "pipeline.yaml", "paper").status == 0
    train = embedding_assets.open_dataset(project.file, "paper").torch(["w/t"])
    assert project.cli("gc", "pipeline.yaml").status == 0
    assert [element["w/t"][0] for element in train] == [6] * 6 + [5]


def test_verify_only_reads_a_store_that_cannot_be_written(project, monkeypatch):
    texts(project, ROWS, text_embeddings=WORDS, exports=TARS).run()

    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "access", lambda _, mode, **__: not mode & os.W_OK)
    monkeypatch.setattr(locks, "_acquire", read_only)
    assert project.cli("verify", "pipeline.yaml").status == 0
    damaged = project.write("store/manifest/00000.parquet", "damaged")
    assert "manifest/00000.parquet" in project.cli("verify", "pipeline.yaml").out
    assert damaged.exists()


def test_an_export_of_a_version_that_was_cut_short_can_be_repeated(project, monkeypatch):
    texts(project, ROWS, exports=TARS, shard_size=2).run()
    with monkeypatch.context() as patch:
        patch.setattr(Destination, "add_to_index", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            project.cli("export", "pipeline.yaml", "--to", "again")
    assert project.cli("export", "pipeline.yaml", "--to", "again").status == 0
    assert (os.listdir(project / "again"), set(read_tars(project / "again/tars"))) == (
        ["tars"],
        set(ROWS),
    )
    assert "in the way" in project.cli("export", "pipeline.yaml", "--to", "again").err


def test_a_line_break_in_a_key_is_spelt_out(project):
    texts(project, ROWS).run()
    texts(project, ROWS | {"a\nRemoved:\n  b": "text"}).run()
    assert "  a\\nRemoved:\\n  b  new in the source" in project.cli("diff", "pipeline.yaml").out


def test_two_slashes_in_a_buckets_key_stay(project):
    source = parse_spec(
        "{name: a, store: b, source: {kind: folder, path: 's3://bucket/x//y/'}}", "file"
    ).source
    assert (
        str(Locator(project.root)(source.path) / "./a//b/../c.jpg") == "s3://bucket/x//y/a//c.jpg"
    )


def test_init_writes_the_trainers_dataset_config_and_names_what_would_stop_it(project):
    for name, caption in {"a": "a cat", "3_dog/b": ""}.items():
        project.write(f"in/{name}.jpg", jpeg(0))
        project.write(f"in/{name}.txt", caption)
    call = project.cli("init", "in", "--recipe", "sdxl")
    assert re.search(r"trainer stops at 1 .*3_dog/b\.txt", call.out)
    config = tomllib.loads((project / "pipeline_dataset.toml").read_text())
    assert config["general"].items() >= {"resolution": 1024, "caption_extension": ".txt"}.items()
    assert config["datasets"][0]["subsets"] == [
        {"image_dir": str(project / "in")},
        {"image_dir": str(project / "in/3_dog"), "num_repeats": 3, "class_tokens": "dog"},
    ]
