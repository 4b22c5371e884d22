"""Finds each vector's nearest among many others, by comparing it with all of them on a GPU."""

import numpy as np
import torch

from embedding_assets.compute.device import Device, is_out_of_memory
from embedding_assets.core.errors import DeviceError
from embedding_assets.core.sample import Array

_SLAB_ROWS = 1 << 15
"""The cosines of a block of 1,024 vectors with one slab take 128 MB."""


class GpuIndex:
    """An exact nearest-neighbour index on a GPU. It uses full float32, to find what a CPU would."""

    def __init__(self, device: str) -> None:
        self._device = Device.choose(device, "float32")
        self._slabs: list[tuple[torch.Tensor, Array]] = []

    def has_a_gpu(self) -> bool:
        return self._device.is_cuda

    def _on_the_device(self, vectors: Array) -> torch.Tensor:
        return torch.from_numpy(np.array(vectors, np.float32)).to(self._device.target)

    def add(self, vectors: Array, rows: Array) -> None:
        try:
            slab = self._on_the_device(vectors)
            if self._slabs and len(self._slabs[-1][1]) < _SLAB_ROWS:
                last, earlier = self._slabs.pop()
                slab, rows = torch.cat([last, slab]), np.concatenate([earlier, rows])
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise DeviceError(
                "The vectors that `duplicates` compares do not fit on the GPU. Remove "
                "`exact: true` from the filter."
            ) from None
        self._slabs.append((slab, rows))

    def candidates(self, vectors: Array) -> tuple[Array, Array]:
        """Return the position of each vector, and its nearest row."""
        nearest, best = np.full(len(vectors), -1), np.full(len(vectors), -np.inf)
        with self._device.exact():
            queries = self._on_the_device(vectors)
            found = [(queries @ slab.T).max(dim=1) for slab, _ in self._slabs]
        for (cosines, top), (_, rows) in zip(found, self._slabs, strict=True):
            is_nearer = cosines.cpu().numpy() > best
            nearest[is_nearer] = rows[top.cpu().numpy()][is_nearer]
            best = np.maximum(best, cosines.cpu().numpy())
        return np.flatnonzero(nearest >= 0), nearest[nearest >= 0]
