"""Private. The kept samples as a torch Dataset."""

from collections.abc import Callable
from typing import Any

import torch

from embedding_assets.core.sample import Arrays


class TorchDataset(torch.utils.data.Dataset[dict[str, Any]]):
    def __init__(self, places: list[tuple[str, str]], read: Callable[[str, str], Arrays]) -> None:
        self._places, self._read = places, read

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> dict[str, Any]:
        shard, key = self._places[index]
        return {"key": key, **{n: torch.from_numpy(a) for n, a in self._read(shard, key).items()}}
