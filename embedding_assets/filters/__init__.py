"""Private. The kinds of filter. They read stored arrays and never load a model."""

from embedding_assets.filters.base import Filter
from embedding_assets.filters.caption_similarity import CaptionSimilarity

FILTER_KINDS: dict[str, type[Filter]] = {"caption_similarity": CaptionSimilarity}
