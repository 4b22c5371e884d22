"""Writes reproducible .npz files, whose bytes depend only on their arrays."""

import zipfile
from typing import BinaryIO

import numpy as np

from embedding_assets.core.sample import Arrays


def save_npz(file: BinaryIO, arrays: Arrays) -> None:
    """Write an uncompressed .npz with no timestamps, so that equal arrays give equal bytes."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
