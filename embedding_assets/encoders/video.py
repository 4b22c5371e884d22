"""The video encoders, which run an image model frame by frame or a video model on all frames."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from PIL import Image

from embedding_assets.core.digests import bumped_versions, digest_of
from embedding_assets.core.dtypes import rounded
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.sample import Arrays, Modality
from embedding_assets.encoders.base import ImageEncoder
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.vision import VisionEncoder
from embedding_assets.images.preparation import Preparation
from embedding_assets.images.transform import Transform
from embedding_assets.store.store import Store
from embedding_assets.video.frames import Frames
from embedding_assets.video.sampling import Sampling

if TYPE_CHECKING:
    from embedding_assets.compute.device import Device
    from embedding_assets.compute.inference import Model

USUAL_FRAMES = Frames(count=8)
CHOSEN = "times", "frame_numbers"
"""The names of the arrays that record which frames an item was made from."""
_VIDEO_MODELS = {"xclip": 8, "videomae": 16, "vjepa2": 64}
"""The default number of frames of each video model type, for a config that gives none."""


class VideoEncoder(ImageEncoder):
    """What the encoders under `video_embeddings` share."""

    modality: ClassVar[Modality] = "video"

    frames: Frames | None = None
    """Which frames the model gets. By default an image model gets `{count: 8}`, a video model gets
    the count that it was trained on, and a 3D autoencoder gets `{fps: 16, max: 129}`."""

    def fingerprint(self, checkpoint: Checkpoint) -> str:
        own, frames = super().fingerprint(checkpoint), bumped_versions(frames=Frames.code_version)
        return digest_of(own, frames)[:16] if frames else own

    def sampling(self, checkpoint: Checkpoint, prepare: Preparation) -> Sampling:
        return Sampling(self.frames or USUAL_FRAMES, prepare, self._finish)

    def _finish(self, arrays: Arrays) -> Arrays:
        """Make the stored arrays from the outputs of all frames."""
        if self.array_names == ("embedding",):
            vectors = np.atleast_2d(arrays["embedding"]).astype(np.float64)
            return {"embedding": rounded(_unit(_unit(vectors).mean(axis=0)), self.dtype)}
        if "frames" in self.array_names and "embedding" in arrays:
            arrays = arrays | {"frames": arrays["embedding"]}
        return {name: arrays[name] for name in self.array_names}


def _unit(vectors: Any) -> Any:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


class VideoTransformer(VideoEncoder, VisionEncoder):
    """Encodes videos with an image model, or with X-CLIP, VideoMAE or V-JEPA 2."""

    output: Literal["pooled", "frames", "tokens"] = "pooled"  # type: ignore[assignment]
    """`pooled` is one vector: a video model's own, or the mean of an image model's unit vectors,
    at unit length. `frames` is an image model's vector for each frame. `tokens` is the states."""

    @property
    def wants_own_vector(self) -> bool:
        return self.output != "tokens" and self.pooling == "model"

    @property
    def array_names(self) -> tuple[str, ...]:
        main = {"frames": "frames", "tokens": "hidden_state"}.get(self.output)
        return (main, *CHOSEN) if main else ("embedding",)

    def _own_count(self, checkpoint: Checkpoint) -> int | None:
        """Return the number of frames that a video model was trained on. None for other models."""
        config = checkpoint.read_json(self.subfolder or "", "config.json")
        if (usual := _VIDEO_MODELS.get(config.get("model_type"))) is None:
            return None
        config = config.get("vision_config") or config
        return int(config.get("num_frames") or config.get("frames_per_clip") or usual)

    def resolve(self, base: Path, store: Store | None) -> Checkpoint:
        checkpoint = super().resolve(base, store)
        if (own := self._own_count(checkpoint)) is None:
            return checkpoint
        kind = checkpoint.read_json(self.subfolder or "", "config.json")["model_type"]
        count = self.frames.count if self.frames else own
        if not count or (count % 2 if kind == "vjepa2" else count != own):
            takes = "an even number of" if kind == "vjepa2" else f"exactly {own}"
            raise PipelineError(
                f"{self.model!r} takes {takes} frames. Set `frames: {{count: {own}}}`. To cover a "
                "long video more closely, cut it with `clips:`."
            )
        has_no_tokens = kind == "xclip" and self.output == "tokens"
        if self.output == "frames" or has_no_tokens or (self.pooling, self.layer) != ("model", -1):
            raise PipelineError(
                f"{self.model!r} is a video model, and gives its own output for all frames "
                "together. Remove `output`, `pooling` and `layer`."
            )
        return checkpoint

    def elements(self, checkpoint: Checkpoint, characters: int) -> int:
        each = self._for_one_frame().elements(checkpoint, characters)
        return each * (1 if self.output == "pooled" else (self.frames or USUAL_FRAMES).count or 64)

    def has_known_size(self, checkpoint: Checkpoint) -> bool:
        return False

    def _for_one_frame(self) -> VisionEncoder:
        options = {name: getattr(self, name) for name in VisionEncoder.model_fields}
        return VisionEncoder(**options | {"output": self.output.replace("frames", "pooled")})

    def preparation(self, checkpoint: Checkpoint, *, may_import: bool = True) -> Preparation | None:
        if self._own_count(checkpoint) is None:
            return super().preparation(checkpoint, may_import=may_import)
        names = (
            "video_preprocessor_config.json",
            "preprocessor_config.json",
            "processor_config.json",
        )
        found = (checkpoint.read_json(self.subfolder or "", name) for name in names)
        saved: dict[str, Any] = next(filter(None, found), {})
        saved = saved.get("video_processor") or saved.get("image_processor") or saved
        return Transform.model_validate(_transform_of(saved) | self.transform.settings())

    def sampling(self, checkpoint: Checkpoint, prepare: Preparation) -> Sampling:
        if (own := self._own_count(checkpoint)) is None:
            return super().sampling(checkpoint, prepare)

        def finish(arrays: Arrays) -> Arrays:
            return {name: arrays[name] for name in self.array_names}

        return Sampling(self.frames or Frames(count=own), prepare, finish, is_stacked=True)

    def _load(self, checkpoint: Checkpoint, device: "Device") -> "Model":
        if (own := self._own_count(checkpoint)) is None:
            return self._for_one_frame()._load(checkpoint, device)
        from embedding_assets.encoders.models.video import VideoModel

        transform = self.preparation(checkpoint)
        assert isinstance(transform, Transform)
        count = (self.frames and self.frames.count) or own
        return VideoModel(self._for_one_frame(), checkpoint, device, transform, count)


def _transform_of(saved: dict[str, Any]) -> dict[str, Any]:
    """Convert a video processor's saved settings to `Transform` options. Loading the processor
    itself would need torchvision."""

    def sides(size: Any) -> Any:
        if isinstance(size, int):
            return size
        return size.get("shortest_edge") or (size["height"], size["width"])

    crops, normalises = saved.get("do_center_crop", True), saved.get("do_normalize", True)
    return {
        "resize": sides(saved.get("size", 224)),
        "crop": sides(saved.get("crop_size", 224)) if crops else "none",
        "interpolation": Image.Resampling(saved.get("resample", 2)).name.lower(),
        "mean": saved.get("image_mean", 0.5) if normalises else 0.0,
        "std": saved.get("image_std", 0.5) if normalises else 1.0,
    }
