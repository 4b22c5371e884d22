"""A user's model in the inference loop, which batches for it and checks its values."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image

from embedding_assets.compute.batching import Prepared
from embedding_assets.compute.device import Device, room_to_load
from embedding_assets.compute.inference import Model, Tensors
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.sample import Arrays
from embedding_assets.encoders.models.captioning import CaptionModel, Written
from embedding_assets.encoders.models.checks import agree, values_of
from embedding_assets.plugins import TextEncoder

_IMAGE_TOKENS = 160
_PIXELS_PER_TOKEN = 10_000
"""Images arrive at full size, so large ones go in smaller batches."""
_CAPTIONED_MEGAPIXELS = 100
"""In a batch."""


class _UsersModel(Model):
    def __init__(self, kind: str, plugin: Any, device: Device) -> None:
        super().__init__(device)
        self._kind, self._plugin = kind, plugin
        with room_to_load(kind):
            self._model = plugin.load(str(device.target))

    def collate(self, batch: Sequence[Prepared]) -> Tensors:
        return {"inputs": [prepared.inputs for prepared in batch]}


class PluginModel(_UsersModel):
    _width: int | None = None

    def probes(self) -> list[Prepared]:
        pixels = {"pixels": np.asarray(Image.radial_gradient("L").convert("RGB"))}
        return self.prepare(["a photo" if isinstance(self._plugin, TextEncoder) else pixels])

    def encode_probe(self) -> None:
        """Set `probe_values`, unless the user's code refuses the probe or is random."""
        with suppress(Exception):
            first, again = (self(self.collate(self.probes()))["embedding"] for _ in range(2))
            self.probe_values = values_of(first) if agree(first, again, torch.float32) else []

    def prepare(self, inputs: Sequence[Any], prefix: str | None = None) -> list[Prepared]:
        if isinstance(self._plugin, TextEncoder):
            return [Prepared((prefix or "") + text, len(text) // 4 + 2) for text in inputs]
        images = (Image.fromarray(arrays["pixels"]) for arrays in inputs)
        return [
            Prepared(image, max(_IMAGE_TOKENS, image.width * image.height // _PIXELS_PER_TOKEN))
            for image in images
        ]

    def forward(self, batch: Tensors) -> dict[str, torch.Tensor]:
        count = len(batch["inputs"])
        given = self._plugin.encode(self._model, batch["inputs"])
        try:  # A copy, as it is written while the plugin may be filling its buffer again.
            is_tensor = isinstance(given, torch.Tensor)
            vectors = given.clone() if is_tensor else torch.from_numpy(np.array(given, np.float32))
        except (TypeError, ValueError):
            vectors = torch.zeros(())
        if self._width is None and vectors.ndim == 2:
            self._width = vectors.shape[1] or None
        if vectors.shape != (count, self._width):
            what = f"the shape {tuple(vectors.shape)}" if vectors.ndim else type(given).__name__
            raise PipelineError(
                f"{self._kind} gave {what} for {count} input(s). `encode` must return an array "
                f"of shape ({count}, {self._width or 'width'})."
            )
        return {"embedding": vectors.to(self.device.target)}


class PluginCaptionModel(_UsersModel, CaptionModel):
    def prepare(self, inputs: Sequence[tuple[Arrays, str]]) -> list[Prepared]:
        """A server wants many requests at once, whatever our own device is."""
        each = self.device.batch_tokens / _CAPTIONED_MEGAPIXELS / 1e6
        pairs = ((Image.fromarray(arrays["pixels"]), prompt) for arrays, prompt in inputs)
        return [Prepared(pair, math.ceil(math.prod(pair[0].size) * each)) for pair in pairs]

    def forward(self, batch: Tensors) -> dict[str, torch.Tensor]:
        images, prompts = map(list, zip(*batch["inputs"], strict=True))
        given = self._plugin.generate(self._model, images, prompts)
        count, texts = len(batch["inputs"]), given if isinstance(given, list | tuple) else ()
        if len(texts) != count or not all(isinstance(text, str) for text in texts):
            raise PipelineError(
                f"{self._kind} gave {given!r:.200} for {count} image(s). `generate` must return a "
                "list with a string for each."
            )
        return self.rows_of([Written(text) for text in texts])
