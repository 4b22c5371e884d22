"""Shuffled reads of one segment: by chunk address, as the store does, against reading through HDF5.

python -m benchmarks.segments
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from embedding_assets.store.files import hdf5_reader
from embedding_assets.store.locations import local
from embedding_assets.store.segment_reader import Segment
from embedding_assets.store.segments import SegmentFacts, SegmentWriter, checksum

CASES = {"pooled vectors": ((768,), 20_000), "token states": ((77, 768), 1000)}


def rates(path: Path, shape: tuple[int, ...], rows: int) -> list[float]:
    values = np.random.default_rng(0).standard_normal((rows, *shape), np.float32)
    with SegmentWriter.create(path, {}) as writer:
        for row in values:
            writer.add({"a": row})
    checksums = [checksum({"a": row}) for row in values]
    facts = SegmentFacts(path.stat().st_size, "", rows, {})
    segment, group = Segment(local(path), facts).held(), hdf5_reader(local(path))["a"]
    dataset, offsets, shapes = group["values"], group["offsets"][:], group["shapes"][:]

    def through_hdf5(row: int, expected: str) -> None:
        array = dataset[offsets[row] : offsets[row + 1]].reshape(shapes[row])
        assert checksum({"a": array}) == expected

    order, found = np.random.default_rng(1).permutation(rows).tolist(), ([], [])
    for _ in range(5):
        for read, seen in zip((segment.read, through_hdf5), found, strict=True):
            start = time.perf_counter()
            for row in order:
                read(row, checksums[row])
            seen.append(rows / (time.perf_counter() - start))
    return list(map(statistics.median, found))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, (shape, rows) in CASES.items():
            ours, theirs = rates(Path(folder, f"{name}.h5"), shape, rows)
            print(f"{name} {shape}: {ours:,.0f} rows/s by address, {theirs:,.0f} through HDF5")


if __name__ == "__main__":
    main()
