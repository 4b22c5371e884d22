"""The base class of captioning models, and helpers that prepare their images."""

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
"""Padding bytes that mark a row's text as complete or truncated. UTF-8 uses neither byte."""


class Written(NamedTuple):
    """One generated text."""

    text: str
    is_cut: bool = False
    """Whether generation stopped at the token limit."""


class CaptionModel(Model):
    """The base of models that generate texts. It passes texts through the inference loop as bytes.

    `prepare` takes pairs of an image's arrays and its prompt, and is called on many threads.
    """

    most_items = 32

    def probes(self) -> list[Prepared]:
        return self.prepare([(gradient("radial"), "Describe this image.")])

    def rows_of(self, written: Sequence[Written]) -> dict[str, torch.Tensor]:
        """Pack texts into a batch's output: one padded row of UTF-8 bytes for each text."""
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
    """Return a `linear` or `radial` gradient image, to use as a test input."""
    return {"pixels": np.asarray(getattr(Image, f"{kind}_gradient")("L").convert("RGB"))}


def frames_in(arrays: Arrays) -> list[Image.Image]:
    """Return an input as a list of images: one image, or a video's frames. A frame that repeats the
    previous frame is left out."""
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
