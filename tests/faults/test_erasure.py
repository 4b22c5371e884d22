"""`gc` erases what is excluded, from tagged versions too, and nothing else."""

import shutil
from unittest import mock

import h5py
import numpy as np
import pytest

import embedding_assets
from embedding_assets.core.digests import digest_bytes
from embedding_assets.maintenance.gc import collect
from embedding_assets.sources.source_images import SourceImages
from embedding_assets.store.erasure import is_image
from embedding_assets.store.store import Store
from tests.curation.takedowns import Takedowns, near_copy
from tests.faults.outputs import contents
from tests.kit.data import jpeg, read_tars
from tests.kit.project import computed
from tests.kit.watching import run_without_a_model

EXCLUDED = {"0001", "copy", "near", "gone"}
COLUMNS = ("dino/image", "clip_text/caption")


def rows_in(folder):
    """The bytes of every row of every segment, whether or not a receipt points to it."""
    rows = set()
    for path in folder.rglob("*.h5"):
        with h5py.File(path) as file:
            for group in file.values():
                values, offsets = group["values"][:], group["offsets"][:]
                rows |= {part.tobytes() for part in np.split(values, offsets[1:-1])}
    return rows


def arrays_of(data, keys):
    return {(key, column): data.get(key, column).tobytes() for key in keys for column in COLUMNS}


@pytest.fixture
def photos(tmp_path, models):
    """The tag `paper` has a near copy that has gone since, and another caption for 0000."""
    photos = Takedowns(tmp_path / "photos", models)
    photos.add_image("gone", near_copy(1, 80))
    photos.run()
    photos.do("tag", "paper")
    photos.then = arrays_of(photos.data(), photos.outcomes())
    photos.remove("gone")
    photos.edit_caption("0000", "another caption")
    photos.list_keys("0001").exclude(near=True).run()
    return photos


def assert_is_erased(photos):
    store, others = photos / "store", {key for key, _ in photos.then} - EXCLUDED
    held = rows_in(store / "embeddings")
    assert {key for (key, _), array in photos.then.items() if array in held} == others
    assert len(rows_in(store / "preprocessed/pixels")) == len(others)
    assert b"the picture near" not in rows_in(store / "preprocessed/texts")
    assert rows_in(store / "exclusions") == {photos.then["0001", "dino/image"]}
    with pytest.warns(UserWarning, match="Version 1 lacks 4 of its 9 kept samples"):
        paper = embedding_assets.open_dataset(photos.file, version="paper")
    assert set(paper.table().query("status == 'kept'")["key"]) == others
    assert {element["key"] for element in paper.torch(COLUMNS)} == others
    assert arrays_of(paper, others).items() <= photos.then.items()
    with pytest.raises(KeyError, match=r"near copy of 0001 \(erased since\)"):
        paper.get("gone", "dino/image")
    photos.do("verify")


def test_the_excluded_go_from_every_file_and_a_tagged_version_says_so(photos):
    before = contents(photos.root)
    said = photos.do("gc", "--dry-run").out
    assert "Version 1 would lose 4 kept samples" in said
    assert contents(photos.root) == before
    assert "Erased the content and arrays of 4 excluded samples" in photos.do("gc").out
    gone = {name for name, data in before.items() if data and not (photos / name).exists()}
    assert gone == {line.split()[2] for line in said.splitlines() if line[:12] == "would remove"}
    assert_is_erased(photos)

    assert "Version 1 lacks 4" in photos.do("export", "--version", "paper", "--to", "again").err
    tars = read_tars(photos / "again/filtered_shards")
    assert set(tars) == {"0000", "0002", "0003", "0004", "0005"}
    assert tars["0002"]["dino.npy"].tobytes() == photos.then["0002", "dino/image"]
    assert "4 erased since" in photos.do("history").out
    assert photos.do("diff", "paper", "--json").json()["removed"] == sorted(EXCLUDED)
    assert "erased since" in photos.do("why", "0001", "--version", "paper").out
    assert set(photos.data().search(image=jpeg(1), k=9)["key"]) == set(tars)

    assert photos.plan()["stale_shards"] == []
    assert run_without_a_model(photos)["version"] == 2
    assert photos.do("gc").out == "Removed 0 files and compacted 0, freeing 0 B.\n"


