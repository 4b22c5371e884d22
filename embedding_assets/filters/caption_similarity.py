"""Keeps the captions that match their image."""

import numpy as np
from pydantic import Field

from embedding_assets.errors import PipelineError
from embedding_assets.filters.base import Filter
from embedding_assets.options import ArrayRef, Reference
from embedding_assets.sample import Array
from embedding_assets.store.decisions import Decision
from embedding_assets.store.view import ShardView


class CaptionSimilarity(Filter):
    image: str
    text: str
    threshold: float = Field(ge=-1, le=1)
    """A caption survives if its cosine with the image is strictly above this."""

    @property
    def cut(self) -> float:
        return self.threshold

    def references(self) -> list[Reference]:
        return [
            Reference(("image",), self.image, "image", ("embedding",)),
            Reference(("text",), self.text, "text", ("embedding",)),
        ]

    def judge(self, view: ShardView, decision: Decision) -> None:
        key, text = decision.key, ArrayRef.parse(self.text)
        candidates = range(len(view.samples[key].texts[text.field]))
        if not candidates:
            decision.reject("filtered", "no_text")
            return
        image = _unit(view.array(key, ArrayRef.parse(self.image)))
        captions = _unit(np.stack([view.array(key, text, number) for number in candidates]))
        if captions.shape[1] != len(image):
            raise PipelineError(
                f"{self.label}: {self.image} has {len(image)} dimensions and {self.text} has "
                f"{captions.shape[1]}. Use the two towers of one model, such as SigLIP or CLIP."
            )
        scores = decision.scores[f"{self.label}/{text.field}"] = (captions @ image).tolist()
        survivors = [n for n in decision.captions[text.field] if scores[n] > self.threshold]
        decision.captions[text.field] = survivors
        if not survivors:
            decision.reject("filtered", self.label)


def _unit(vectors: Array) -> Array:
    wide = vectors.astype(np.float64)
    return np.asarray(wide / np.maximum(np.linalg.norm(wide, axis=-1, keepdims=True), 1e-30))
