"""Runs an image model. Pixels are sent as uint8, and normalised on the device."""

import inspect
import io
import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch
from PIL import Image

from embedding_assets.compute.batching import Prepared
from embedding_assets.compute.device import Device
from embedding_assets.compute.inference import Model, Tensors
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.sample import Arrays
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.models.loading import Tower, load_tower
from embedding_assets.encoders.models.outputs import Readout
from embedding_assets.encoders.options import Output
from embedding_assets.encoders.traits import other_library
from embedding_assets.images.decode import Picture
from embedding_assets.images.preparation import Preparation
from embedding_assets.images.transform import Transform


def channels_first(pixels: torch.Tensor) -> torch.Tensor:
    """Convert uint8 (batch, height, width, 3) to float32 (batch, 3, height, width) in [0, 1]."""
    return pixels.permute(0, 3, 1, 2).contiguous().float().div_(255)


def _gradient(kind: str) -> Picture:
    getattr(Image, f"{kind}_gradient")("L").save(file := io.BytesIO(), "BMP")
    return Picture(file.getvalue(), 256 * 256)


def _tower(options: Output, checkpoint: Checkpoint, device: Device) -> Tower:
    if checkpoint.is_open_clip:
        from embedding_assets.encoders.models.open_clip import image_tower

        return image_tower(options, checkpoint, device)
    folder = checkpoint.folder() / checkpoint.backbone(options.subfolder)
    tower = load_tower(options.model, folder, "vision", device, options.trust_remote_code)
    layout = getattr(getattr(tower.module, "timm_model", None), "output_fmt", None)
    if layout == "NHWC" and options.pooling != "model":
        raise PipelineError(
            f"`pooling` cannot read the channels-last map of {options.model!r}. Remove it, to get "
            "the model's own pooled vector."
        )
    return tower


class VisionModel(Model):
    """A loaded image tower of transformers, timm or OpenCLIP. It returns vectors or hidden
    states."""

    libraries = "torch", "transformers", "PIL"
    most_items = 128

    def __init__(
        self, options: Output, checkpoint: Checkpoint, device: Device, preparation: Preparation
    ) -> None:
        super().__init__(device)
        library = other_library(options, checkpoint)
        tower = _tower(options, checkpoint, device)
        if library:
            self.info["versions"][library] = import_module(library).__version__
        if isinstance(preparation, Transform):
            self._mean, self._std = (
                torch.tensor(value, dtype=torch.float32, device=device.target).reshape(-1, 1, 1)
                for value in (preparation.mean, preparation.std)
            )
        patch = getattr(tower.config, "patch_size", None)
        self._patch_area = max(patch, 14) ** 2 if isinstance(patch, int) else 256
        self._trained_size = getattr(tower.config, "image_size", None)
        parameters = inspect.signature(tower.module.forward).parameters
        self._can_interpolate = "interpolate_pos_encoding" in parameters
        self._shuffled_patch = patch if tower.config.model_type == "vit_mae" else None

        self._probes = self.prepare([preparation(_gradient(n), "") for n in ("radial", "linear")])
        inputs = self._inputs(self.move(self.collate(self._probes[:1])))
        self._readout = Readout(options.model, tower, options, inputs)

    def probes(self) -> list[Prepared]:
        return self._probes

    def prepare(self, inputs: Sequence[Arrays]) -> list[Prepared]:
        return [
            Prepared(
                arrays,
                max(1, max(math.prod(a.shape) for a in arrays.values()) // (3 * self._patch_area)),
                tuple((name, *array.shape) for name, array in arrays.items()),
            )
            for arrays in inputs
        ]

    def collate(self, batch: Sequence[Prepared]) -> Tensors:
        return {name: self._stacked([p.inputs[name] for p in batch]) for name in batch[0].inputs}

    def _stacked(self, arrays: list[Any]) -> torch.Tensor:
        """Stack arrays into a batch. If nvJPEG decoded any on the device, move the rest there
        too."""
        if all(isinstance(array, np.ndarray) for array in arrays):
            return torch.from_numpy(np.stack(arrays))
        tensors = (torch.tensor(a) if isinstance(a, np.ndarray) else a for a in arrays)
        return torch.stack([tensor.to(self.device.target) for tensor in tensors])

    def _inputs(self, batch: Tensors) -> Tensors:
        if "pixels" in batch:
            values = channels_first(batch["pixels"]).sub_(self._mean).div_(self._std)
        else:
            values = batch["tensor" if "tensor" in batch else "pixel_values"]
        inputs = {name: value for name, value in batch.items() if name not in ("pixels", "tensor")}
        inputs["pixel_values"] = values.to(self.device.dtype)
        if self._can_interpolate and values.shape[-2:] != (self._trained_size,) * 2:
            inputs["interpolate_pos_encoding"] = True
        if patch := self._shuffled_patch:  # ViT-MAE sorts its patches by this, or else at random.
            count = (values.shape[-2] // patch) * (values.shape[-1] // patch)
            inputs["noise"] = torch.arange(count, device=values.device).expand(len(values), -1)
        return inputs

    def forward(self, batch: Tensors) -> dict[str, torch.Tensor]:
        return {self._readout.array_name: self._readout(self._inputs(batch))}