def test_no_later_run_reads_or_stores_them_until_the_exclusion_is_lifted(photos):
    dropped = photos.dropped()
    with photos.graph() as graph:
        collect(graph, dry_run=False)
        erased = set(filter(is_image, graph.exclusions.still_erased()))
    assert erased == set(map(digest_bytes, (jpeg(1), near_copy(1), near_copy(1, 80))))
    read = SourceImages.read

    def guarded(images, ref):
        assert ref.digest not in erased
        return read(images, ref)

    with mock.patch.object(SourceImages, "read", guarded):
        photos.edit_caption("0002", "a new caption")
        photos.add_image("late", jpeg(1))
        similar = {"kind": "prompts", "column": "clip_text/caption", "prompts": "a"}
        photos.configure(limits={"max_image_pixels": 10**6})
        photos.exclude(near=True, before=[similar, {"kind": "image_size", "min_side": 2}])
        expected = {"clip_text/caption": 1, "dino/image": 0}
        assert computed(photos.plan()) == computed(photos.run()) == expected
        assert photos.dropped() == dropped | {"late": "exclude: copy of 0001"}
        photos.do("report", "-o", "report.html")
        photos.do("gc")
    assert_is_erased(photos)

    photos.exclude()
    assert set(computed(photos.plan()).values()) == set(computed(photos.run()).values()) == {1}
    assert photos.dropped().keys() == {"0001", "copy", "late"}
    photos.configure(filters=[])
    assert computed(photos.run()) == {"clip_text/caption": 3, "dino/image": 1}
    assert photos.dropped() == {}
    for (key, column), array in arrays_of(photos.data(), dropped).items():
        expected = np.frombuffer(photos.then[key, column], np.float32)
        assert np.frombuffer(array, np.float32) == pytest.approx(expected, abs=1e-5)
    photos.do("gc")
    photos.do("verify")
    assert not (photos / "store/exclusions").exists()


def test_lifting_straight_after_gc_computes_them_again(photos):
    photos.do("gc")
    photos.list_keys()
    expected = {"clip_text/caption": 3, "dino/image": 2}
    assert computed(photos.plan()) == computed(photos.run()) == expected
    assert photos.dropped() == {}


def test_a_caption_that_a_kept_sample_shares_stays(photos):
    photos.edit_caption("0002", "photo number 1")
    run_without_a_model(photos)
    photos.do("gc")
    array = photos.data().get("0002", "clip_text/caption")
    assert array.tobytes() == photos.then["0001", "clip_text/caption"]


def test_under_another_model_a_key_whose_image_has_gone_keeps_its_near_copies_out(photos):
    photos.do("gc")
    photos.remove("0001")
    photos.spec["image_embeddings"]["dino"]["normalize"] = True
    [warning] = photos.configure().run()["warnings"]
    assert "1 excluded image(s) have no vector in dino/image, such as '0001'" in warning
    assert photos.dropped().keys() == {"copy", "near"}


def test_before_a_run_it_erases_nothing_and_forgets_nothing(photos):
    photos.remove("0004")
    photos.run()
    photos.do("tag", "paper", "--delete")
    call = photos.list_keys("0001", "0004").do("gc")
    assert "Run the pipeline, and then `gc` again" in call.err
    assert photos.then["near", "dino/image"] in rows_in(photos / "store/embeddings")
    photos.add_image("back", near_copy(4))
    photos.run()
    assert photos.dropped()["back"] == "exclude: near copy of 0004"


def test_a_gc_that_stops_at_any_write_is_finished_by_the_next(photos):
    write, saved = Store.write, shutil.copytree(photos / "store", photos / "saved")
    for allowed in range(0, 100, 3):
        writes = iter(range(allowed))

        def failing(*arguments, writes=writes):
            if next(writes, None) is None:
                raise OSError(28, "No space left on device")
            write(*arguments)

        shutil.rmtree(photos / "store")
        shutil.copytree(saved, photos / "store")
        with mock.patch.object(Store, "write", failing):
            if photos.cli("gc", "pipeline.yaml").status == 0:
                break
        photos.cli("export", "pipeline.yaml", "--version", "paper", "--to", f"again/{allowed}")
        assert len(read_tars(photos / f"again/{allowed}/filtered_shards")) in (5, 8)
        photos.do("gc")
        assert_is_erased(photos)
    assert 10 < allowed < 99
