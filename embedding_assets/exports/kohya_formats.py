"""The cache formats of the trainers in kohya-ss/sd-scripts, by the suffix of their file names."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from embedding_assets.core.sample import Array, Arrays

SCALING_OF_A_BARE_VAE = 0.3611, 0.1159
"""The scale and shift for a single-file VAE, which has no config. The trainers that want scaled
latents use these constants for any such file."""


class TextInput(NamedTuple):
    """The arrays and options that a trainer requires of one text encoder."""

    arrays: tuple[str, ...]
    settings: Mapping[str, object]
    """Options that the encoder must have."""
    mask_flag: str | None = None
    """The trainer's flag that gives this model an attention mask."""


class Format(NamedTuple):
    """The names and contents of the cache files that one trainer reads."""

    texts: Mapping[str, TextInput]
    """The requirements on each text encoder, by the export option that names its stored column."""
    text_arrays: Callable[[Mapping[str, Arrays]], Arrays]
    text_file: str
    """The ending of the text cache's file name, after the image's stem."""
    scales_latents: bool
    """Whether the cache holds scaled latents. If not, the trainer scales them on loading."""
    names_resolution: bool = True
    """Whether the names of the latents' arrays end in their size."""
    older_file: str | None = None
    """The ending, after the stem, of a file that the trainer would read instead of the latents."""

    @property
    def mask_flags(self) -> list[str]:
        return sorted({text.mask_flag for text in self.texts.values() if text.mask_flag})


def _states(layer: int, mask_flag: str | None = None, *, pooled: bool = False) -> TextInput:
    """Return the requirements for a layer's hidden states. The trainers read the padding rows
    too."""
    settings = {"output": "tokens", "layer": layer, "padding": "keep", "normalize": False}
    settings |= {"pooled": True, "projection": True} if pooled else {}
    return TextInput(("hidden_state", "attention_mask", *["pooled"] * pooled), settings, mask_flag)


def _side_by_side(*arrays: Array) -> Array:
    return np.concatenate(arrays, axis=-1)


def _sdxl(stored: Mapping[str, Arrays]) -> Arrays:
    return {
        "hidden_state1": stored["clip_l"]["hidden_state"],
        "hidden_state2": stored["clip_g"]["hidden_state"],
        "pool2": stored["clip_g"]["pooled"],
    }


def _flux(stored: Mapping[str, Arrays]) -> Arrays:
    t5 = stored["t5"]
    return {
        "l_pooled": stored["clip_l"]["embedding"],
        "t5_out": t5["hidden_state"],
        "txt_ids": np.zeros((len(t5["hidden_state"]), 3), np.float32),
        "t5_attn_mask": t5["attention_mask"],
    }


def _sd3(stored: Mapping[str, Arrays]) -> Arrays:
    small, large, t5 = stored["clip_l"], stored["clip_g"], stored["t5"]
    return {
        "lg_out": _side_by_side(small["hidden_state"], large["hidden_state"]),
        "lg_pooled": _side_by_side(small["pooled"], large["pooled"]),
        "t5_out": t5["hidden_state"],
        "clip_l_attn_mask": small["attention_mask"],
        "clip_g_attn_mask": large["attention_mask"],
        "t5_attn_mask": t5["attention_mask"],
    }


_T5 = _states(-1, "apply_t5_attn_mask")
_SD3_CLIP = _states(-2, "apply_lg_attn_mask", pooled=True)
_UNPROJECTED = TextInput(
    ("embedding",), {"output": "pooled", "projection": False, "normalize": False}
)

FORMATS = {
    "sdxl": Format(
        {"clip_l": _states(-2), "clip_g": _states(-2, pooled=True)},
        _sdxl,
        "_te_outputs.npz",
        scales_latents=False,
        names_resolution=False,
        older_file=".npz",
    ),
    "flux": Format({"clip_l": _UNPROJECTED, "t5": _T5}, _flux, "_flux_te.npz", scales_latents=True),
    "sd3": Format(
        {"clip_l": _SD3_CLIP, "clip_g": _SD3_CLIP, "t5": _T5},
        _sd3,
        "_sd3_te.npz",
        scales_latents=False,
    ),
}
"""The formats by suffix. Any other suffix gets Lumina's, with one encoder under `text`."""
