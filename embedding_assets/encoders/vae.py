"""Images through a diffusers AutoencoderKL, in aspect-ratio buckets."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from embedding_assets.core.errors import PipelineError, install_hint
from embedding_assets.core.options import locate
from embedding_assets.encoders.base import ImageEncoder
from embedding_assets.encoders.checkpoints import Checkpoint, single_file
from embedding_assets.images.buckets import Bucketing, Buckets
from embedding_assets.images.preparation import Preparation
from embedding_assets.images.transform import Reading
from embedding_assets.store.store import Store

if TYPE_CHECKING:
    from embedding_assets.compute.device import Device
    from embedding_assets.compute.inference import Model


class VaeEncoder(ImageEncoder):
    buckets: Buckets = Buckets()
    transform: Reading = Reading()
    flip: bool = False
    """Encode the mirrored pixels too."""
    alpha_mask: bool = False
    random_crop: bool = False
    """Crop at a position seeded by the image's digest, not at the centre."""

    @property
    def array_names(self) -> tuple[str, ...]:
        flipped = ("mean_flipped", "std_flipped") if self.flip else ()
        alpha = ("alpha",) if self.alpha_mask else ()
        return "mean", "std", *flipped, "bucket", "original_size", "crop_ltrb", *alpha

    def resolve(self, base: Path, store: Store | None) -> Checkpoint:
        if not all(map(importlib.util.find_spec, ("diffusers", "cv2"))):
            raise PipelineError(
                f"`kind: vae` needs diffusers and OpenCV; {install_hint('latents')}."
            )
        if self.model.endswith(".safetensors") and not locate(base, self.model).is_dir():
            return single_file(self.model, base, store)
        return super().resolve(base, store)

    def elements(self, checkpoint: Checkpoint, characters: int) -> int:
        config = checkpoint.read_json(self.subfolder or "", "config.json")
        channels = config.get("latent_channels", 4 if config else 16)
        return int(channels) * (self.buckets.area // 64) * (4 if self.flip else 2)

    def preparation(self, checkpoint: Checkpoint, *, may_import: bool = True) -> Preparation:
        return Bucketing(self.buckets, self.transform, self.alpha_mask, self.random_crop)

    def _pixels_version(self) -> int:
        return Buckets.code_version

    def _load(self, checkpoint: Checkpoint, device: "Device") -> "Model":
        from embedding_assets.encoders.models.vae import VaeModel

        return VaeModel(self, checkpoint, device, self.transform, self.flip)
