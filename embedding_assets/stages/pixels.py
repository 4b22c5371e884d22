"""How images become a model's pixels: by which resize, and in which process."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from embedding_assets.compute import helpers
from embedding_assets.core.references import ColumnName
from embedding_assets.core.sample import Arrays
from embedding_assets.images import simd
from embedding_assets.images.preparation import Original, Preparation, prepare_images
from embedding_assets.images.transform import SimdTransform, Transform
from embedding_assets.pipeline.spec import Spec
from embedding_assets.stages.models import Models

if TYPE_CHECKING:
    from embedding_assets.compute.device import Device
    from embedding_assets.compute.nvjpeg import GpuDecoder

_IMAGES_BEFORE_HELPERS = 500
"""Fewer are decoded sooner than a process is started."""
_CHUNK_BYTES = 2 << 20


def resize_info(preparation: Preparation) -> dict[str, str]:
    """What a segment records of the resize that its pixels went through."""
    return {"resize": "simd"} if isinstance(preparation, SimdTransform) else {}


def chunk_size(preparation: Preparation) -> int:
    """How many images to hand to a thread or a process at once."""
    return max(1, min(16, _CHUNK_BYTES // (preparation.nbytes or _CHUNK_BYTES)))


class Pixels:
    def __init__(self, spec: Spec, models: Models) -> None:
        self._spec, self._models, self.threads = spec, models, models.compute.threads
        self._helpers, self._decoded = helpers.Helpers(self.threads), 0
        self._gpu: GpuDecoder | None = None

    def preparation(self, column: ColumnName, *, may_import: bool = True) -> Preparation | None:
        """Encoders with one transform share its pixels, so one named precision keeps them exact."""
        ask = partial(self._models.preparation, may_import=may_import)
        if not isinstance(own := ask(column.encoder), Transform) or not simd.is_available():
            return own
        for name, encoder in self._spec.columns.items():
            if name.field == column.field and encoder.precision != "auto":
                if (other := ask(name.encoder)) is None:
                    return None
                if other.fingerprint == own.fingerprint:
                    return own
        return SimdTransform(**dict(own))

    def gpu_decoder(self, preparation: Preparation, device: "Device") -> "GpuDecoder | None":
        if not (self._models.compute.nvjpeg and device.decodes_jpeg and resize_info(preparation)):
            return None
        from embedding_assets.compute.nvjpeg import GpuDecoder

        if self._gpu is None:
            make = partial(GpuDecoder, device.target, self._spec.limits.max_image_pixels)
            self._gpu = self._models.thread.call(make)
        return self._gpu

    def prepare(
        self, originals: Sequence[Original], gpu: "GpuDecoder | None" = None
    ) -> list[list[Arrays | str]]:
        """It is called on many threads."""
        if gpu is not None:
            results = gpu.prepare(originals)
            left = [o for o, result in zip(originals, results, strict=True) if result is None]
            others = iter(self.prepare(left))
            return [result or next(others) for result in results]
        work = partial(prepare_images, originals, self._spec.limits.max_image_pixels)
        self._decoded += len(originals)
        # The others hold a processor of the model's, or give pixels at full size.
        portable = all(made.nbytes for original in originals for made in original.preparations)
        worthwhile = self.threads > 1 and self._decoded > _IMAGES_BEFORE_HELPERS and originals
        return self._helpers.call(work) if helpers.AVAILABLE and portable and worthwhile else work()

    def close(self) -> None:
        self._helpers.close()
