"""Loads a VAE's encoder from a single weights file, with no config and no network."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.loaders.single_file_utils import (
    convert_ldm_vae_checkpoint,
    convert_wan_vae_to_diffusers,
)

from embedding_assets.core.errors import PipelineError
from embedding_assets.encoders.models.loading import refuse_missing_weights
from embedding_assets.encoders.models.text_weights import tensors_in
from embedding_assets.encoders.options import Architecture

_FIRST = "encoder.conv_in.weight"
_PREFIXES = "", "first_stage_model.", "vae."
"""The prefixes of a VAE's weight names: none in its own file, or one inside a full checkpoint."""
_USED = "encoder.", "quant_conv.", "conv1.", "bn."
_BLOCK = re.compile(r"encoder\.down(?:_blocks)?\.(\d+)\.(?:block|resnets)\.(\d+)\.conv1\.weight")
_OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def load_vae_file(name: str, path: Path, architecture: Architecture) -> Any:
    """Load a VAE's encoder in float32 on the CPU.

    The scaling and shift factors in the result's config are meaningless, as the file has none.
    """
    weights = _encoder_weights(path)
    if architecture == "3d":  # Qwen-Image's has the same layers and constants as Wan's.
        if "conv1.weight" in weights:
            weights = convert_wan_vae_to_diffusers(weights)
        kind = diffusers.AutoencoderKLWan
        widths = len(weights["encoder.conv_in.weight"]), len(weights["quant_conv.weight"]) // 2
        config: dict[str, Any] = {"base_dim": widths[0], "z_dim": widths[1]}
    else:
        weights = {
            key.replace("encoder.quant_conv.", "quant_conv."): w for key, w in weights.items()
        }
        config, norm = _config(weights), {k: w for k, w in weights.items() if k.startswith("bn.")}
        if any(key.startswith("encoder.down.") for key in weights):
            weights = convert_ldm_vae_checkpoint(weights, config) | norm
        for old, new in _OLD_ATTENTION.items():
            weights = {key.replace(f".0.{old}.", f".0.{new}."): w for key, w in weights.items()}
        kind = diffusers.AutoencoderKLFlux2 if architecture == "flux2" else diffusers.AutoencoderKL
    with torch.device("meta"):
        vae = kind(**config)
    vae.decoder, vae.post_quant_conv = torch.nn.Identity(), None
    if architecture == "flux2":
        weights.setdefault("bn.num_batches_tracked", torch.zeros(()))
    report = vae.load_state_dict(weights, strict=False, assign=True)
    refuse_missing_weights(name, report.missing_keys)
    if report.unexpected_keys:
        raise PipelineError(
            f"The VAE in {name!r} is not a plain AutoencoderKL: it has the weight "
            f"{min(report.unexpected_keys)}. Use the model's diffusers folder."
        )
    return vae


def _encoder_weights(path: Path) -> dict[str, torch.Tensor]:
    """Read only the VAE encoder's weights, even if the file is a full checkpoint."""
    with ExitStack() as stack:
        found = tensors_in(path, stack)
        prefix = next((prefix for prefix in _PREFIXES if prefix + _FIRST in found), "")
        used = tuple(prefix + part for part in _USED)
        return {
            k.removeprefix(prefix): read().float()
            for k, (_, read) in found.items()
            if k.startswith(used)
        }


def _config(weights: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Infer an AutoencoderKL's config from its weights' shapes. The shapes do not show the number
    of norm groups, which is always 32."""
    blocks = {
        (int(found[1]), int(found[2])): len(weight)
        for key, weight in weights.items()
        if (found := _BLOCK.fullmatch(key))
    }
    widths = [width for (_, layer), width in sorted(blocks.items()) if layer == 0]
    return {
        "block_out_channels": widths,
        "down_block_types": ["DownEncoderBlock2D"] * len(widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(widths),
        "layers_per_block": max(layer for _, layer in blocks) + 1,
        "latent_channels": len(weights["encoder.conv_out.weight"]) // 2,
        "use_quant_conv": any(key.startswith("quant_conv.") for key in weights),
        "use_post_quant_conv": False,
    }
