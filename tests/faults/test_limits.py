"""Past each limit a sample fails without being read, in a process with no room to read it."""

import gzip
import json
import os
import struct
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path

import pytest

from tests.inputs.scanning import run_source
from tests.kit.data import encoded, jpeg, picture, tar_bytes

ROOM = 200 << 20
"""What a capped run may allocate beyond its imports."""
HUGE = 1_000_000_001

CAPPED_RUN = """
import resource, sys
from pathlib import Path
import psutil
from tests.kit.project import Project

{warm_up}
process = psutil.Process()
cap = process.memory_info().data + {room}
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
try:
    bytearray({room} + (20 << 20))
    sys.exit("The cap does not hold.")
except MemoryError:
    pass
before = process.io_counters().read_chars
Project(Path(sys.argv[1])).run()
print(process.io_counters().read_chars - before)
"""


def run_capped(project, warm_up=""):
    """Returns how many bytes the run read, which stands in for its time."""
    project.configure(compute={"workers": 1})
    script = CAPPED_RUN.format(room=ROOM, warm_up=warm_up)
    done = subprocess.run(
        [sys.executable, "-c", script, project.root],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return int(done.stdout)


def assert_only_failure(project, reason):
    outcomes = sorted(project.outcomes().values())
    assert [status for status, _ in outcomes] == ["failed", "kept"]
    assert outcomes[0][1].startswith(reason)
    assert "limits.max_" in outcomes[0][1]


def black_png(side):
    """A whole RGB PNG that is small on disk, made without holding its pixels."""

    def chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    packer = zlib.compressobj(1)
    rows = b"".join(packer.compress(bytes(1 + 3 * side)) for _ in range(side)) + packer.flush()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    late = chunk(b"eXIf", b"MM\0*\0\0\0\x08\0\0")  # Finding this tempts a reader to decode.
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + late + chunk(b"IEND", b"")


def huge_jpeg():
    data = bytearray(jpeg(1))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 16_001, 16_000)
    return bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("make", [huge_jpeg, lambda: black_png(16_001)], ids=["jpeg", "png"])
def test_an_image_over_256_megapixels_is_not_decoded(project, make):
    project.write("in/good.jpg", jpeg(0))
    project.write("in/huge.jpg", make())
    run_capped(project.configure(source={"kind": "folder", "path": "in"}))
    assert_only_failure(project, "image_too_large")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "reason"), [("jpg", "file_too_large"), ("txt", "text_too_long")])
@pytest.mark.parametrize("kind", ["folder", "webdataset"])
def test_a_file_or_member_over_a_gigabyte_is_not_read(project, kind, name, reason):
    small = {"good.jpg": jpeg(0)} | ({"huge.jpg": jpeg(1)} if name == "txt" else {})
    if kind == "folder":
        for path, content in small.items():
            project.write(f"in/{path}", content)
        os.truncate(project.write(f"in/huge.{name}", b""), HUGE)
    else:
        member = tarfile.TarInfo(f"huge.{name}")
        member.size = HUGE
        with project.write("in/a.tar", member.tobuf()).open("r+b") as file:
            file.seek(512 + HUGE + -HUGE % 512)  # A hole, which takes no disk.
            file.write(tar_bytes(small))
    assert run_capped(project.configure(source={"kind": kind, "path": "in"})) < HUGE / 20
    assert_only_failure(project, reason)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("id,caption\ngood,fine\nhuge,", "\n"),
        ('id\tcaption\nhuge\t"', '"\ngood\tfine\n'),
        ('{"id": "huge", "caption": "', '"}\n{"id": "good", "caption": "fine"}\n'),
    ],
    ids=["csv", "quoted tsv", "json lines"],
)
def test_a_cell_larger_than_the_memory_fails_its_row(project, start, end):
    megabyte = gzip.compress(b"x" * (1 << 20))
    cell = megabyte * (ROOM * 5 // 4 >> 20)
    project.write("t.gz", gzip.compress(start.encode()) + cell + gzip.compress(end.encode()))
    source = {"kind": "table", "path": "t.gz", "key": "id", "texts": {"caption": "caption"}}
    run_capped(project.configure(source=source))
    assert_only_failure(project, "text_too_long")


@pytest.mark.slow
def test_a_thin_strip_is_embedded_without_resizing_all_of_it(project, models):
    """At a short side of 448, the whole strip would take 2.7 GB."""
    project.write("in/strip.png", encoded(picture(0, (10_000, 3)), "PNG"))
    encoder = {"model": models.dino, "transform": {"resize": 448}}
    project.configure(source={"kind": "folder", "path": "in"}, image_embeddings={"dino": encoder})
    run_capped(project, warm_up="from transformers import Dinov2Model, BitImageProcessorPil")
    assert project.data().get("strip.png", "dino/image").shape == (32,)


@pytest.mark.parametrize(
    ("limit", "at", "reason"),
    [
        ("max_image_pixels", 64 * 50, "image_too_large"),
        ("max_text_bytes", 12, "text_too_long"),
        ("max_file_bytes", len(jpeg(1, (64, 50))), "file_too_large"),
    ],
)
def test_each_limit_is_an_option_and_is_exact(project, limit, at, reason):
    members = {"a.jpg": jpeg(0, (8, 8)), "b.jpg": jpeg(1, (64, 50)), "b.txt": "é" * 6}
    project.write("a.tar", tar_bytes(members))
    run_source(project.configure(limits={limit: at - 1}), "webdataset", "a.tar")
    assert_only_failure(project, reason)
    assert project.configure(limits={limit: at}).run()["kept"] == 2


def test_the_default_limit_of_a_text_is_one_megabyte(project):
    rows = ({"id": size, "caption": "x" * size} for size in (1_000_000, 1_000_001))
    project.write("t.jsonl", "\n".join(map(json.dumps, rows)))
    run_source(project, "table", "t.jsonl", key="id", texts={"caption": "caption"})
    assert_only_failure(project, "text_too_long")
    assert project.outcomes()["1000000"] == ("kept", "")
