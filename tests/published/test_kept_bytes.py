"""Downloaded bytes outlast their addresses: kills, damage, `gc` and tagged versions."""

import shutil
import subprocess
import sys
import tarfile
import threading
import time

import pytest

from embedding_assets.core.errors import DamagedFileError
from tests.kit.data import jpeg, read_tars
from tests.published.web import TARS

_QUICK_COMMITS = """
from embedding_assets.store import downloads
from embedding_assets.cli import main
downloads._CHECKPOINT_SECONDS = 0.05
main()
"""


def command(links, *arguments):
    call = links.cli(arguments[0], "pipeline.yaml", *arguments[1:])
    assert call.status == 0, call.err + call.out
    return call.out


def test_a_killed_download_resumes(links, web):
    links.add_photos(*range(5))
    links.add("5", web.serve("/5.jpg", {"until": threading.Event()}, jpeg(5)))
    links.configure(shard_size=10)
    job = ["run", "pipeline.yaml", "--job-offset", "0", "--job-count", "1"]
    with subprocess.Popen([sys.executable, "-c", _QUICK_COMMITS, *job], cwd=links.root) as process:
        try:
            while process.poll() is None and (
                not web.log or links.plan()["downloads"]["requested"] > 1
            ):
                time.sleep(0.05)
        finally:
            process.kill()
    web.taken()
    links.run()
    assert web.taken() == {"/5.jpg": 1}
    assert links.images() == {str(n): jpeg(n) for n in range(6)}


def test_gc_keeps_the_bytes_of_current_gated_and_tagged_samples_and_no_others(links, web):
    links.add_photos(*range(7))
    links.configure(shard_size=10).run()
    del links.rows["0"], links.rows["6"]
    links.save()
    links.run()
    command(links, "tag", "v1")
    del links.rows["1"]
    links.rows["2"]["caption"] = "x"
    links.save()
    links.configure(filters=[{"kind": "text_length", "min": 3}]).run()
    web.pages.clear()
    web.taken()
    before = links.packed()
    assert "Would clear" in command(links, "gc", "--dry-run")
    assert links.packed() == before
    assert "from 1 file" in command(links, "gc")
    assert [jpeg(n) in links.packed() for n in range(7)] == [False, *[True] * 5, False]
    (pack,) = (links / "store/images").iterdir()
    with tarfile.open(pack, ignore_zeros=True) as tar:
        assert {tar.extractfile(member).read() for member in tar} == set(map(jpeg, range(1, 6)))
    assert "pack" not in command(links, "gc")
    command(links, "verify")
    command(links, "export", "--version", "v1", "--to", "old")
    assert links.images("old/tars") == {str(n): jpeg(n) for n in range(1, 6)}
    links.add("1", web.address + "/1.jpg")
    links.configure(filters=[]).run()
    assert links.images() == {str(n): jpeg(n) for n in range(1, 6)}
    assert not web.taken()


def test_an_excluded_image_is_erased_for_good_until_it_is_no_longer_excluded(links, web):
    links.add_photos(*range(4))
    links.add("copy", web.serve("/copy.jpg", jpeg(1)))
    links.run()
    command(links, "tag", "v1")
    links.write("takedowns.txt", "1\n")
    links.configure(filters=[{"kind": "exclude", "keys": "takedowns.txt"}]).run()
    web.taken()
    command(links, "gc")
    assert jpeg(1) not in links.packed()
    command(links, "verify")
    command(links, "export", "--version", "v1", "--to", "old")
    links.add_photos(4)
    links.run()
    assert sorted(links.images("old/tars")) == ["0", "2", "3"]
    assert (sorted(links.images()), web.taken()) == (["0", "2", "3", "4"], {"/4.jpg": 1})
    links.configure(filters=[]).run()
    assert links.images()["1"] == links.images()["copy"] == jpeg(1)
    assert web.taken() == {"/1.jpg": 1, "/copy.jpg": 1}


