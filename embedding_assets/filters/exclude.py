"""The `exclude` filter, which drops listed samples and images, with their copies."""

from typing import Self

from pydantic import Field, model_validator

from embedding_assets.core.options import LocationText, invalid
from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.filters.base import Filter, Mention


class Exclude(Filter):
    """Takes down the listed samples and images, with all their copies.

    `gc` then erases them from the store. Its reason replaces any other, and only an excluded sample
    gets a score.
    """

    scores_kept_samples = False

    keys: LocationText | None = None
    """A text file with the key of a sample to exclude on each line."""
    images: LocationText | None = None
    """A folder of images to exclude, at any depth."""
    column: ArrayRef | None = None
    """The encoder output in which to find near copies, as `encoder/field`. Without it, only exact
    copies are found."""
    threshold: float = Field(0.95, gt=0, lt=1)
    """An image is a near copy if its cosine with an excluded image is above this."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.keys is None and self.images is None:
            raise invalid("set `keys` to a file of keys, `images` to a folder of images, or both.")
        if self.column is None and "threshold" in self.model_fields_set:
            raise invalid("applies only with `column`, the vectors to compare.", "threshold")
        return self

    @property
    def cut(self) -> float | None:
        return None if self.column is None else self.threshold

    @property
    def keeps_above(self) -> bool:
        return False

    @property
    def rule(self) -> str:
        lists = " or ".join(filter(None, (self.keys, self.images)))
        near = "" if self.column is None else f", where a cosine over {self.threshold:g} is a copy"
        return f"what is neither in {lists} nor a copy of that{near}"

    def references(self) -> list[Reference]:
        needs = "image or video", ("embedding",)
        return [Reference(("column",), self.column, *needs)] if self.column else []

    def mentions(self) -> list[Mention]:
        return [] if self.images is None else [Mention("images", "image or video field", None)]
