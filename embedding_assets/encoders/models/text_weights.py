"""Matches the tensors in a weights file to a transformers text model, whatever their names."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from embedding_assets.core.errors import PipelineError

_Tensors = dict[str, tuple[tuple[int, ...], Callable[[], torch.Tensor]]]
"""Maps a tensor's name to its shape and a function that reads it. Reading is lazy, because a full
checkpoint holds other models too."""

_WRAPPERS = re.compile(r"(^|(?<=\.))(text_model|language_model)\.")
_BLOCK = r"(?:encoder\.)?blocks\.(\d+)\."
_LAYER = r"encoder.block.\1.layer."
_WAN_T5 = {
    r"token_embedding\.": "shared.",
    r"(?:encoder\.)?norm\.": "encoder.final_layer_norm.",
    _BLOCK + r"norm1\.": _LAYER + "0.layer_norm.",
    _BLOCK + r"attn\.": _LAYER + "0.SelfAttention.",
    _BLOCK + r"pos_embedding\.embedding\.": _LAYER + "0.SelfAttention.relative_attention_bias.",
    _BLOCK + r"norm2\.": _LAYER + "1.layer_norm.",
    _BLOCK + r"ffn\.gate\.0\.": _LAYER + "1.DenseReluDense.wi_0.",
    _BLOCK + r"ffn\.fc1\.": _LAYER + "1.DenseReluDense.wi_1.",
    _BLOCK + r"ffn\.fc2\.": _LAYER + "1.DenseReluDense.wo.",
}
_OPEN_CLIP = {
    r"token_embedding\.": "embeddings.token_embedding.",
    r"positional_embedding$": "embeddings.position_embedding.weight",
    r"ln_final\.": "final_layer_norm.",
    r"transformer\.resblocks\.(\d+)\.ln_(\d)\.": r"encoder.layers.\1.layer_norm\2.",
    r"transformer\.resblocks\.(\d+)\.attn\.": r"encoder.layers.\1.self_attn.",
    r"transformer\.resblocks\.(\d+)\.mlp\.c_fc\.": r"encoder.layers.\1.mlp.fc1.",
    r"transformer\.resblocks\.(\d+)\.mlp\.c_proj\.": r"encoder.layers.\1.mlp.fc2.",
}
_TIED = {
    "encoder.embed_tokens.weight": "shared.weight",
    "shared.weight": "encoder.embed_tokens.weight",
}


def state_for(model: Any, files: Sequence[Path]) -> dict[str, torch.Tensor]:
    """Return the weights that the files have for `model`, which may be on the meta device.

    A file may hold several models, each under a prefix. The prefix whose names and shapes fit
    best is taken.
    """
    wanted = {
        name: (_WRAPPERS.sub("", name), tuple(w.shape)) for name, w in model.state_dict().items()
    }
    with ExitStack() as stack:
        found: _Tensors = {}
        for file in files:
            found |= {_WRAPPERS.sub("", name): t for name, t in tensors_in(file, stack).items()}
        found = _from_open_clip(_from_wan(found))

        def fitting(prefix: str) -> dict[str, str]:
            return {
                name: prefix + own
                for name, (plain, shape) in wanted.items()
                for own in (_TIED.get(plain, plain), plain)
                if prefix + own in found and found[prefix + own][0] == shape
            }

        first_layer = [plain for plain, _ in wanted.values() if ".0." in plain][:20]
        prefixes = {n.removesuffix(end) for n in found for end in first_layer if n.endswith(end)}
        best = max(map(fitting, sorted(prefixes)), key=len, default={})
        if not best:
            raise PipelineError(
                f"{files[0]} holds no weights that fit a {model.config.model_type} model of this "
                "size. Check `weights:`, and that `model:` has the config of the same model."
            )
        return {name: found[own][1]() for name, own in best.items()}


def tensors_in(file: Path, stack: ExitStack) -> _Tensors:
    """List the tensors of a safetensors or PyTorch file. They can be read until `stack` closes."""
    if file.suffix != ".safetensors":
        loaded = torch.load(file, "cpu", weights_only=True, mmap=True)
        return {
            n: (tuple(t.shape), t.detach) for n, t in loaded.items() if isinstance(t, torch.Tensor)
        }
    opened = stack.enter_context(safe_open(file, "pt"))
    names = opened.keys()
    return {
        n: (tuple(opened.get_slice(n).get_shape()), partial(opened.get_tensor, n)) for n in names
    }


def _renamed(name: str, rules: dict[str, str]) -> str:
    rule = next((pattern for pattern in rules if re.match(pattern, name)), None)
    return name if rule is None else re.sub(rule, rules[rule], name, count=1)


def _from_wan(found: _Tensors) -> _Tensors:
    """Rename the tensors of Wan's T5 file to transformers' names. Leave other files unchanged."""
    if not any(name.endswith("ffn.gate.0.weight") for name in found):
        return found
    return {_renamed(name, _WAN_T5): tensor for name, tensor in found.items()}


def _from_open_clip(found: _Tensors) -> _Tensors:
    """Add transformers' names for OpenCLIP tensors, and split their fused attention projections. An
    SDXL checkpoint stores its second CLIP in that format."""
    prefixes = [n.removesuffix("ln_final.weight") for n in found if n.endswith("ln_final.weight")]
    result = dict(found)
    for prefix in prefixes:
        for name, (shape, read) in ((n, t) for n, t in found.items() if n.startswith(prefix)):
            new = prefix + _renamed(name.removeprefix(prefix), _OPEN_CLIP)
            if "in_proj_" in new:
                for third, letter in enumerate("qkv"):
                    part = (shape[0] // 3, *shape[1:]), partial(_third, read, third)
                    result[new.replace("in_proj_", f"{letter}_proj.")] = part
            elif new.endswith("text_projection"):
                result[f"{new}.weight"] = shape[::-1], partial(_transposed, read)
            else:
                result[new] = shape, read
    return result


def _third(read: Callable[[], torch.Tensor], number: int) -> torch.Tensor:
    return read().chunk(3)[number].clone()


def _transposed(read: Callable[[], torch.Tensor]) -> torch.Tensor:
    return read().T.contiguous()
