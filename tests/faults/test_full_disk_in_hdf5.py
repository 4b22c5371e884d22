"""HDF5 reads back what it wrote, and may crash on other bytes, so a full disk must not show."""

import errno
from itertools import count

import h5py
import numpy as np
import pytest

from embedding_assets.store import files
from embedding_assets.store.segments import SegmentWriter

TEXTS = [b"a red fox", b"", b"two birds"]


@pytest.fixture
def disk(monkeypatch):
    """`disk(n)` lets n writes through, and half of the next."""
    write = files._Sink.write

    def with_room_for(writes):
        numbers = count()

        def writing(sink, data):
            if (number := next(numbers)) < writes:
                return write(sink, data)
            if number == writes:
                write(sink, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, "No space left on device", str(sink.name))

        monkeypatch.setattr(files._Sink, "write", writing)

    return with_room_for


def write_and_read_back(path, read):
    with files.create(path) as file, files.hdf5_writer(file) as hdf5:
        for number in range(3):
            hdf5[f"values_{number}"] = np.arange(20_000) + number
            hdf5.create_dataset(f"texts_{number}", data=TEXTS, dtype=h5py.string_dtype())
        read += [(hdf5[f"values_{n}"][()].tolist(), list(hdf5[f"texts_{n}"])) for n in range(3)]


def test_hdf5_reads_what_it_wrote_whichever_write_fails(tmp_path, disk):
    expected = [(list(range(n, 20_000 + n)), TEXTS) for n in range(3)]
    open_files = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE)
    for writes in count():
        disk(writes)
        read, path, failure = [], tmp_path / "a.h5", None
        try:
            write_and_read_back(path, read)
        except OSError as error:
            failure = error.errno
        assert read == expected
        assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE) <= open_files
        assert (failure, path.exists()) in [(errno.ENOSPC, False), (None, True)]
        if failure is None:
            break
    assert writes > 5


def test_a_segment_stops_taking_rows_soon_after_the_disk_is_full(tmp_path, disk):
    disk(2)
    megabytes = iter(range(200))

    def write():
        with SegmentWriter.create(tmp_path / "a.h5", {}) as writer:
            for _ in megabytes:
                writer.add({"pixels": np.zeros(1 << 20, np.uint8)})

    with pytest.raises(OSError, match="No space left"):
        write()
    assert next(megabytes, 200) < 20
