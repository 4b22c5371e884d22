"""The image encoder, for transformers, timm and OpenCLIP models."""

import threading
from functools import cached_property
from typing import TYPE_CHECKING, Any

from embedding_assets.core.errors import PipelineError, SampleError
from embedding_assets.core.sample import Arrays
from embedding_assets.encoders.base import ImageEncoder, tower_settings, width_of
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.options import Output
from embedding_assets.images.decode import Picture
from embedding_assets.images.preparation import Preparation
from embedding_assets.images.transform import Transform, ready_tensor

if TYPE_CHECKING:
    from embedding_assets.compute.device import Device
    from embedding_assets.compute.inference import Model


_IMPORTING = threading.Lock()
"""Held while a processor loads. transformers' lazy imports break if two threads run them."""


class VisionEncoder(ImageEncoder, Output):
    """Encodes images with a model of transformers, timm or OpenCLIP."""

    transform: Transform = Transform()
    """Settings that replace those of the model's own image processor."""

    @property
    def array_names(self) -> tuple[str, ...]:
        return ("embedding",) if self.output == "pooled" else ("hidden_state",)

    def elements(self, checkpoint: Checkpoint, characters: int) -> int:
        settings = tower_settings(checkpoint, self.subfolder, "vision")
        if self.output == "pooled":
            return width_of(settings)
        stride = 32 if "depths" in settings else int(settings.get("patch_size", 16))
        return width_of(settings) * (224 // stride) ** 2

    def has_known_size(self, checkpoint: Checkpoint) -> bool:
        settings = tower_settings(checkpoint, self.subfolder, "vision")
        is_usual = settings.get("image_size", 0) >= 224 and not self.transform.settings()
        return self.output == "tokens" and is_usual and {"hidden_size", "patch_size"} <= {*settings}

    def preparation(self, checkpoint: Checkpoint, *, may_import: bool = True) -> Preparation | None:
        if not self.transform.unset():
            return self.transform
        folder = checkpoint.backbone(self.subfolder)

        def ask_processor() -> dict[str, Any]:
            from embedding_assets.encoders.models import processors

            return processors.as_transform(_OwnProcessor(self, checkpoint).processor)

        question = "transform", folder, *["open_clip"] * checkpoint.is_open_clip
        own = checkpoint.fact(question, ask_processor if may_import else None)
        if own is None:
            return None
        if own:
            return Transform.model_validate(own | self.transform.settings())
        if self.transform.settings("exif", "alpha"):
            raise PipelineError(
                f"The processor of {self.model!r} does more than resize, crop and normalise, so "
                "it cannot be changed in part. Under `transform`, set only `exif` and `alpha`, or "
                f"also set: {', '.join(self.transform.unset())}."
            )
        return _OwnProcessor(self, checkpoint)

    def _pixels_version(self) -> int:
        return Transform.code_version

    def _load(self, checkpoint: Checkpoint, device: "Device") -> "Model":
        from embedding_assets.encoders.models.vision import VisionModel

        preparation = self.preparation(checkpoint)
        assert preparation is not None
        return VisionModel(self, checkpoint, device, preparation)


class _OwnProcessor:
    """A preparation that calls the model's own image processor, if no `Transform` can match it."""

    fingerprint = ""
    nbytes = None

    def __init__(self, encoder: VisionEncoder, checkpoint: Checkpoint) -> None:
        self._encoder, self._checkpoint = encoder, checkpoint

    @property
    def processor(self) -> Any:
        with _IMPORTING:
            return self._processor

    @cached_property
    def _processor(self) -> Any:
        from embedding_assets.encoders.models.processors import load_processor

        return load_processor(self._encoder, self._checkpoint, self._encoder.transform)

    def batch_order(self, width: int, height: int, orientation: int) -> tuple[float, ...]:
        return (width / height,)

    def __call__(self, picture: Picture, digest: str) -> Arrays:
        if picture.tensor is not None:
            return ready_tensor(picture.tensor)
        reading = self._encoder.transform
        processor, image = self.processor, picture.pixels(reading.exif, reading.alpha)
        try:
            inputs = processor(image, return_tensors="np")
        except ValueError as error:  # Loading the model proved that it takes an ordinary image.
            raise SampleError("encoder_error", f"the model's processor raised: {error}") from None
        return {name: value[0] for name, value in inputs.items()}
