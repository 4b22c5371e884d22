"""The kinds of encoder. Only `models/` imports torch, and only when a model loads."""

from embedding_assets.encoders.base import Encoder, ImageEncoder
from embedding_assets.encoders.precomputed import (
    PrecomputedImages,
    PrecomputedTexts,
    PrecomputedVideos,
)
from embedding_assets.encoders.text import TextEncoder
from embedding_assets.encoders.vae import VaeEncoder, VideoVae
from embedding_assets.encoders.video import VideoTransformer
from embedding_assets.encoders.vision import VisionEncoder

TEXT_KINDS: dict[str, type[Encoder]] = {
    "transformers": TextEncoder,
    "precomputed": PrecomputedTexts,
}
IMAGE_KINDS: dict[str, type[ImageEncoder]] = {
    "transformers": VisionEncoder,
    "vae": VaeEncoder,
    "precomputed": PrecomputedImages,
}
VIDEO_KINDS: dict[str, type[ImageEncoder]] = {
    "transformers": VideoTransformer,
    "vae": VideoVae,
    "precomputed": PrecomputedVideos,
}
