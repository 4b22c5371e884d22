"""Runs the encoder half of a diffusers autoencoder (VAE)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import diffusers
import numpy as np
import torch

from embedding_assets.compute.batching import Prepared
from embedding_assets.compute.device import Device, is_out_of_memory
from embedding_assets.compute.inference import Model, Tensors
from embedding_assets.core.digests import digest_of
from embedding_assets.core.hub import quiet
from embedding_assets.core.sample import Arrays, Stacked
from embedding_assets.encoders.checkpoints import Checkpoint, variant_in
from embedding_assets.encoders.models.loading import refuse_missing_weights
from embedding_assets.encoders.models.vae_file import load_vae_file
from embedding_assets.encoders.models.vision import channels_first
from embedding_assets.encoders.options import Architecture, ModelOptions
from embedding_assets.encoders.traits import overflows_float16
from embedding_assets.images.transform import Reading

_TILE = 512


def _load_folder(options: ModelOptions, checkpoint: Checkpoint) -> Any:
    saved = checkpoint.read_json(options.subfolder or "", "config.json").get("_class_name")
    folder = checkpoint.folder() / (options.subfolder or "")
    vae, report = getattr(diffusers, saved).from_pretrained(
        folder, torch_dtype=torch.float32, variant=variant_in(folder), output_loading_info=True
    )
    refuse_missing_weights(options.model, list(report["missing_keys"]))
    vae.decoder = torch.nn.Identity()
    return vae


class VaeModel(Model):
    """A loaded VAE without its decoder. It turns images or stacks of frames into latents."""

    libraries = "torch", "diffusers", "PIL", "cv2"

    def __init__(
        self,
        options: ModelOptions,
        checkpoint: Checkpoint,
        device: Device,
        architecture: Architecture,
        reading: Reading,
        flip: bool,
        *,
        as_moments: bool = False,
    ) -> None:
        is_bare = not checkpoint.has(options.subfolder or "", "config.json")
        with quiet("diffusers"):
            if is_bare:
                vae = load_vae_file(
                    options.model, checkpoint.folder() / checkpoint.names[0], architecture
                )
            else:
                vae = _load_folder(options, checkpoint)
            centre, spread = _normalisation(vae, architecture)
            if device.dtype == torch.float16 and overflows_float16(vae.config):
                device = replace(device, dtype=torch.float32)
            self._vae: Any = vae.eval().requires_grad_(False).to(device.target, device.dtype)
        super().__init__(device)
        self._flip, self._architecture, self._as_moments = flip, architecture, as_moments
        self._centre, self._spread = centre.to(device.target), spread.to(device.target)
        self.info |= {} if architecture == "2d" else {"autoencoder": architecture}
        self.info |= {
            "scaling_factor": None if is_bare else vae.config.get("scaling_factor"),
            "shift_factor": vae.config.get("shift_factor") or 0.0,
            # Latents of one image at two bucket sizes belong together only if this is equal too.
            "basis": digest_of(options.subfolder, reading.settings()),
        }

    def probes(self) -> list[Prepared]:
        noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
        return self.prepare([{"pixels": noise}, {"pixels": noise // 4}])

    def prepare(self, inputs: Sequence[Arrays]) -> list[Prepared]:
        shapes = [arrays["pixels"].shape for arrays in inputs]
        return [
            Prepared(arrays, math.prod(shape[:-1]) // 64, shape)
            for arrays, shape in zip(inputs, shapes, strict=True)
        ]

    def collate(self, batch: Sequence[Prepared]) -> Tensors:
        return {"pixels": torch.from_numpy(np.stack([entry.inputs["pixels"] for entry in batch]))}

    def forward(self, batch: Tensors) -> dict[str, torch.Tensor]:
        given = batch["pixels"]
        pixels = channels_first(given.flatten(0, -4)).sub_(0.5).div_(0.5).to(self.device.dtype)
        if self._architecture == "3d":  # It takes (batch, channels, frames, height, width).
            pixels = torch.unflatten(pixels, 0, (len(given), -1)).transpose(1, 2).contiguous()
        try:
            return self._encoded(pixels)
        except Exception as error:
            if len(given) > 1 or not is_out_of_memory(error):
                raise
        return self._encoded_in_tiles(pixels)

    def _encoded_in_tiles(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        """Encode an input that is too large for the device in overlapping tiles, which are blended.

        The latents differ a little from those of the whole, so the item gets the remark `tiled`.
        """
        if self._architecture != "3d":
            shrinks = 2 ** (len(self._vae.config.block_out_channels) - 1)
            self._vae.tile_sample_min_size, self._vae.tile_latent_min_size = _TILE, _TILE // shrinks
        self._vae.enable_tiling()
        try:
            return self._encoded(pixels) | {
                "tiled": torch.ones(1, 1, dtype=torch.bool, device=pixels.device)
            }
        finally:
            self._vae.disable_tiling()

    def _encoded(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        views = {"": pixels, "_flipped": pixels.flip(-1)} if self._flip else {"": pixels}
        outputs: dict[str, torch.Tensor] = {}
        for suffix, view in views.items():
            latent = self._vae.encode(view).latent_dist
            if self._as_moments:
                outputs[f"moments{suffix}"] = latent.parameters.float()
                continue
            mean, std = latent.mean.float(), latent.std.float()
            if self._architecture == "flux2":
                mean, std = (torch.nn.functional.pixel_unshuffle(part, 2) for part in (mean, std))
            if self._architecture != "2d":
                mean, std = (mean - self._centre) / self._spread, std / self._spread
            outputs |= {f"mean{suffix}": mean, f"std{suffix}": std}
        return outputs

    def finish(self, batch: Sequence[Prepared], outputs: Stacked) -> Sequence[Arrays]:
        return [
            {
                name: a
                for name, a in (latents | prepared.inputs).items()
                if name not in ("pixels", "tiled")
            }
            for prepared, latents in zip(batch, outputs, strict=True)
        ]

    def remarks(self, batch: Sequence[Prepared], outputs: Stacked) -> list[str]:
        return ["tiled" if "tiled" in outputs.arrays else ""] * len(batch)


def _normalisation(vae: Any, architecture: Architecture) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the per-channel mean and standard deviation that normalise the latents."""
    if architecture == "3d":
        centre, spread = torch.tensor([vae.config.latents_mean, vae.config.latents_std])
        return centre.reshape(-1, 1, 1, 1), spread.reshape(-1, 1, 1, 1)
    if architecture == "flux2":
        spread = (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()
        return vae.bn.running_mean.clone().reshape(-1, 1, 1), spread.reshape(-1, 1, 1)
    return torch.zeros(()), torch.ones(())
