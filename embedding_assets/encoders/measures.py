"""Encoders with no model, which compute the scores for the `image_quality` and `motion` filters.

The scores are stored like any encoder's output. A pipeline file does not list these encoders. Each
is added when a filter needs it.
"""

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from PIL import Image

from embedding_assets.core.digests import digest_of
from embedding_assets.core.sample import Arrays, Modality
from embedding_assets.encoders.base import ImageEncoder
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.images.decode import Picture
from embedding_assets.images.preparation import Preparation
from embedding_assets.images.quality import MEASURES, Quality
from embedding_assets.store.store import Store
from embedding_assets.video.frames import Frames
from embedding_assets.video.sampling import Sampling

if TYPE_CHECKING:
    from embedding_assets.compute.device import Device
    from embedding_assets.compute.inference import Model


class Measurer(ImageEncoder):
    """Measures the quality of images. Each array holds one number."""

    slow_imports = ()
    model: str = ""
    """It is empty, because no model runs."""

    @property
    def array_names(self) -> tuple[str, ...]:
        return MEASURES

    def elements(self, checkpoint: Checkpoint, characters: int) -> int:
        return 2 * len(self.array_names)

    def resolve(self, base: Path, store: Store | None) -> Checkpoint:
        return Checkpoint(self.kind, "measured", (), base, store)

    def _pixels_version(self) -> int:
        return Quality.code_version + (Frames.code_version - 1) * (self.modality == "video")

    def preparation(self, checkpoint: Checkpoint, *, may_import: bool = True) -> Preparation:
        return Quality()

    def _load(self, checkpoint: Checkpoint, device: "Device") -> "Model":
        raise AssertionError("A measure has no model.")


class VideoQuality(Measurer):
    """Takes the median of each measure over eight frames."""

    modality: ClassVar[Modality] = "video"

    def sampling(self, checkpoint: Checkpoint, prepare: Preparation) -> Sampling:
        def medians(arrays: Arrays) -> Arrays:
            return {name: np.median(arrays[name], axis=0) for name in MEASURES}

        return Sampling(Frames(count=8), prepare, medians)


class _Thumbnail:
    fingerprint, nbytes = digest_of("thumbnail"), 64 * 64

    def batch_order(self, width: int, height: int, orientation: int) -> tuple[float, ...]:
        return ()

    def __call__(self, picture: Picture, digest: str) -> Arrays:
        small = picture.pixels("apply", "white").resize((64, 64), Image.Resampling.BOX)
        return {"grey": np.asarray(small.convert("L"))}


class Motion(VideoQuality):
    """Takes the mean change in brightness between frames that are a quarter of a second apart.

    The frames are shrunk to 64 by 64 pixels first, which averages their noise away.
    """

    @property
    def array_names(self) -> tuple[str, ...]:
        return ("motion",)

    def preparation(self, checkpoint: Checkpoint, *, may_import: bool = True) -> Preparation:
        return _Thumbnail()

    def sampling(self, checkpoint: Checkpoint, prepare: Preparation) -> Sampling:
        def change(arrays: Arrays) -> Arrays:
            steps = np.abs(np.diff(arrays["grey"].astype(np.int16), axis=0))
            return {"motion": np.array([steps.mean() / 255 if len(steps) else 0.0])}

        return Sampling(Frames(fps=4), prepare, change)


MEASURERS: dict[str, type[Measurer]] = {
    "image_quality": Measurer,
    "video_quality": VideoQuality,
    "video_motion": Motion,
}
"""The measuring encoders, by the name that each gets among a pipeline's encoders."""
