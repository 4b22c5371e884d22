"""Runs a user's model in the inference loop, which batches its inputs and checks its outputs."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image

from embedding_assets.compute.batching import Prepared
from embedding_assets.compute.device import Device, room_to_load
from embedding_assets.compute.inference import Model, Tensors
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.sample import Array, Arrays, Stacked
from embedding_assets.encoders.models.captioning import (
    CaptionModel,
    Written,
    as_one_image,
    frames_in,
)
from embedding_assets.encoders.models.checks import agree, values_of
from embedding_assets.plugins import TextEncoder

_SHAPE_OF = "shape of "
_IMAGE_TOKENS = 160
_PIXELS_PER_TOKEN = 10_000
"""Images arrive at full size, so large ones go in smaller batches."""
_CAPTIONED_MEGAPIXELS = 100
"""The most megapixels in one batch for a captioner."""


class _UsersModel(Model):
    def __init__(self, kind: str, plugin: Any, device: Device) -> None:
        super().__init__(device)
        self._kind, self._plugin = kind, plugin
        with room_to_load(kind):
            self._model = plugin.load(str(device.target))

    def collate(self, batch: Sequence[Prepared]) -> Tensors:
        return {"inputs": [prepared.inputs for prepared in batch]}


class PluginModel(_UsersModel):
    """The inference loop's model for a user's encoder. Checks the arrays that `encode` returns."""

    def __init__(self, kind: str, plugin: Any, device: Device) -> None:
        super().__init__(kind, plugin, device)
        self._width: int | None = None
        self._kinds: dict[str, set[tuple[int, torch.dtype]]] = {}

    def probes(self) -> list[Prepared]:
        pixels = {"pixels": np.asarray(Image.radial_gradient("L").convert("RGB"))}
        return self.prepare(["a photo" if isinstance(self._plugin, TextEncoder) else pixels])

    def encode_probe(self) -> None:
        """Set `probe_values`, unless the user's code refuses the probe or is random."""
        with suppress(Exception):
            first, again = (
                next(iter(self(self.collate(self.probes())).values())) for _ in range(2)
            )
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
        given, names = self._plugin.encode(self._model, batch["inputs"]), self._plugin.array_names
        if not isinstance(given, Mapping):
            given = {names[0]: given}
        if set(given) != set(names):
            raise PipelineError(
                f"{self._kind} gave the arrays {', '.join(map(str, given))}, and its class names "
                f"{', '.join(names)}. Make them agree, as in `array_names = {tuple(given)!r}`."
            )
        outputs: dict[str, torch.Tensor] = {}
        for name in names:
            if name == "embedding":
                outputs[name] = self._vectors(given[name], count)
            else:
                outputs[name], outputs[_SHAPE_OF + name] = self._flattened(name, given[name], count)
        return {name: output.to(self.device.target) for name, output in outputs.items()}

    def _flattened(self, name: str, given: Any, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each input's array as one padded row, and the arrays' shapes."""
        try:
            rows = [
                r.clone() if isinstance(r, torch.Tensor) else torch.tensor(np.array(r))
                for r in given
            ]
        except (TypeError, ValueError, RuntimeError):
            rows = []
        kinds = {(row.ndim, row.dtype) for row in rows}
        if (
            len(rows) != count
            or len(self._kinds.setdefault(name, kinds) | kinds) != 1
            or not name.isidentifier()
        ):
            raise PipelineError(
                f"{self._kind} must give {name!r} an array of numbers for each of its {count} "
                "input(s), always of one rank and type. The name must be a Python identifier."
            )
        padded = torch.nn.utils.rnn.pad_sequence([row.flatten() for row in rows], batch_first=True)
        return padded, torch.tensor([list(row.shape) or [1] for row in rows])

    def finish(self, batch: Sequence[Prepared], outputs: Stacked) -> Sequence[Arrays]:
        if list(outputs.arrays) == ["embedding"]:
            return outputs

        def restored(row: Arrays, name: str) -> Array:
            shape = row.get(_SHAPE_OF + name, row[name].shape)
            return np.array(row[name][: math.prod(shape)].reshape(shape))

        return [{name: restored(row, name) for name in self._plugin.array_names} for row in outputs]

    def _vectors(self, given: Any, count: int) -> torch.Tensor:
        try:  # A copy, as it is written while the plugin may be filling its buffer again.
            is_tensor = isinstance(given, torch.Tensor)
            vectors = (
                given.to(torch.float32, copy=True)
                if is_tensor
                else torch.from_numpy(np.array(given, np.float32))
            )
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
        return vectors


class PluginCaptionModel(_UsersModel, CaptionModel):
    """The inference loop's model for a user's captioner. Checks the texts of `generate`."""

    def prepare(self, inputs: Sequence[tuple[Arrays, str]]) -> list[Prepared]:
        """Pair each image with its prompt, and size the batches by pixels alone.

        The plugin may call a server, which wants many requests at once whatever our own device is.
        """
        each = self.device.batch_tokens / _CAPTIONED_MEGAPIXELS / 1e6
        pairs = ((as_one_image(frames_in(arrays)), prompt) for arrays, prompt in inputs)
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
