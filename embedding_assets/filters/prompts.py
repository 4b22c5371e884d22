"""The `prompts` filter, which keeps or drops samples by their similarity to text prompts."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import OneOrMore
from embedding_assets.core.sample import Array
from embedding_assets.filters.base import FilterContext, unit_length
from embedding_assets.filters.scoring import Scorer, VectorFilter


class Prompts(VectorFilter):
    """Scores each sample by its cosine with the nearest of some texts.

    It works on text vectors, and on the image vectors of a model such as SigLIP or CLIP.
    """

    prompts: OneOrMore[Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]]
    """One or more texts to compare with."""
    threshold: float | None = Field(None, ge=-1, le=1)
    """A sample matches if its score is above this. Without it, the filter only scores."""
    action: Literal["drop", "keep"] = "drop"
    """What becomes of the samples that match. The others get the opposite."""

    @property
    def keeps_above(self) -> bool:
        return self.action == "keep"

    def outside_inputs(self, context: FilterContext) -> object:
        column = self.column.column
        return [name for text in self.prompts for name in context.corrections(column, text)] or None

    def scorer(self, context: FilterContext) -> Scorer:
        column = self.column.column
        prompts = unit_length(context.text_vectors(column, self.prompts))

        def score(vector: Array) -> tuple[float, str]:
            if len(vector) != prompts.shape[1]:
                raise PipelineError(
                    f"{self.label}: {column} has {len(vector)} dimensions and its prompts have "
                    f"{prompts.shape[1]}. Use the output of a model such as SigLIP or CLIP."
                )
            cosines = prompts @ unit_length(vector)
            nearest = f"like {self.prompts[cosines.argmax()]!r}"
            return float(cosines.max()), "like no prompt" if self.keeps_above else nearest

        return score