@pytest.mark.parametrize("listed", [{"keys": "takedowns.txt"}, {"images": "takedowns"}])
@pytest.mark.parametrize(("first", "then"), [(20, None), (None, 20), (20, 24)])
def test_an_excluded_image_is_known_at_any_max_side(links, web, listed, first, then):
    links.add_photos(0, 1)
    links.add("copy", web.serve("/copy.jpg", jpeg(1)))
    links.options(max_side=first).run()
    command(links, "tag", "v1")
    stored = links.images()["1"]
    assert (stored == jpeg(1)) == (first is None)
    links.write("takedowns.txt", "1\n")
    links.write("takedowns/a.jpg", jpeg(1))
    assert links.configure(filters=[{"kind": "exclude", **listed}]).run()["warnings"] == []
    assert list(links.images()) == ["0"]
    command(links, "gc")
    assert stored not in links.packed()
    web.taken()
    del links.rows["1"]
    links.save()
    links.run()
    assert not web.taken()

    links.options(max_side=then).run()
    assert (list(links.images()), links.codes()["copy"]) == (["0"], "exclude")
    command(links, "gc")
    command(links, "export", "--version", "v1", "--to", "old")
    assert list(links.images("old/tars")) == ["0"]
    links.configure(filters=[]).options(max_side=first).run()
    assert links.images()["copy"] == stored


def test_a_damaged_pack_costs_only_its_damaged_images(links, web):
    links.add_photos(0, 1, 2)
    links.run()
    web.taken()
    (pack,) = (links / "store/images").iterdir()
    pack.write_bytes(pack.read_bytes().replace(jpeg(1), jpeg(1)[:-9] + b"x" * 9))
    shutil.rmtree(links / "shards")
    with pytest.raises(DamagedFileError, match="verify"):
        links.run()
    assert pack.name in links.cli("verify", "pipeline.yaml").out
    links.run()
    assert web.taken() == {"/1.jpg": 1}
    assert links.images() == {str(n): jpeg(n) for n in range(3)}
    command(links, "verify")
    pack.unlink()
    links.run()
    assert web.taken() == {"/0.jpg": 1, "/2.jpg": 1}


def test_a_lost_receipt_fetches_nothing_again(links, web):
    links.add_photos(0, 1)
    links.run()
    web.taken()
    (links / "store/downloads/00000.parquet").unlink()
    command(links, "gc")
    assert (links.run()["kept"], web.taken()) == (2, {})


_PLUGIN = """
from embedding_assets.plugins import Row, Source

class Blobs(Source):
    def rows(self, path):
        for file in sorted(path.glob("*.blob")):
            yield Row(key=file.stem, texts={"caption": "x"}, images={"image": file.read_bytes()})
"""


def test_a_plugin_may_give_bytes_which_are_stored_once(links):
    def exported():
        return {key: sample["jpg"] for key, sample in read_tars(links / "shards").items()}

    links.write("blob_source.py", _PLUGIN)
    for name, data in {"a": jpeg(0), "b": jpeg(1), "empty": b""}.items():
        links.write(f"blobs/{name}.blob", data)
    source = {"kind": "blob_source:Blobs", "path": "blobs"}
    links.configure(source=source, download=False, exports=TARS)
    assert links.plan()["samples"] == 3
    assert links.run()["reasons"] == {"image_empty": 1}
    assert links.plan()["stale_shards"] == []
    links.write("blobs/b.blob", jpeg(2))
    links.run()
    command(links, "gc")
    assert [links.packed().count(jpeg(n)) for n in range(3)] == [1, 0, 1]
    assert exported() == {"a": jpeg(0), "b": jpeg(2)}

    for pack in (links / "store/images").iterdir():
        pack.write_bytes(pack.read_bytes().replace(jpeg(0), jpeg(0)[::-1]))
    assert links.cli("verify", "pipeline.yaml").status == 1
    shutil.rmtree(links / "shards")
    links.run()
    assert exported() == {"a": jpeg(0), "b": jpeg(2)}
