"""The preparation for a model that resizes images itself."""

import numpy as np

from embedding_assets.core.sample import Arrays
from embedding_assets.images.decode import Picture


class WholeImage:
    """Decodes a picture at full size: RGB, upright, and with transparency blended on white."""

    fingerprint = ""
    nbytes = None

    def batch_order(self, width: int, height: int, orientation: int) -> tuple[float, ...]:
        return (width * height,)

    def __call__(self, picture: Picture, digest: str) -> Arrays:
        return {"pixels": np.asarray(picture.pixels("apply", "white"))}
