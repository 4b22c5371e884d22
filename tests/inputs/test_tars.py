"""WebDataset tars that are out of order, repeated, compressed or cut short."""

import gzip
import io
import json
import random
import tarfile
from urllib.parse import unquote

import pytest

from tests.inputs.scanning import run_source, scan
from tests.kit.data import csv_text, jpeg, read_tars, tar_bytes


def members(numbers, prefix=""):
    return {
        f"{prefix}{number}.{extension}": content
        for number in numbers
        for extension, content in (("jpg", jpeg(number)), ("txt", f"photo {number}"))
    }


def exported(project):
    return {key: (s["jpg"], s["txt"].decode()) for key, s in read_tars(project / "shards").items()}


def expected(numbers, prefix=""):
    return {f"{prefix}{number}": (jpeg(number), f"photo {number}") for number in numbers}


TWO = members(range(2))


@pytest.mark.parametrize(
    ("content", "prefix"),
    [
        (tar_bytes(dict(sorted(TWO.items(), key=lambda member: member[0][2:]))), ""),
        (tar_bytes(members(range(2), "./")), ""),
        (tar_bytes(members(range(2), "./v1.0/cats/")), "v1.0/cats/"),
        (tar_bytes({"._0.jpg": "x", "__MACOSX/1.jpg": "x", "README": "x", **TWO}), ""),
        *((tar_bytes(TWO, f"w:{packing}"), "") for packing in ("gz", "bz2", "xz")),
    ],
    ids=["out of order", "dot", "folders", "clutter", "gzip", "bzip2", "xz"],
)
def test_members_are_grouped_by_name(project, content, prefix):
    project.write("in/a.tar", content)
    result = run_source(project, "webdataset", "in")
    assert exported(project) == expected(range(2), prefix)
    assert (result["samples"], result["warnings"]) == (2, [])


@pytest.mark.parametrize("pattern", ["in/{00..01}.tar", "in/0[01].tar"])
def test_a_pattern_takes_only_its_tars_and_each_is_a_shard(project, pattern):
    for number in range(3):
        project.write(f"in/{number:02d}.tar", tar_bytes(members([number])))
    assert run_source(project, "webdataset", pattern)["shards"] == 2
    assert exported(project) == expected(range(2))


def test_a_tar_missing_from_a_brace_pattern_is_named(project):
    project.write("in/00.tar", tar_bytes(TWO))
    [warning] = run_source(project, "webdataset", "in/{00..02}.tar")["warnings"]
    assert "2 file(s)" in warning
    assert "01.tar" in warning


def test_the_tars_of_img2dataset_give_captions_and_metadata(project):
    row = {"url": "u", "caption": "from the json", "width": 48}
    files = {"0.jpg": jpeg(0), "0.json": json.dumps(row), "0.txt": "photo 0"}
    project.write("in/00000.tar", tar_bytes(files | {"1.jpg": jpeg(1), "1.json": json.dumps(row)}))
    project.write("in/00000_stats.json", "{}")
    run_source(project, "webdataset", "in")

    assert exported(project) == expected([0]) | {"1": (jpeg(1), "from the json")}
    assert read_tars(project / "shards")["0"]["json"] == row | {"source_key": "0"}


def test_a_key_in_two_tars_is_kept_twice_even_if_the_tars_share_a_name(project):
    for week in (1, 2, 3):
        project.write(f"in/week{week}/0.tar", tar_bytes({"k.jpg": jpeg(week), "k.txt": str(week)}))
    [warning] = run_source(project, "webdataset", "in")["warnings"]

    assert exported(project) == {
        "k": (jpeg(1), "1"),
        "week2/0.tar/k": (jpeg(2), "2"),
        "week3/0.tar/k": (jpeg(3), "3"),
    }
    assert "2 key(s)" in warning
    assert "week2/0.tar/k" in warning


