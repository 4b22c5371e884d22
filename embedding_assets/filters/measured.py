"""The filters `image_quality` and `motion`, which judge by numbers measured from the pixels."""

from collections.abc import Iterable
from functools import partial
from typing import ClassVar, Literal

from embedding_assets.core.references import ArrayRef, ColumnName
from embedding_assets.filters.base import Decider, FilterContext, Mention
from embedding_assets.filters.scoring import ThresholdFilter
from embedding_assets.store.fields import Field
from embedding_assets.store.reader import ShardReader


class MeasureFilter(ThresholdFilter):
    """The base of the filters that judge by numbers measured from the pixels.

    The numbers are stored, so a new threshold reads no file.
    """

    encoders: ClassVar[dict[str, str]]
    """For each modality that it takes, the name under which the numbers are stored."""

    field: str | None = None
    """The field to measure. Clips are dropped one by one. By default it is the first field of
    clips, or else the first field of images or videos."""
    keep: Literal["above", "below"] | None = None
    """Which side of the threshold is kept. The default is `below` for `border`, else `above`."""

    @property
    def measured(self) -> str:
        return self.kind

    @property
    def keeps_above(self) -> bool:
        return self.keep == "above" if self.keep else self.measured != "border"

    def column_among(self, fields: Iterable[Field]) -> ColumnName | None:
        """Return the stored column of the measurements, or None if no field can be measured."""
        fitting = [
            f for f in fields if f.modality in self.encoders and self.field in (None, f.name)
        ]
        fitting.sort(key=lambda field: field.file_field == field.name)
        return next((ColumnName(self.encoders[f.modality], f.name) for f in fitting), None)

    def decider(self, shard: ShardReader, context: FilterContext) -> Decider:
        column = self.column_among(shard.fields.values())
        assert column is not None
        return partial(
            self.decide_by_items,
            shard,
            ArrayRef(column, self.measured),
            lambda array: (array.item(), f"{self.measured} is {array.item():.3g}"),
        )


class ImageQuality(MeasureFilter):
    """Scores images or videos by one measure of their quality, and may drop them by it."""

    encoders = {"image": "image_quality", "video": "video_quality"}

    measure: Literal["sharpness", "brightness", "contrast", "border"]
    """`sharpness` is the variance of the Laplacian; blurred photos are under about 100.
    `brightness` and `contrast` are the mean and the standard deviation of the grey levels, from 0
    to 1. `border` is the share of the picture that flat bands at its edges cover."""

    @property
    def measured(self) -> str:
        return self.measure

    def mentions(self) -> list[Mention]:
        return [Mention("field", "image or video field", self.field)]


class Motion(MeasureFilter):
    """Scores videos or clips by how much their picture changes in a quarter of a second.

    The score is from 0 to 1. A still picture has under 0.001, and most footage 0.01 to 0.1.
    """

    encoders = {"video": "video_motion"}

    def mentions(self) -> list[Mention]:
        return [Mention("field", "video field", self.field)]
