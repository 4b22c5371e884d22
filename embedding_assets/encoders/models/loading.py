"""Loads only the needed tower of a transformers checkpoint, and refuses missing weights."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import transformers

from embedding_assets.compute.device import Device, room_to_load
from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.core.hub import quiet
from embedding_assets.encoders.checkpoints import Checkpoint, variant_in
from embedding_assets.encoders.models.onednn import speed_up_linear_layers
from embedding_assets.encoders.models.text_weights import state_for

Modality = Literal["text", "vision"]

_TOWERS = {
    ("clip", "text"): "CLIPTextModelWithProjection",
    ("clip", "vision"): "CLIPVisionModelWithProjection",
    ("siglip", "text"): "SiglipTextModel",
    ("siglip", "vision"): "SiglipVisionModel",
    ("siglip2", "text"): "Siglip2TextModel",
    ("siglip2", "vision"): "Siglip2VisionModel",
}


@contextmanager
def explained(checkpoint: Checkpoint) -> Iterator[None]:
    """Silence transformers while a model loads, and turn loading errors into a `PipelineError`."""
    checkpoint.folder(weights=False)
    hook = transformers.logging.set_tqdm_hook(lambda bar, a, k: bar(*a, **k | {"disable": True}))
    try:
        with quiet("transformers"), room_to_load(checkpoint.name):
            yield
    except EmbeddingAssetsError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise PipelineError(
            f"The model {checkpoint.name!r} could not be loaded: {str(error).strip()[:600]}\n"
            "Check `model:` and `subfolder:`, and that it is listed under the right one of "
            "`text_embeddings` and `image_embeddings`."
        ) from error
    finally:
        transformers.logging.set_tqdm_hook(hook)


class Tower(NamedTuple):
    """The loaded text or vision part of a model."""

    module: Any
    """The torch module that returns hidden states."""
    own_vector: Any
    """A function from a batch to the model's own pooled vector, or to None if the model has
    none."""
    config: Any


def refuse_missing_weights(name: str, missing: list[str]) -> None:
    if missing:
        raise PipelineError(
            f"The checkpoint {name!r} lacks {len(missing)} of its model's weights, such as "
            f"{min(missing)}, so they would be random. Use a complete checkpoint."
        )


def needed_weights(names: Iterable[str], config: Any) -> list[str]:
    """Return the weights among `names` that a transformer's hidden states depend on."""
    # Classifiers are saved without the pooler, and masked models without their mask token.
    unused = ["pooler.", "mask_token"]
    if getattr(config, "is_encoder_decoder", False):
        unused.append("decoder.")
    return [name for name in names if not any(part in name for part in unused)]


def load_tower(
    name: str,
    folder: Path,
    modality: Modality,
    device: Device,
    trust_remote_code: bool,
    weights: Sequence[Path] = (),
) -> Tower:
    """Load a checkpoint's text or vision tower onto a device. If `weights` names files, the weights
    come from there instead of from `folder`."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    loader, config = _loader(config, modality)
    if config.model_type == "vit_mae":  # As saved, it sees a random quarter of the patches.
        config.mask_ratio = 0.0
    if config.model_type == "timm_wrapper":
        config.model_args = _timm_arguments(config)
    # The dtype is always given: a checkpoint saved in bfloat16 would crawl on most CPUs.
    options = {"config": config, "dtype": device.dtype, "output_loading_info": True}
    if weights:
        with torch.device("meta"):
            empty = (
                loader.from_config(config) if loader is transformers.AutoModel else loader(config)
            )
        state = state_for(empty, weights)
        model, report = type(empty).from_pretrained(None, state_dict=state, **options)
    else:
        own = {"variant": variant_in(folder), "trust_remote_code": trust_remote_code}
        model, report = loader.from_pretrained(folder, **options, **own)
    missing = report["missing_keys"]
    if modality == "text" and config.model_type == "qwen2_5_vl":
        model, missing = model.language_model, [key for key in missing if "visual." not in key]
    no_pooler = any("pooler." in key for key in missing)
    refuse_missing_weights(str(weights[0]) if weights else name, needed_weights(missing, config))
    features = getattr(
        model, "get_text_features" if modality == "text" else "get_image_features", None
    )
    if features is not None and hasattr(model, "text_model") and hasattr(model, "vision_model"):
        # These have no class for one tower, so the other is dropped after loading.
        setattr(model, "vision_model" if modality == "text" else "text_model", None)
        module, call = getattr(model, f"{modality}_model"), features
    elif getattr(config, "is_encoder_decoder", False):
        model = module = call = model.get_encoder()
    else:
        module = call = model
    model.eval().requires_grad_(False).to(device.target)
    speed_up_linear_layers(model, device)
    if hasattr(module.config, "use_cache"):
        module.config.use_cache = False

    def own_vector(batch: dict[str, Any]) -> torch.Tensor | None:
        if no_pooler:
            return None
        outputs = call(**batch)
        if isinstance(outputs, torch.Tensor):
            return outputs
        return vector_in(outputs)

    return Tower(module, own_vector, module.config)


def vector_in(outputs: Any) -> torch.Tensor | None:
    """Return the projected or pooled vector in a model's outputs, or None if there is none."""
    names = ("text_embeds", "image_embeds", "pooler_output")
    return next((outputs[name].flatten(1) for name in names if name in outputs), None)


def _timm_arguments(config: Any) -> dict[str, Any]:
    """Return the arguments for building a timm model. transformers sets the number of classes
    itself, and does not pass the saved input size."""
    saved = config.pretrained_cfg
    size = {"img_size": saved["input_size"][1:]} if saved.get("fixed_input_size") else {}
    return size | {k: v for k, v in (config.model_args or {}).items() if k != "num_classes"}


def _loader(config: Any, modality: Modality) -> tuple[Any, Any]:
    """Return the transformers class to load, and the config to give it."""
    if tower := _TOWERS.get((config.model_type, modality)):
        part = getattr(config, f"{modality}_config")
        if hasattr(config, "projection_dim"):  # The tower's own copy is often left at its default.
            part.projection_dim = config.projection_dim
        return getattr(transformers, tower), part
    for saved in config.architectures or ():
        is_part = saved in _TOWERS.values() or saved.endswith("EncoderModel")
        if is_part and hasattr(transformers, saved):
            return getattr(transformers, saved), config
    return transformers.AutoModel, config
