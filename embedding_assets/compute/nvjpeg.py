"""Decodes JPEGs in batches on the GPU, and resizes them there. The pixels stay on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from embedding_assets.compute.device import Device
from embedding_assets.core.errors import PipelineError, install_hint
from embedding_assets.images.plain_jpeg import PlainJpeg
from embedding_assets.images.simd import passes
from embedding_assets.images.transform import Box


@torch.inference_mode()
def decode_on_gpu(jpegs: Sequence[PlainJpeg], device: Device) -> list[dict[str, Any]] | None:
    """Return each image's pixels. One bad file, or a full device, gives None for all of them."""
    try:
        from torchvision.io import ImageReadMode, decode_jpeg
    except ImportError:
        raise PipelineError(
            f"`compute.nvjpeg` needs torchvision; {install_hint('nvjpeg')}."
        ) from None
    files = [torch.from_numpy(np.frombuffer(jpeg.original.data, np.uint8).copy()) for jpeg in jpegs]
    try:
        with device.selected():
            images = decode_jpeg(files, mode=ImageReadMode.RGB, device=device.target)
            return [
                {"pixels": _resized(image, jpeg.size, jpeg.box, jpeg.interpolation)}
                for image, jpeg in zip(images, jpegs, strict=True)
            ]
    except RuntimeError:
        return None


def _resized(image: torch.Tensor, size: tuple[int, int], box: Box, kind: str) -> torch.Tensor:
    """Resize and crop an image as Pillow does: in two passes, each rounded to 8 bits."""
    values = image[None].float()
    for step in passes((image.shape[2], image.shape[1]), size):
        values = torch.nn.functional.interpolate(values, step[::-1], mode=kind, antialias=True)
        values = values.round_().clamp_(0, 255)
    left, top, right, bottom = box
    return values[0, :, top:bottom, left:right].byte().permute(1, 2, 0).contiguous()
