"""The encoders that store VAE latents of images and videos, in aspect-ratio buckets."""

import importlib.util
import re
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from embedding_assets.core.errors import PipelineError, install_hint
from embedding_assets.core.options import locate
from embedding_assets.core.sample import Arrays
from embedding_assets.encoders.base import ImageEncoder
from embedding_assets.encoders.checkpoints import Checkpoint, single_file
from embedding_assets.encoders.options import Architecture
from embedding_assets.encoders.video import CHOSEN, USUAL_FRAMES, VideoEncoder
from embedding_assets.encoders.weight_files import SUFFIXES, weight_names
from embedding_assets.images.buckets import Bucketing, Buckets
from embedding_assets.images.preparation import Preparation
from embedding_assets.images.transform import Reading
from embedding_assets.store.store import Store
from embedding_assets.video.frames import Frames
from embedding_assets.video.sampling import Sampling

if TYPE_CHECKING:
    from embedding_assets.compute.device import Device
    from embedding_assets.compute.inference import Model


FRAMES_IN_3D = Frames(fps=16, max=129)
_TIME_STRIDE = 4
_CLASSES: dict[str, Architecture] = {
    "AutoencoderKL": "2d",
    "AutoencoderKLWan": "3d",
    "AutoencoderKLQwenImage": "3d",
    "AutoencoderKLFlux2": "flux2",
}
_OF_THE_PICTURE = "bucket", "original_size", "crop_ltrb"


class VaeEncoder(ImageEncoder):
    """Stores the latents of an AutoencoderKL, or of the autoencoder of Wan, Qwen-Image or FLUX.2.

    `model` is a diffusers model, or a single .safetensors or .pth file.
    """

    architecture: Architecture | None = None
    """Refuse a model of any other kind: `2d` is an AutoencoderKL, and `3d` is the autoencoder of
    Wan or Qwen-Image."""
    output: Literal["distribution", "moments"] = "distribution"
    """`distribution` stores `mean` and `std`, which are normalised for a 3D or FLUX.2 autoencoder.
    `moments` stores the model's raw output: the means, and then the log-variances."""
    buckets: Buckets = Buckets()
    """The sizes to which pictures are scaled and cropped."""
    transform: Reading = Reading()
    """How a picture is read. It takes only `exif` and `alpha`."""
    flip: bool = False
    """Also encode the mirrored picture, as `mean_flipped` and `std_flipped`."""
    alpha_mask: bool = False
    """Also store the picture's transparency, as `alpha`."""
    random_crop: bool = False
    """Crop at a random position instead of the centre. The same picture always gets the same
    position."""

    @property
    def array_names(self) -> tuple[str, ...]:
        main = ("moments",) if self.output == "moments" else ("mean", "std")
        flipped = (f"{name}_flipped" for name in main if self.flip)
        return *main, *flipped, *_OF_THE_PICTURE, *["alpha"] * self.alpha_mask

    def resolve(self, base: Path, store: Store | None) -> Checkpoint:
        if not all(map(importlib.util.find_spec, ("diffusers", "cv2"))):
            raise PipelineError(
                f"`kind: vae` needs diffusers and OpenCV; {install_hint('latents')}."
            )
        if self.model.endswith(SUFFIXES) and not locate(base, self.model).is_dir():
            checkpoint = single_file(self.model, base, store)
        else:
            checkpoint = super().resolve(base, store)
        if self.architecture not in (None, found := self.architecture_of(checkpoint)):
            raise PipelineError(
                f"{self.model!r} is a {found} autoencoder, and `architecture` asks for a "
                f"{self.architecture} one. Set `model:` to the VAE of the model that you train."
            )
        return checkpoint

    def architecture_of(self, checkpoint: Checkpoint) -> Architecture:
        """Tell the kind of autoencoder from its config, or from the names in its single file."""
        if checkpoint.has(self.subfolder or "", "config.json"):

            def read() -> str:
                config = checkpoint.read_json(self.subfolder or "", "config.json")
                return str(config.get("_class_name", "not a diffusers model"))

            # The store keeps this for a model of the hub, so that later runs need no network.
            saved = read() if checkpoint.local else checkpoint.fact(("class", self.subfolder), read)
            if saved not in _CLASSES:
                raise PipelineError(
                    f"`kind: vae` takes a diffusers {', '.join(_CLASSES)}, and {self.model!r} is "
                    f"{saved}. Check `model:` and `subfolder:`."
                )
            return _CLASSES[saved]
        names = "\n".join(weight_names(checkpoint.folder() / checkpoint.names[0]))
        if re.search(
            r"(?m)^encoder\.(downsamples\.0\.downsamples|down_blocks\.0\.resnets\.0\.norm1\.gamma)",
            names,
        ):
            raise PipelineError(
                f"{self.model!r} is the VAE of Wan 2.2's 5B model, which is read only from its "
                "diffusers folder. Wan 2.2's 14B models use Wan 2.1's VAE."
            )
        if re.search(r"(?m)^encoder\.(head\.0|norm_out)\.gamma$", names):
            return "3d"
        if not re.search(r"(?m)^(first_stage_model\.|vae\.)?encoder\.down(_blocks)?\.0\.", names):
            raise PipelineError(
                f"{self.model!r} holds no AutoencoderKL. Set `model:` to the VAE's own file, such "
                "as ae.safetensors, or to a checkpoint that includes its VAE."
            )
        return "flux2" if "bn.running_mean" in names else "2d"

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

        about = self.architecture_of(checkpoint), self.transform, self.flip
        return VaeModel(self, checkpoint, device, *about, as_moments=self.output == "moments")


class VideoVae(VideoEncoder, VaeEncoder):
    """Stores the latents of videos. A 3D autoencoder takes 4n+1 frames together, and leaves out
    any frames after those. Any other autoencoder encodes frame by frame."""

    @property
    def array_names(self) -> tuple[str, ...]:
        return *super().array_names, *CHOSEN

    def resolve(self, base: Path, store: Store | None) -> Checkpoint:
        checkpoint, frames = super().resolve(base, store), self.frames
        if self.architecture_of(checkpoint) == "3d" and frames and not (frames.count or frames.max):
            raise PipelineError(
                f"{self.model!r} takes all frames of a video at once, so their number needs a "
                "limit. Add one under `frames`, such as `max: 129`."
            )
        return checkpoint

    def elements(self, checkpoint: Checkpoint, characters: int) -> int:
        return super().elements(checkpoint, characters) * (
            (self.frames and self.frames.count) or 20
        )

    def sampling(self, checkpoint: Checkpoint, prepare: Preparation) -> Sampling:
        if self.architecture_of(checkpoint) != "3d":
            return Sampling(self.frames or USUAL_FRAMES, prepare, self._without_repeats)
        frames = self.frames or FRAMES_IN_3D
        return Sampling(frames, prepare, is_stacked=True, time_stride=_TIME_STRIDE)

    def _without_repeats(self, arrays: Arrays) -> Arrays:
        """Keep one copy of the bucket, size and crop arrays, which are equal for all frames."""
        return arrays | {name: arrays[name][0] for name in _OF_THE_PICTURE}
