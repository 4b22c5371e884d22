"""Loads and runs the image and text towers of an OpenCLIP checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import open_clip
import torch

from embedding_assets.compute.batching import Prepared
from embedding_assets.compute.device import Device
from embedding_assets.compute.inference import Model, Tensors
from embedding_assets.core.errors import PipelineError
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.libraries import OPEN_CLIP_CONFIG, open_clip_weights
from embedding_assets.encoders.models.loading import Tower
from embedding_assets.encoders.models.onednn import speed_up_linear_layers
from embedding_assets.encoders.models.outputs import scaled
from embedding_assets.encoders.models.tokenizing import PROBE_TEXTS, allow_sentencepiece
from embedding_assets.encoders.options import ModelOptions, Output, TextOptions
from embedding_assets.encoders.traits import tokenizer_folder

_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "pure_bf16", torch.float16: "pure_fp16"}
_TEXT_PARTS = "text", "text_decoder", "transformer", "token_embedding"
_NOT_APPLIED = (
    *("output", "pooling", "max_length", "attention_mask"),
    *("tokenizer_subfolder", "pad_token_id", "projection", "fix_text"),
)


def _config(options: ModelOptions, checkpoint: Checkpoint) -> Any:
    return checkpoint.read_json(options.subfolder or "", OPEN_CLIP_CONFIG)


def _name(options: ModelOptions, checkpoint: Checkpoint) -> str:
    return f"local-dir:{Path(checkpoint.folder(), options.subfolder or '')}"


def _load(options: Output, checkpoint: Checkpoint, device: Device, unused: Sequence[str]) -> Any:
    """Load an OpenCLIP model and drop its `unused` parts. OpenCLIP itself refuses a checkpoint that
    lacks a weight."""
    if given := [option for option in _NOT_APPLIED if option in options.settings()]:
        raise PipelineError(
            f"{options.model!r} is an OpenCLIP checkpoint, which gives only its own vector, from "
            f"its own tokenizer. Remove `{given[0]}`."
        )
    name, precision = _name(options, checkpoint), _PRECISIONS[device.dtype]
    text = _config(options, checkpoint)["model_cfg"].get("text_cfg", {})
    if "text" in unused and text.get("hf_model_name"):
        model = _without_text_tower(options, checkpoint, precision)
    else:
        model = open_clip.create_model(name, precision=precision)
    for part in unused:
        if hasattr(model, part):
            setattr(model, part, None)
    model.eval().requires_grad_(False).to(device.target)
    speed_up_linear_layers(model, device)
    return model


def _without_text_tower(options: Output, checkpoint: Checkpoint, precision: str) -> Any:
    """Load only the image weights, with a tiny stand-in for the text tower. Building the real
    transformers text tower would need that tower's own repository."""
    tiny = {"width": 8, "heads": 1, "layers": 1, "vocab_size": 8}
    name = _name(options, checkpoint)
    model = open_clip.create_model(name, load_weights=False, precision=precision, text_cfg=tiny)
    file = open_clip_weights(options.model, checkpoint.names, options.subfolder or "")
    weights = open_clip.factory.load_state_dict(str(checkpoint.folder() / file))
    visual = {n.removeprefix("visual."): w for n, w in weights.items() if n.startswith("visual.")}
    model.visual.load_state_dict(visual)
    return model


def image_steps(options: ModelOptions, checkpoint: Checkpoint) -> Any:
    """Return the checkpoint's torchvision transform, without loading any weights."""
    config, transform = _config(options, checkpoint), open_clip.transform
    size = config["model_cfg"]["vision_cfg"].get("image_size", 224)
    settings = transform.merge_preprocess_dict(
        transform.PreprocessCfg(), config.get("preprocess_cfg", {}) | {"size": size}
    )
    return transform.image_transform_v2(transform.PreprocessCfg(**settings), is_train=False)


def image_tower(options: Output, checkpoint: Checkpoint, device: Device) -> Tower:
    model = _load(options, checkpoint, device, _TEXT_PARTS)
    patch = _config(options, checkpoint)["model_cfg"]["vision_cfg"].get("patch_size")
    return Tower(
        model.visual,
        lambda batch: model.encode_image(batch["pixel_values"], normalize=False),
        SimpleNamespace(model_type="open_clip", patch_size=patch),
    )


class OpenClipTextModel(Model):
    """OpenCLIP's text tower. Each text is padded to the full context length, as the tower needs."""

    libraries = "torch", "open_clip"

    def __init__(self, options: TextOptions, checkpoint: Checkpoint, device: Device) -> None:
        super().__init__(device)
        self._options = options
        text = _config(options, checkpoint)["model_cfg"].get("text_cfg", {})
        if (named := text.get("hf_tokenizer_name")) and tokenizer_folder(
            options, checkpoint
        ) is None:
            raise PipelineError(
                f"The model {options.model!r} has no tokenizer. Copy the tokenizer files of "
                f"{named!r} beside its {OPEN_CLIP_CONFIG}."
            )
        self._model = _load(options, checkpoint, device, ["visual"])
        allow_sentencepiece()
        self._tokenizer = open_clip.get_tokenizer(_name(options, checkpoint))

    def probes(self) -> list[Prepared]:
        return self.prepare(PROBE_TEXTS, "")

    def prepare(self, inputs: Sequence[str], prefix: str | None = None) -> list[Prepared]:
        prefix = self._options.prefix or "" if prefix is None else prefix
        return [self._tokenized(prefix + text) for text in inputs]

    def _tokenized(self, text: str) -> Prepared:
        try:
            (ids,) = self._tokenizer([text])
            is_full = bool(ids[-1] != ids[-2])
            is_cut = is_full and not self._tokenizer([text], len(ids) + 1)[0, :-1].equal(ids)
        except Exception as error:  # It is raised where its sample alone can be failed.
            return Prepared(error, 1)
        return Prepared(ids, len(ids), remark="truncated" if is_cut else "")

    def collate(self, batch: Sequence[Prepared]) -> Tensors:
        for prepared in batch:
            if isinstance(prepared.inputs, Exception):
                raise prepared.inputs
        return {"ids": torch.stack([prepared.inputs for prepared in batch])}

    def forward(self, batch: Tensors) -> dict[str, torch.Tensor]:
        vectors = self._model.encode_text(batch["ids"], normalize=False)
        return {"embedding": scaled(vectors.float(), self._options)}
