"""Converts a model's image processor to a `Transform`, and checks that their pixels agree."""

from typing import Any

import numpy as np
import transformers
from PIL import Image

from embedding_assets.core.errors import PipelineError
from embedding_assets.core.sample import Array
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.models.loading import explained
from embedding_assets.encoders.options import ModelOptions
from embedding_assets.encoders.traits import other_library
from embedding_assets.images.transform import Transform

_PROBE_SIZES = ((403, 301), (211, 467), (61, 58))


class _DinoV3Processor(transformers.PilBackend):  # type: ignore[misc]
    """DINOv3's image processor on Pillow, since transformers has it only for torchvision. It
    resizes without rounding to uint8."""

    resample, size = Image.Resampling.BILINEAR, {"height": 224, "width": 224}
    image_mean, image_std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    do_resize = do_rescale = do_normalize = True

    def resize(self, image: Array, size: Any, resample: int, **_: Any) -> Array:
        height, width = super().resize(image[:1], size, Image.Resampling.NEAREST).shape[1:]
        planes = (Image.fromarray(plane.astype(np.float32)) for plane in image)
        return np.stack([np.asarray(plane.resize((width, height), resample)) for plane in planes])


class _TorchvisionProcessor:
    """Wraps the evaluation transform of timm or OpenCLIP to be called like an image processor."""

    def __init__(self, steps: Any) -> None:
        self._steps = steps

    def __call__(self, image: Image.Image, return_tensors: str) -> dict[str, Array]:
        return {"pixel_values": self._steps(image).numpy()[None]}

    def settings(self) -> dict[str, Any]:
        steps = {type(step).__name__: step for step in self._steps.transforms}
        resize, normalise = steps["Resize"], steps["Normalize"]
        return {
            "resize": resize.size if isinstance(resize.size, int) else list(resize.size),
            "crop": list(steps["CenterCrop"].size) if "CenterCrop" in steps else "none",
            "crop_rounding": "half_even",
            "interpolation": resize.interpolation.value,
            "mean": [float(value) for value in normalise.mean],
            "std": [float(value) for value in normalise.std],
        }


def _timm_steps(options: ModelOptions, checkpoint: Checkpoint) -> Any:
    from timm.data import create_transform, resolve_data_config

    config = checkpoint.read_json(checkpoint.backbone(options.subfolder), "config.json")
    return create_transform(**resolve_data_config(pretrained_cfg=config["pretrained_cfg"]))


def load_processor(options: ModelOptions, checkpoint: Checkpoint, transform: Transform) -> Any:
    if (library := other_library(options, checkpoint)) == "open_clip":
        with explained(checkpoint):
            from embedding_assets.encoders.models.open_clip import image_steps

            return _TorchvisionProcessor(image_steps(options, checkpoint))
    names = ("preprocessor_config.json", "processor_config.json")
    for folder in (checkpoint.backbone(options.subfolder), ""):
        if any(checkpoint.has(folder, name) for name in names):
            saved = checkpoint.read_json(folder, names[0]).get("image_processor_type", "")
            path = checkpoint.folder(weights=False) / folder
            with explained(checkpoint):
                # Always Pillow, so that values do not depend on whether torchvision is installed.
                if saved.startswith("DINOv3ViT"):
                    return _DinoV3Processor.from_pretrained(path)
                return transformers.AutoImageProcessor.from_pretrained(
                    path, backend="pil", trust_remote_code=options.trust_remote_code
                )
    if library == "timm":
        with explained(checkpoint):
            return _TorchvisionProcessor(_timm_steps(options, checkpoint))
    raise PipelineError(
        f"The model {options.model!r} has no image processor. Under `transform`, set: "
        f"{', '.join(transform.unset())}; or, if it is a text model, list it under "
        "`text_embeddings`."
    )


def as_transform(processor: Any) -> dict[str, Any]:
    """Return the `Transform` options that reproduce a processor's pixels, or `{}` if none do."""
    try:
        options = _read_settings(processor)
        transform = Transform.model_validate(options)
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}
    return options if all(_agree(processor, transform, size) for size in _PROBE_SIZES) else {}


def _read_settings(processor: Any) -> dict[str, Any]:
    if isinstance(processor, _TorchvisionProcessor):
        return processor.settings()
    settings = processor.to_dict()
    size = settings["size"]
    resize = size.get("shortest_edge") or [size["height"], size["width"]]
    crop: object = "none"
    if settings.get("do_center_crop"):
        crop = [settings["crop_size"]["height"], settings["crop_size"]["width"]]
    elif settings.get("crop_pct") and isinstance(resize, int):  # ConvNeXt and ResNet.
        if resize < 384:
            resize, crop = int(resize / settings["crop_pct"]), resize
        else:
            resize = [resize, resize]
    normalises = settings.get("do_normalize")
    return {
        "resize": resize,
        "crop": crop,
        "interpolation": Image.Resampling(settings["resample"]).name.lower(),
        "mean": settings["image_mean"] if normalises else 0.0,
        "std": settings["image_std"] if normalises else 1.0,
    }


def _agree(processor: Any, transform: Transform, size: tuple[int, int]) -> bool:
    noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    image = Image.fromarray(noise)
    theirs = processor(image, return_tensors="np")
    ours = (np.asarray(transform.apply(image)) / 255 - np.array(transform.mean)) / transform.std
    return (
        list(theirs) == ["pixel_values"]
        and theirs["pixel_values"].shape[1:] == (3, *ours.shape[:2])
        and np.allclose(theirs["pixel_values"][0], ours.transpose(2, 0, 1), atol=1e-4)
    )
