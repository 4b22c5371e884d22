"""The `caption_similarity` filter, which keeps the captions that match their image."""

from functools import partial
from itertools import product

from pydantic import Field

from embedding_assets.core.errors import PipelineError
from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.filters.base import Decider, FilterContext, SampleFilter, unit_length
from embedding_assets.store.decisions import Decision
from embedding_assets.store.fields import clip_captions
from embedding_assets.store.reader import ShardReader


class CaptionSimilarity(SampleFilter):
    """Keeps the captions that match their image or video, and drops a sample that has none left."""

    image: ArrayRef
    """The output of a model's image tower, as `encoder/field`."""
    text: ArrayRef
    """The output of the same model's text tower."""
    threshold: float = Field(ge=-1, le=1)
    """A caption is kept if its cosine with the image is above this."""

    @property
    def cut(self) -> float:
        return self.threshold

    def references(self) -> list[Reference]:
        return [
            Reference(("image",), self.image, "image or video", ("embedding",)),
            Reference(("text",), self.text, "text", ("embedding",)),
        ]

    def decider(self, shard: ShardReader, context: FilterContext) -> Decider:
        return partial(self._decide, shard)

    def _decide(self, shard: ShardReader, decision: Decision) -> None:
        key, text = decision.key, self.text
        if not decision.captions[text.field]:
            decision.reject("filtered", "no_text")
            return
        sample, field = shard.samples[key], self.image.field
        captions, clips = decision.captions[text.field], decision.captions.get(field)
        images = {n: unit_length(shard.array(key, self.image, n)) for n in clips or [0]}
        texts = {n: unit_length(shard.array(key, text, n)) for n in captions}
        widths = [len(next(iter(vectors.values()))) for vectors in (images, texts)]
        if widths[0] != widths[1]:
            raise PipelineError(
                f"{self.label}: {self.image} has {widths[0]} dimensions and {self.text} has "
                f"{widths[1]}. Use the two towers of one model, such as SigLIP or CLIP."
            )
        # A text that was written for one clip is compared with that clip alone.
        is_paired = bool(clips) and text.field in clip_captions(shard.fields.values()).get(
            field, ()
        )
        pairs = zip(images, texts, strict=True) if is_paired else product(images, texts)
        by_image, by_text = dict[int, float](), dict[int, float]()
        for image, caption in pairs:
            cosine = float(texts[caption] @ images[image])
            by_image[image] = max(cosine, by_image.get(image, cosine))
            by_text[caption] = max(cosine, by_text.get(caption, cosine))
        scored, scores = (field, by_image) if clips else (text.field, by_text)
        decision.scores[f"{self.label}/{scored}"] = list(
            map(scores.get, range(sample.count(scored)))
        )
        decision.captions[text.field] = [n for n in captions if by_text[n] > self.threshold]
        if clips:
            decision.captions[field] = [n for n in clips if by_image[n] > self.threshold]
        if not decision.captions[text.field]:
            decision.reject("filtered", self.label)
