"""The kept samples as a torch Dataset."""

from collections.abc import Callable
from typing import Any

import torch

from embedding_assets.core.sample import Arrays


class TorchDataset(torch.utils.data.Dataset[dict[str, Any]]):
    def __init__(
        self, shard_keys: list[tuple[str, str]], read: Callable[[str, str], Arrays]
    ) -> None:
        self._shard_keys, self._read = shard_keys, read

    def __len__(self) -> int:
        return len(self._shard_keys)

    def __getitem__(self, index: int) -> dict[str, Any]:
        shard, key = self._shard_keys[index]
        return {"key": key, **{n: torch.from_numpy(a) for n, a in self._read(shard, key).items()}}
