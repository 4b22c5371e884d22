"""Files that are deleted, cut short or changed behind our back, and `verify`."""

import pytest

from embedding_assets.core.errors import DamagedFileError
from tests.faults.outputs import Everything, contents, copy_of, results, strays
from tests.kit.project import computed

FILES = {
    "listing": "store/scan/00001.parquet",
    "order": "store/scan/order.parquet",
    "page of keys": "store/scan/keys/*.parquet",
    "manifest": "store/manifest/00000.parquet",
    "texts": "store/preprocessed/texts/*/*/00000-*.h5",
    "headers": "store/preprocessed/headers/*/*/00000-*.h5",
    "pixels": "store/preprocessed/pixels/*/*/00000-*.h5",
    "segment": "store/embeddings/dino/*/*/00001-*.h5",
    "receipt": "store/embeddings/dino/*/*/00001.parquet",
    "current": "store/embeddings/bert/caption/current.json",
    "selection": "store/selection/00001.parquet",
    "ledger": "store/ledgers/sample_h5-*/00000.parquet",
    "tar": "out/tars/00001.tar",
    "sizes": "out/tars/sizes.json",
    "parquet": "out/vectors/00000.parquet",
    "sample_h5": "out/each/0004/a.h5",
    "embeddings_h5": "out/one/all.h5",
    "kohya_cache": "img/0000_*.npz",
}


@pytest.fixture(scope="module")
def original(tmp_path_factory, models):
    project = Everything(tmp_path_factory.mktemp("damage") / "p", models)
    project.run()
    return project


@pytest.fixture
def built(original, tmp_path):
    return copy_of(original, tmp_path / "p")


def find(project, kind):
    [path] = project.root.glob(FILES[kind])
    return path


def flip(path, near=b""):
    """Change one byte: the first of `near` if the file holds that, else the middle one."""
    data = bytearray(path.read_bytes())
    data[data.index(near) if near and near in data else len(data) // 2] ^= 0x10
    path.write_bytes(data)


def verify(project):
    return project.cli("verify", "pipeline.yaml")


def assert_mended(project, original, kind):
    lost_arrays = 3 if kind in ("segment", "receipt") else 0
    assert computed(project.run()) == {"bert/caption": 0, "dino/image": lost_arrays}
    assert results(project) == results(original)
    assert strays(project) == []
    assert verify(project).status == 0


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("cut", [False, True], ids=["deleted", "cut short"])
def test_a_plain_run_rebuilds_a_lost_file(built, original, kind, cut):
    path = find(built, kind)
    if cut:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    else:
        path.unlink()
    assert_mended(built, original, kind)


@pytest.mark.parametrize("kind", FILES)
def test_verify_finds_a_flipped_byte_and_the_next_run_mends_it(built, original, kind):
    path = find(built, kind)
    flip(path, near=built.data().get("0004", "dino/image").tobytes())
    call = verify(built)
    assert call.status == 1
    assert f"missing or damaged: {path.relative_to(built.root)}\n" in call.out
    assert_mended(built, original, kind)


@pytest.mark.parametrize("kind", ["segment", "receipt", "manifest", "tar", "kohya_cache"])
def test_verify_keeps_failing_until_the_damage_is_mended(built, kind):
    flip(find(built, kind))
    assert [verify(built).status for _ in range(2)] == [1, 1]


def test_verify_changes_nothing_in_a_sound_store(built):
    before = contents(built.root)
    call = verify(built)
    assert (call.status, call.out.split(", ")[1]) == (0, "0 missing or damaged.\n")
    assert contents(built.root) == before


def test_a_flipped_array_is_never_handed_out(built):
    flip(find(built, "segment"), near=built.data().get("0004", "dino/image").tobytes())
    with pytest.raises(DamagedFileError, match="embedding-assets verify"):
        built.data().get("0004", "dino/image")


def test_damage_under_options_no_longer_in_use_is_reported_once(built):
    old = find(built, "segment")
    built.spec["image_embeddings"]["dino"]["normalize"] = True
    built.configure().run()
    flip(old)
    assert verify(built).status == 1
    built.run()
    assert verify(built).status == 0


def test_verify_and_gc_need_a_store(photos):
    for command in ("verify", "gc"):
        call = photos.cli(command, "pipeline.yaml")
        assert (call.status, "There is no store" in call.err) == (1, True)
    assert not (photos / "store").exists()