def test_a_tar_cut_anywhere_keeps_exactly_its_whole_samples(tmp_path):
    whole = tar_bytes(members(range(3)))
    with tarfile.open(fileobj=io.BytesIO(whole)) as tar:
        ends = {m.name[0]: m.offset_data + m.size for m in tar}
    for cut in range(0, ends["2"] + 512, 128):
        (tmp_path / "a.tar").write_bytes(whole[:cut])
        found = scan("webdataset", tmp_path / "a.tar")
        kept = {s.key: s.texts["caption"] for s in found.samples if s.status == "kept"}
        assert kept == {key: [f"photo {key}"] for key, end in ends.items() if end <= cut}, cut
        assert set(found.failures.values()) <= {"tar_cut_short: a.tar"}
        assert found.warnings[0].startswith("a.tar is cut short")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_whole_samples_of_a_cut_tar_are_exported_and_the_rest_follow(project, pack):
    whole = pack(tar_bytes(members(range(100))))
    project.write("in/a.tar", whole[: len(whole) * 3 // 4])
    result = run_source(project, "webdataset", "in")
    assert 50 < result["kept"] < 80
    assert exported(project) == expected(range(result["kept"]))
    assert project.run()["warnings"] == result["warnings"] != []

    project.write("in/a.tar", whole)
    assert project.run()["warnings"] == []
    assert exported(project) == expected(range(100))


@pytest.mark.parametrize("size", [200_000, 1536])
def test_a_compressed_tar_is_not_unpacked_again_for_each_member(tmp_path, monkeypatch, size):
    """A member that ends where a read buffer does leaves no byte in it to seek back to."""
    noise = random.Random(0).randbytes
    content = tar_bytes({f"{number}.jpg": noise(size) for number in range(12)}, "w:gz")
    (tmp_path / "a.tar").write_bytes(content)
    rewinds, rewind = [], gzip._GzipReader._rewind
    monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda self: rewinds.append(rewind(self)))
    assert len(scan("webdataset", tmp_path / "a.tar").samples) == 12
    assert not rewinds


def test_awkward_keys_stay_distinct_and_nothing_is_written_outside_the_export(project):
    keys = ["a.1", "a_1", "a%2E1", "../x"]
    project.write("t.csv", csv_text([{"id": key, "caption": f"of {key}"} for key in keys]))
    run_source(project, "table", "t.csv", key="id", texts={"caption": "caption"})

    samples = read_tars(project / "shards").values()
    assert {unquote(s["__key__"]): s["txt"].decode() for s in samples} == {
        key: f"of {key}" for key in keys
    }
    with tarfile.open(project / "shards/00000.tar") as tar:
        assert not [name for name in tar.getnames() if "/" in name or name.startswith(".")]

    project.configure(exports={"each": {"kind": "sample_h5", "path": "out/each/{key}.h5"}}).run()
    assert project.outcomes()["../x"][1].startswith("bad_path")
    written = {
        path.relative_to(project / "out").as_posix() for path in project.root.glob("out/**/*.h5")
    }
    assert written == {f"each/{key}.h5" for key in keys[:3]}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_joined_tars_are_read_to_the_end(project, pack):
    parts = [{}, members([0]), members([1]), {"2.jpg": jpeg(2)}, {"2.txt": "photo 2"}]
    project.write("in/a.tar", b"".join(pack(tar_bytes(part)) for part in parts))
    assert run_source(project, "webdataset", "in")["warnings"] == []
    assert exported(project) == expected(range(3))


def test_joined_tars_that_share_keys_keep_their_own_captions(project):
    parts = [{"0.jpg": jpeg(0)}, {"0.txt": "second", "0.jpg": jpeg(1)}]
    found = scan("webdataset", project.write("a.tar", b"".join(map(tar_bytes, parts))))
    assert found.captions == [("0", []), ("a.tar#2/0", ["second"])]
    assert "a.tar#2/0" in found.warnings[0]


def test_a_hole_of_zeros_is_not_taken_for_the_end(project):
    content = bytearray(tar_bytes(members(range(3))))
    start = content.index(b"1.jpg")
    content[start : start + 1024] = bytes(1024)
    [warning] = scan("webdataset", project.write("a.tar", content)).warnings
    assert warning.startswith("a.tar is cut short")


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_links_are_followed_and_one_that_leads_nowhere_fails_its_sample(project, mode):
    soft, hard = tarfile.SYMTYPE, tarfile.LNKTYPE
    entries = {
        "x/ahead.jpg": (soft, "../chain.jpg"),
        "x/ahead.txt": b"ahead",
        "a.jpg": jpeg(0),
        "a.txt": b"one",
        "chain.jpg": (soft, ".blobs/1"),
        "chain.txt": (soft, "a.txt"),
        ".blobs/1": jpeg(1),
        "x/hard.jpg": (hard, "./a.jpg"),
        "x/hard.txt": (hard, "a.txt"),
        "out.jpg": (soft, "/data/out.jpg"),
        "loop.jpg": jpeg(2),
        "loop.txt": (soft, "loop.txt"),
    }
    with tarfile.open(project / "a.tar", mode) as tar:
        for name, content in entries.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (member.type, member.linkname), content = content, b""
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    result = run_source(project, "webdataset", "a.tar")

    assert exported(project) == {
        "x/ahead": (jpeg(1), "ahead"),
        "a": (jpeg(0), "one"),
        "chain": (jpeg(1), "one"),
        "x/hard": (jpeg(0), "one"),
    }
    assert result["reasons"] == {"image_missing": 1, "text_unreadable": 1}
    assert "out.jpg links to /data/out.jpg" in project.outcomes()["out"][1]


def test_members_with_rarer_extensions_are_read_and_the_rest_are_counted(project):
    files = {"0.jpg_large": jpeg(0), "0.txt": "photo 0", "1.mpo": jpeg(9), **members([1])}
    files |= {"1.mask.png": jpeg(8), "1.cls": "3", "2": jpeg(2), "3.jxl": "x"}
    project.write("in/a.tar", tar_bytes(files))
    [warning] = run_source(project, "webdataset", "in")["warnings"]

    assert exported(project) == expected(range(2))
    assert warning.startswith("a.tar: 3 member(s) that may be images were passed over")
    assert project.outcomes()["3"] == ("failed", "image_missing: the sample's members are jxl")


def test_ignore_leaves_out_tars_and_members(project):
    project.write("in/a.tar", tar_bytes({"0-mask.png": jpeg(8), "1.seg.png": jpeg(9), **TWO}))
    project.write("in/old/a.tar", tar_bytes(members([5])))
    result = run_source(project, "webdataset", "in", ignore=["old/", "*-mask.*", "*.seg.png"])
    assert (exported(project), result["samples"]) == (expected(range(2)), 2)
    assert result["warnings"] == []
