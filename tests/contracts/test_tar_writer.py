"""Our tar and .npy writers give the bytes of `tarfile` and `numpy.save`."""

import io

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from embedding_assets.exports.tar import npy_bytes, write_tar
from tests.kit.data import tar_bytes

seeded = settings(derandomize=True, database=None, deadline=None)
NAMES = st.text("ab%2E._-é", min_size=1, max_size=120)


@seeded
@given(st.dictionaries(NAMES, st.integers(0, 11_000), max_size=5))
@example({"a" * 100: 512, "b" * 101: 0})
@example({"fills one record": 10_240 - 3 * 512})
def test_a_tar_has_the_bytes_that_tarfile_writes(sizes):
    members, file = {name: b"x" * size for name, size in sizes.items()}, io.BytesIO()
    write_tar(file, members.items())
    assert file.getvalue() == tar_bytes(members)


@seeded
@given(
    arrays.arrays(
        st.sampled_from(["f2", "f4", "i8", "u1", "?"]), arrays.array_shapes(min_dims=0, min_side=0)
    )
)
def test_an_array_has_the_bytes_that_numpy_saves(array):
    np.save(file := io.BytesIO(), array)
    assert npy_bytes(array) == file.getvalue()
