"""Runs a model that takes all frames of a video together: X-CLIP, VideoMAE or V-JEPA 2."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from embedding_assets.compute.batching import Prepared
from embedding_assets.compute.device import Device
from embedding_assets.compute.inference import Model, Tensors
from embedding_assets.core.sample import Arrays
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.models.loading import refuse_missing_weights
from embedding_assets.encoders.models.onednn import speed_up_linear_layers
from embedding_assets.encoders.models.outputs import scaled
from embedding_assets.encoders.models.vision import channels_first
from embedding_assets.encoders.options import Output
from embedding_assets.images.transform import Transform

_PATCH_AREA = 256
_UNUSED = ("predictor", "text_model", "prompts_generator")


class VideoModel(Model):
    """A loaded video model, which turns a stack of frames into a vector or hidden states."""

    libraries = "torch", "transformers", "PIL"
    most_items = 16

    def __init__(
        self,
        options: Output,
        checkpoint: Checkpoint,
        device: Device,
        transform: Transform,
        frames: int,
    ) -> None:
        super().__init__(device)
        folder = checkpoint.folder() / (options.subfolder or "")
        config = transformers.AutoConfig.from_pretrained(folder)
        # Only VideoMAE's classifier has the norm that follows the mean of its tokens.
        has_norm = "VideoMAEForVideoClassification" in (config.architectures or ())
        loader = (
            transformers.AutoModelForVideoClassification if has_norm else transformers.AutoModel
        )
        model, report = loader.from_pretrained(folder, dtype=device.dtype, output_loading_info=True)
        missing = [key for key in report["missing_keys"] if not key.startswith(_UNUSED)]
        refuse_missing_weights(options.model, missing)
        self._model: Any = model.eval().requires_grad_(False).to(device.target)
        speed_up_linear_layers(model, device)
        self._options, self._transform, self._frames = options, transform, frames
        self._mean, self._std = (
            torch.tensor(value, dtype=torch.float32, device=device.target).reshape(-1, 1, 1)
            for value in (transform.mean, transform.std)
        )

    def probes(self) -> list[Prepared]:
        images = Image.radial_gradient("L"), Image.linear_gradient("L")
        frames = (np.asarray(self._transform.apply(image.convert("RGB"))) for image in images)
        return self.prepare([{"pixels": np.stack([frame] * self._frames)} for frame in frames])

    def prepare(self, inputs: Sequence[Arrays]) -> list[Prepared]:
        stacks = [arrays["pixels"] for arrays in inputs]
        return [
            Prepared(stack, max(1, stack.size // (3 * _PATCH_AREA)), stack.shape)
            for stack in stacks
        ]

    def collate(self, batch: Sequence[Prepared]) -> Tensors:
        return {"pixels": torch.from_numpy(np.stack([prepared.inputs for prepared in batch]))}

    def forward(self, batch: Tensors) -> dict[str, torch.Tensor]:
        model, pixels = self._model, batch["pixels"]
        values = channels_first(pixels.flatten(0, 1)).sub_(self._mean).div_(self._std)
        values = torch.unflatten(values, 0, pixels.shape[:2]).to(self.device.dtype)
        if model.config.model_type == "xclip":
            output = model.get_video_features(values)
            output = getattr(output, "pooler_output", output)
        elif model.config.model_type == "vjepa2":
            output = model.get_vision_features(values)
        else:
            output = model.base_model(values).last_hidden_state
        if self._options.output == "tokens":
            return {"hidden_state": scaled(output.float(), self._options)}
        output = output.mean(1) if output.ndim == 3 else output
        if (norm := getattr(model, "fc_norm", None)) is not None:
            output = norm(output)
        return {"embedding": scaled(output.float(), self._options)}
