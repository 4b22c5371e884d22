"""Keeps the captions that match their image."""

from functools import partial

from pydantic import Field

from embedding_assets.core.errors import PipelineError
from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.filters.base import Decider, FilterContext, SampleFilter, unit_length
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import ShardReader


class CaptionSimilarity(SampleFilter):
    image: ArrayRef
    text: ArrayRef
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

    def decider(self, shard: ShardReader, context: FilterContext) -> Decider:
        return partial(self._decide, shard)

    def _decide(self, shard: ShardReader, decision: Decision) -> None:
        key, text = decision.key, self.text
        if not decision.captions[text.field]:
            decision.reject("filtered", "no_text")
            return
        image = unit_length(shard.array(key, self.image))
        scores = {}
        for number in decision.captions[text.field]:
            caption = unit_length(shard.array(key, text, number))
            if len(caption) != len(image):
                raise PipelineError(
                    f"{self.label}: {self.image} has {len(image)} dimensions and {self.text} has "
                    f"{len(caption)}. Use the two towers of one model, such as SigLIP or CLIP."
                )
            scores[number] = float(caption @ image)
        candidates = range(len(shard.samples[key].texts[text.field]))
        decision.scores[f"{self.label}/{text.field}"] = [scores.get(n) for n in candidates]
        decision.captions[text.field] = [n for n in scores if scores[n] > self.threshold]
        if not decision.captions[text.field]:
            decision.reject("filtered", self.label)
