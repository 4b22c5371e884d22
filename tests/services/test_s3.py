"""Source, store and exports in a real S3 server."""

import json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from embedding_assets.core.errors import EmbeddingAssetsError
from embedding_assets.stages.embed import EmbedStage
from embedding_assets.store import leases
from embedding_assets.store import s3 as remote
from embedding_assets.store.locations import Locator
from tests.kit import reference
from tests.kit.data import encoded, jpeg, picture, tar_bytes
from tests.kit.project import computed
from tests.kit.watching import run_without_a_model
from tests.services.servers import KEY, SECRET

pytestmark = pytest.mark.services


def test_the_rerun_table_holds_with_over_a_thousand_objects_under_one_prefix(
    bucket, models, tmp_path
):
    photos = bucket(count=1020, shard_size=400)
    s3, image = photos.s3, lambda key: f"{photos.prefix}/img/{key}.jpg"
    photos.write("img/0001.jpg", jpeg(1)[:-200])
    photos.write("img/0500.jpg", encoded(picture(5000), "BMP"))
    s3.rm(image("1010"))
    first = photos.cli("run", "pipeline.yaml", "--json").json()
    assert (first["kept"], first["failed"], first["shards"]) == (1018, 2, 3)
    expected = reference.image_vector(models.dino, Image.open(s3.open(image("1019"))))
    np.testing.assert_allclose(photos.exported()["1019"]["dino.npy"], expected, atol=1e-4)
    np.testing.assert_allclose(photos.data().get("1019", "dino/image"), expected, atol=1e-4)

    before = photos.tars()
    assert photos.rerun() == [0, 0, 0]
    photos.write("img/0007.jpg", jpeg(7))
    photos.rows.reverse()
    photos.save()
    assert photos.rerun() == [0, 0, 0]
    assert photos.tars() == before

    photos.edit_caption("0900", "another caption")
    assert photos.rerun() == [1, 0, 0]
    assert [name for name, facts in photos.tars().items() if facts != before[name]] == ["00002.tar"]
    photos.write("img/0500.jpg", encoded(picture(5001), "BMP"))
    assert photos.rerun() == [0, 1, 1]
    gone = photos.rows.pop(100)["id"]
    photos.add(3, at=0)
    assert photos.rerun() == [3, 3, 3]
    photos.write("img/1010.jpg", jpeg(1010))
    assert photos.rerun() == [0, 1, 1]
    assert set(photos.exported()) == {row["id"] for row in photos.rows} - {"0001", gone}

    scores = photos.data().table().set_index("key")["caption_similarity"].dropna().sort_values()
    photos.spec["filters"][0]["threshold"] = float(scores.iloc[-11])
    assert photos.configure().rerun() == [0, 0, 0]
    assert set(photos.exported()) == set(scores.index[-10:])

    shutil.copytree(models.bert, tmp_path / "bert")
    photos.spec["text_embeddings"]["extra"] = {"model": str(tmp_path / "bert")}
    assert photos.configure().rerun() == [0, 1022, 0, 0]
    photos.spec["text_embeddings"]["extra"]["normalize"] = True
    assert photos.configure().rerun() == [0, 1022, 0, 0]
    weights = load_file(tmp_path / "bert/model.safetensors")
    weights["pooler.dense.bias"] += 1
    save_file(weights, tmp_path / "bert/model.safetensors", {"format": "pt"})
    assert photos.rerun() == [0, 1022, 0, 0]

    moved = photos.prefix.replace("/data", "/moved")
    photos.move("", f"{moved}/")
    assert photos.point_at(moved).rerun() == [0, 0, 0, 0]
    assert len(photos.exported()) == 10


def test_a_renamed_subfolder_computes_nothing_and_our_own_files_are_passed_over(bucket):
    photos = bucket(count=1)
    photos.s3.rm(f"{photos.prefix}/img", recursive=True)
    for number in range(5):
        name = f"{'cats' if number % 2 else 'dogs'}/{number} #é"
        photos.write(f"{name}.jpg", jpeg(number))
        photos.write(f"{name}.txt", f"animal {number}")
    photos.spec["source"] = {"kind": "folder"}
    assert photos.point_at(photos.prefix, "").rerun() == [5, 5, 5]
    photos.move("cats", f"{photos.prefix}/kittens")
    assert photos.rerun() == [0, 0, 0]
    assert photos.exported()["kittens/3 #é.jpg"]["txt"] == b"animal 3"
    photos.write("dogs/0 #é.txt", "a new caption")
    assert photos.rerun() == [1, 0, 0]


def noise_tar(number):
    chance = np.random.default_rng(number)
    images = [Image.fromarray(chance.integers(0, 256, (700, 700, 3), np.uint8)) for _ in range(4)]
    members = {
        f"{number}{n}.png": encoded(image, "PNG", compress_level=0)
        for n, image in enumerate(images)
    }
    return tar_bytes(members | {name.replace("png", "txt"): f"noise {name}" for name in members})


