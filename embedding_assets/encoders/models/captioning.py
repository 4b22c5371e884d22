"""What the inference loop needs of any model that writes texts."""

import math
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


def frames_in(arrays: Arrays) -> list[Image.Image]:
    """Return an image, or the frames of a video. A frame that repeats the last one is left out."""
    stack = arrays["pixels"] if arrays["pixels"].ndim == 4 else arrays["pixels"][None]
    is_new = (not n or not np.array_equal(stack[n], stack[n - 1]) for n in range(len(stack)))
    return [Image.fromarray(frame) for frame, new in zip(stack, is_new, strict=True) if new]


def as_one_image(frames: Sequence[Image.Image]) -> Image.Image:
    """Lay frames out in a grid, row by row, for a model that takes one image."""
    if len(frames) == 1:
        return frames[0]
    (width, height), across = frames[0].size, math.ceil(math.sqrt(len(frames)))
    grid = Image.new("RGB", (width * across, height * math.ceil(len(frames) / across)))
    for number, frame in enumerate(frames):
        grid.paste(frame, (number % across * width, number // across * height))
    return grid
