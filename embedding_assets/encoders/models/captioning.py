"""What the inference loop needs of any model that writes texts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from embedding_assets.compute.batching import Prepared
from embedding_assets.compute.inference import Model
from embedding_assets.core.sample import Arrays, Stacked

_WHOLE, _CUT = 0xFF, 0xFE
"""UTF-8 has neither byte, so they can fill a row and tell how its text ended."""


class Written(NamedTuple):
    text: str
    is_cut: bool = False
    """It reached the most tokens allowed."""


class CaptionModel(Model):
    """`prepare` takes pairs of an image's arrays and its prompt, and is called on many threads."""

    most_items = 32

    def probes(self) -> list[Prepared]:
        return self.prepare([(gradient("radial"), "Describe this image.")])

    def rows_of(self, written: Sequence[Written]) -> dict[str, torch.Tensor]:
        """Texts as the outputs of a batch."""
        encoded = [entry.text.strip().encode(errors="replace") for entry in written]
        width = max(map(len, encoded)) + 1
        rows = (
            data.ljust(width, bytes([_CUT if entry.is_cut else _WHOLE]))
            for data, entry in zip(encoded, written, strict=True)
        )
        values = torch.frombuffer(bytearray().join(rows), dtype=torch.uint8)
        return {"text": values.reshape(len(written), width)}

    def finish(self, batch: Sequence[Prepared], outputs: Stacked) -> Sequence[Arrays]:
        return [{"text": row[row < _CUT]} for row in outputs.arrays["text"]]

    def remarks(self, batch: Sequence[Prepared], outputs: Stacked) -> list[str]:
        return ["truncated" if row[-1] == _CUT else "" for row in outputs.arrays["text"]]


def gradient(kind: str) -> Arrays:
    return {"pixels": np.asarray(getattr(Image, f"{kind}_gradient")("L").convert("RGB"))}