@pytest.mark.parametrize(("cache_gb", "passes"), [(20, 1), (0.014, 2)], ids=["roomy", "two tars"])
def test_tars_are_read_at_most_twice_and_a_new_one_alone(bucket, relay, cache_gb, passes):
    photos, tars = bucket(count=1), [noise_tar(number) for number in range(6)]
    for number, tar in enumerate(tars[:5]):
        photos.write(f"in/{number}.tar", tar)
    photos.spec |= {
        "source": {"kind": "webdataset"},
        "shard_size": None,
        "compute": {"cache_gb": cache_gb},
    }
    photos.point_at(photos.prefix, "in/*.tar")
    relay.reset()
    assert photos.command("run", "pipeline.yaml", "--json").json()["kept"] == 20
    assert (
        max(map(relay.fetched.count, {name for name in relay.fetched if "/in/" in name})) == passes
    )
    if passes == 1:  # Every byte from the server counts here, the store's and the headers too.
        assert sum(relay.sizes) < 2 * sum(map(len, tars[:5]))

    photos.write("in/5.tar", tars[5])
    relay.reset()
    assert computed(photos.command("run", "pipeline.yaml", "--json").json())["dino/image"] == 4
    assert {name.rpartition("/")[2] for name in relay.fetched if "/in/" in name} == {"5.tar"}


def test_each_pipelines_cache_stays_within_its_own_bound(bucket):
    photos, bound = bucket(count=8), 3 * len(jpeg(0))
    small, large = Locator(photos.root, bound / 1e9), Locator(photos.root, 1)
    for number in range(8):
        address = f"s3://{photos.prefix}/img/{number:04d}.jpg"
        with small(address).on_disk() as file, large(address).on_disk() as other:
            assert file.read_bytes() == jpeg(number)
            assert sum(path.stat().st_size for path in file.parent.iterdir()) <= bound
    assert sum(path.stat().st_size for path in other.parent.iterdir()) > 2 * bound


@pytest.mark.parametrize("outlasts_the_retries", [False, True])
def test_a_server_restart_in_mid_run_is_survived_or_resumed(
    bucket, weed, monkeypatch, outlasts_the_retries
):
    photos, build, restart = bucket(), EmbedStage.build, threading.Thread(target=weed.start)
    monkeypatch.setattr(remote, "_PAUSES", [0.1] * 2 if outlasts_the_retries else [1] * 200)

    killed = threading.Event()

    def interrupted(self, unit, *rest):
        """The server dies when the first shard's vectors are stored, and no others."""
        if self.encoder == "dino" and unit.name != "00000":
            assert killed.wait(60)
        build(self, unit, *rest)
        if self.encoder == "dino" and not killed.is_set():
            weed.kill()
            killed.set()
            if not outlasts_the_retries:
                restart.start()

    monkeypatch.setattr(EmbedStage, "build", interrupted)
    if outlasts_the_retries:
        call = photos.cli("run", "pipeline.yaml")
        assert call.status == 1
        assert call.err.startswith("error: The object store does not answer")
        restart.start()
        restart.join()
        monkeypatch.setattr(remote, "_PAUSES", [1] * 200)
    assert computed(photos.run())["dino/image"] == (5 if outlasts_the_retries else 8)
    restart.join()
    assert len(photos.exported()) == 8
    assert photos.cli("verify", "pipeline.yaml").status == 0


