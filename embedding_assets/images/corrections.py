"""The images that earlier releases decoded wrongly."""

from embedding_assets.core.corrections import Correction

IMAGE_CORRECTIONS: list[Correction] = []
