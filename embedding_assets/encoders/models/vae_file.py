"""The encoder of an AutoencoderKL from one safetensors file, with no config and no network."""

import re
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint
from safetensors import safe_open

from embedding_assets.core.errors import PipelineError
from embedding_assets.encoders.models.loading import refuse_missing_weights

_FIRST = "encoder.conv_in.weight"
_PREFIXES = "", "first_stage_model.", "vae."
"""Alone, and inside a whole checkpoint."""
_USED = "encoder.", "quant_conv."
_BLOCK = re.compile(r"encoder\.down(?:_blocks)?\.(\d+)\.(?:block|resnets)\.(\d+)\.conv1\.weight")
_OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def load_vae_file(name: str, path: Path) -> Any:
    """In float32, on the CPU. Its config's scale and shift mean nothing: the file has none."""
    weights = _encoder_weights(name, path)
    config = _config(weights)
    if any(key.startswith("encoder.down.") for key in weights):
        weights = convert_ldm_vae_checkpoint(weights, config)
    for old, new in _OLD_ATTENTION.items():
        weights = {key.replace(f".0.{old}.", f".0.{new}."): w for key, w in weights.items()}
    with torch.device("meta"):
        vae = diffusers.AutoencoderKL(**config)
    vae.decoder = None
    report = vae.load_state_dict(weights, strict=False, assign=True)
    refuse_missing_weights(name, report.missing_keys)
    if report.unexpected_keys:
        raise PipelineError(
            f"The VAE in {name!r} is not a plain AutoencoderKL: it has the weight "
            f"{min(report.unexpected_keys)}. Use the model's diffusers folder."
        )
    return vae


def _encoder_weights(name: str, path: Path) -> dict[str, torch.Tensor]:
    """The rest of a whole checkpoint is not read."""
    with safe_open(path, "pt") as file:
        keys = list(file.keys())
        prefix = next((prefix for prefix in _PREFIXES if prefix + _FIRST in keys), None)
        if prefix is None or not any(map(_BLOCK.search, keys)):
            raise PipelineError(
                f"{name!r} holds no AutoencoderKL. Set `model:` to the VAE's own file, such as "
                "ae.safetensors, or to a checkpoint that includes its VAE."
            )
        used = tuple(prefix + part for part in _USED)
        return {
            k.removeprefix(prefix): file.get_tensor(k).float() for k in keys if k.startswith(used)
        }


def _config(weights: dict[str, torch.Tensor]) -> dict[str, Any]:
    """From the weights' shapes. They do not show the groups of a norm, which are always 32."""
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
