"""Decoding JPEGs in batches on the GPU, and resizing them there. The CPU takes what is refused."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from embedding_assets.core.errors import PipelineError, SampleError, install_hint
from embedding_assets.core.sample import Arrays
from embedding_assets.images.decode import Picture
from embedding_assets.images.preparation import Original
from embedding_assets.images.simd import passes
from embedding_assets.images.transform import Box, SimdTransform

_Step = tuple[tuple[int, int], Box, str]
"""A size to resize to, a box to cut out of that, and the interpolation."""


class GpuDecoder:
    def __init__(self, device: torch.device, max_pixels: int) -> None:
        try:
            from torchvision.io import ImageReadMode, decode_jpeg
        except ImportError:
            raise PipelineError(
                f"`compute.nvjpeg` needs torchvision; {install_hint('nvjpeg')}."
            ) from None
        self._decode = partial(decode_jpeg, mode=ImageReadMode.RGB, device=device)
        self._max_pixels, self._lock = max_pixels, threading.Lock()
        # On the model's stream, each copy back would wait for the batches that are queued there.
        cuda: Any = torch.cuda
        self._stream = cuda.Stream(device) if device.type == "cuda" else None

    def _steps(self, original: Original) -> list[_Step] | None:
        """None unless it is an upright, closed JPEG, and each transform a resize and a crop."""
        try:
            picture = Picture(original.data, self._max_pixels)
        except SampleError:
            return None
        if not picture.is_plain_jpeg():
            return None
        steps: list[_Step] = []
        for made in original.preparations:
            if not isinstance(made, SimdTransform) or made.draft:
                return None
            kind, geometry = made.interpolation, made.geometry(picture.width, picture.height)
            if geometry is None or kind not in ("bilinear", "bicubic"):
                return None
            steps.append((*geometry, kind))
        return steps

    def prepare(self, originals: Sequence[Original]) -> list[list[Arrays | str] | None]:
        """None for each image that is left to the CPU. It is called on many threads."""
        results: list[list[Arrays | str] | None] = [None] * len(originals)
        plans = {
            n: steps for n, original in enumerate(originals) if (steps := self._steps(original))
        }
        files = [torch.from_numpy(np.frombuffer(originals[n].data, np.uint8).copy()) for n in plans]
        stream = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        # One bad file, or no room on the device, fails the whole call.
        with self._lock, stream, torch.inference_mode(), suppress(RuntimeError):
            images = self._decode(files) if files else []
            resized = {
                n: [_resized(image, *step) for step in steps]
                for (n, steps), image in zip(plans.items(), images, strict=True)
            }
            for number, found in resized.items():
                results[number] = [{"pixels": pixels.cpu().numpy()} for pixels in found]
        return results


def _resized(image: torch.Tensor, size: tuple[int, int], box: Box, kind: str) -> torch.Tensor:
    """In Pillow's two passes, each rounded to 8 bits."""
    values = image[None].float()
    for step in passes((image.shape[2], image.shape[1]), size):
        values = torch.nn.functional.interpolate(values, step[::-1], mode=kind, antialias=True)
        values = values.round_().clamp_(0, 255)
    left, top, right, bottom = box
    return values[0, :, top:bottom, left:right].byte().permute(1, 2, 0).contiguous()
