"""The encoding half of a diffusers AutoencoderKL."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import diffusers
import numpy as np
import torch

from embedding_assets.compute.batching import Prepared
from embedding_assets.compute.device import Device
from embedding_assets.compute.inference import Model, Tensors
from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.hub import quiet
from embedding_assets.core.sample import Arrays, Stacked
from embedding_assets.encoders.checkpoints import Checkpoint, variant_in
from embedding_assets.encoders.models.loading import refuse_missing_weights
from embedding_assets.encoders.models.vae_file import load_vae_file
from embedding_assets.encoders.models.vision import channels_first
from embedding_assets.encoders.options import ModelOptions
from embedding_assets.encoders.traits import overflows_float16
from embedding_assets.images.transform import Reading


def _load_folder(options: ModelOptions, checkpoint: Checkpoint) -> Any:
    saved = checkpoint.read_json(options.subfolder or "", "config.json").get("_class_name")
    if saved != "AutoencoderKL":
        raise PipelineError(
            f"`kind: vae` takes a diffusers AutoencoderKL, and {options.model!r} is "
            f"{saved or 'not a diffusers model'}. Check `model:` and `subfolder:`."
        )
    folder = checkpoint.folder() / (options.subfolder or "")
    vae, report = diffusers.AutoencoderKL.from_pretrained(
        folder, torch_dtype=torch.float32, variant=variant_in(folder), output_loading_info=True
    )
    refuse_missing_weights(options.model, list(report["missing_keys"]))
    vae.decoder = None
    return vae


class VaeModel(Model):
    libraries = "torch", "diffusers", "PIL", "cv2"

    def __init__(
        self,
        options: ModelOptions,
        checkpoint: Checkpoint,
        device: Device,
        reading: Reading,
        flip: bool,
    ) -> None:
        is_bare = not checkpoint.has(options.subfolder or "", "config.json")
        with quiet("diffusers"):
            if is_bare:
                vae = load_vae_file(options.model, checkpoint.folder() / checkpoint.names[0])
            else:
                vae = _load_folder(options, checkpoint)
            if device.dtype == torch.float16 and overflows_float16(vae.config):
                device = replace(device, dtype=torch.float32)
            self._vae: Any = vae.eval().requires_grad_(False).to(device.target, device.dtype)
        super().__init__(device)
        self._flip = flip
        self.info |= {
            "scaling_factor": None if is_bare else vae.config.scaling_factor,
            "shift_factor": vae.config.shift_factor or 0.0,
            # Latents of one image at two bucket sizes belong together only if this is equal too.
            "basis": digest_of(options.subfolder, reading.settings()),
        }

    def probes(self) -> list[Prepared]:
        noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
        return self.prepare([{"pixels": noise}, {"pixels": noise // 4}])

    def prepare(self, inputs: Sequence[Arrays]) -> list[Prepared]:
        shapes = [arrays["pixels"].shape for arrays in inputs]
        return [
            Prepared(arrays, shape[0] * shape[1] // 64, shape)
            for arrays, shape in zip(inputs, shapes, strict=True)
        ]

    def collate(self, batch: Sequence[Prepared]) -> Tensors:
        return {"pixels": torch.from_numpy(np.stack([entry.inputs["pixels"] for entry in batch]))}

    def forward(self, batch: Tensors) -> dict[str, torch.Tensor]:
        pixels = channels_first(batch["pixels"]).sub_(0.5).div_(0.5).to(self.device.dtype)
        views = {"": pixels, "_flipped": pixels.flip(3)} if self._flip else {"": pixels}
        outputs: dict[str, torch.Tensor] = {}
        for suffix, view in views.items():
            latent = self._vae.encode(view).latent_dist
            outputs |= {f"mean{suffix}": latent.mean.float(), f"std{suffix}": latent.std.float()}
        return outputs

    def finish(self, batch: Sequence[Prepared], outputs: Stacked) -> Sequence[Arrays]:
        return [
            latents | {name: a for name, a in prepared.inputs.items() if name != "pixels"}
            for prepared, latents in zip(batch, outputs, strict=True)
        ]