def test_verify_and_gc_work_on_objects(bucket):
    photos = bucket()
    photos.run()
    (segment,) = photos.s3.glob(f"{photos.prefix}/store/embeddings/dino/**/00001-*.h5")
    data = photos.s3.cat(segment)
    photos.s3.pipe(segment, data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    assert f"damaged: s3://{segment}" in photos.cli("verify", "pipeline.yaml").out
    assert photos.rerun() == [0, 0, 3]

    photos.write("store/embeddings/notes.txt", "mine")
    photos.edit_caption("0000", "edited")
    del photos.spec["image_embeddings"]["dino"], photos.spec["exports"]["filtered_shards"]["arrays"]
    photos.configure().run()
    vector = photos.data().get("0001", "clip_text/caption")
    assert photos.below("store/embeddings/dino")
    assert photos.cli("gc", "pipeline.yaml").status == 0
    assert not photos.below("store/embeddings/dino")
    assert photos.s3.cat(f"{photos.prefix}/store/embeddings/notes.txt") == b"mine"
    np.testing.assert_array_equal(photos.data().get("0001", "clip_text/caption"), vector)
    with photos.graph() as running:
        running.store.open()
        assert "Another job is using" in photos.cli("gc", "pipeline.yaml").err


def test_arrays_are_reused_from_objects_and_a_tagged_version_comes_back(bucket, photos):
    far = bucket()
    far.run()
    tars = {n.rpartition("/")[2]: far.s3.cat(n) for n in far.below("shards")}
    assert far.cli("tag", "pipeline.yaml", "paper").status == 0
    far.edit_caption("0000", "edited")
    del far.rows[4]
    far.save()
    assert far.rerun() == [1, 0, 0]
    found = far.cli("diff", "pipeline.yaml", "--json").json()
    assert (found["removed"], found["changed"]) == (["0004"], ["0000"])
    assert far.cli("gc", "pipeline.yaml").status == 0
    assert far.cli("export", "pipeline.yaml", "--version", "paper", "--to", "again").status == 0
    assert {p.name: p.read_bytes() for p in (far / "again/filtered_shards").iterdir()} == tars

    stored = far.s3.cat(far.below("store"))
    photos.configure(reuse=[f"s3://{far.prefix}/store", "s3://no-such-bucket/store"])
    (warning,) = run_without_a_model(photos)["warnings"]
    assert "no-such-bucket" in warning
    assert far.s3.cat(far.below("store")) == stored
    assert {p.name: p.read_bytes() for p in (photos / "shards").glob("*.*")} == tars


def test_the_other_exports_are_the_same_bytes_as_on_a_disk(bucket, photos):
    def exports(root):
        vectors = {"v": "dino/image"}
        return {
            "table": {"kind": "parquet", "path": f"{root}/out/table", "arrays": vectors},
            "one": {"kind": "embeddings_h5", "path": f"{root}/out/all.h5", "arrays": vectors},
            "each": {"kind": "sample_h5", "path": f"{root}/out/each/{{id}}.h5", "arrays": vectors},
        }

    far = bucket()
    for project, root in ((photos, "."), (far, f"s3://{far.prefix}")):
        project.configure(exports=exports(root)).run()
        project.rows.pop()
        project.edit_caption("0002", "edited")
        project.run()
    near = {
        str(p.relative_to(photos / "out")): p.read_bytes() for p in (photos / "out").rglob("*.*")
    }
    objects = far.s3.cat(far.s3.find(f"{far.prefix}/out"))
    assert len(near) == 3 + 1 + 7
    assert {name.partition("/out/")[2]: data for name, data in objects.items()} == near


def test_credentials_reach_neither_the_store_nor_the_history_nor_an_error(bucket, monkeypatch):
    photos = bucket()
    call = photos.command("run", "pipeline.yaml")
    assert call.status == 0, call.err
    written = [
        *photos.s3.cat(photos.below("")).values(),
        (call.out + call.err).encode(),
    ]
    written += [
        path.read_bytes() for path in (photos / "dagster_home").rglob("*") if path.is_file()
    ]
    assert not any(word.encode() in data for data in written for word in (KEY, SECRET))

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "WRONGKEYID")
    with pytest.raises(
        EmbeddingAssetsError, match=r"was refused \(403 InvalidAccessKeyId\).*AWS_ACCESS_KEY_ID"
    ) as raised:
        photos.run()
    assert "WRONGKEYID" not in str(raised.value)


def test_jobs_of_an_array_share_a_store_in_object_storage(bucket):
    photos = bucket(count=12, shard_size=2)
    command = [
        sys.executable,
        "-m",
        "embedding_assets",
        "run",
        photos.file,
        "--json",
        "--job-count=3",
    ]
    jobs = [
        subprocess.Popen([*command, f"--job-offset={n}"], stdout=subprocess.PIPE) for n in range(3)
    ]
    assert [computed(json.loads(job.communicate()[0]))["dino/image"] for job in jobs] == [4, 4, 4]
    assert photos.rerun() == [0, 0, 0]
    assert len(photos.exported()) == 12
    assert not photos.below("store/locks") + photos.below("store/jobs")


def test_a_lease_keeps_others_out_and_one_that_is_not_renewed_expires(bucket, monkeypatch):
    photos, inside, most = bucket(count=1), [], []
    path = Locator(photos.root)(f"s3://{photos.prefix}/lock")

    def work():
        for _ in range(5):
            with leases.Lease(path):
                inside.append(1)
                path.exists()
                most.append(len(inside))
                inside.pop()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert most == [1] * 20

    monkeypatch.setattr(leases, "_EXPIRY_SECONDS", 1)
    path.put(json.dumps(["token", "another host", os.getpid(), 0]).encode())
    with leases.Lease(path):
        assert b"another host" not in path.read_bytes()
    assert not path.exists()


def test_a_shard_costs_few_requests_and_an_idle_one_next_to_none(bucket, relay):
    photos, requests = bucket(count=1), []
    relay.intercept = requests.append
    photos.spec |= {"source": {"kind": "webdataset"}, "shard_size": None}

    def counts(shards):
        for n in range(shards):
            members = {f"{n}.jpg": jpeg(n), f"{n}.txt": f"photo {n}"}
            photos.s3.pipe(f"{photos.prefix}{shards}/in/{n}.tar", tar_bytes(members))
        prefix, found = photos.prefix, []
        photos.point_at(f"{prefix}{shards}", "in/*.tar")
        for rows in (shards, 0):
            requests.clear()
            call = photos.cli("run", "pipeline.yaml", "--json")
            assert set(computed(call.json()).values()) == {rows}
            found.append(len(requests))
        photos.prefix = prefix
        return np.array(found)

    first, idle = (counts(7) - counts(2)) / 5
    print(f"Requests for each shard: {first} on a first run, {idle} on an idle one.")
    assert first <= 100
    assert idle <= 2
